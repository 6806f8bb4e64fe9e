PYTHON ?= python3
VENV ?= .venv
RESULTS ?= build
BIN := $(VENV)/bin
EXTRAS := hf,trl,onnx,parity,bench
install = $(1)/bin/python -m pip install --quiet --no-compile
INSTALL := $(call install,$(VENV))
# Waiting threads sleep, or the workers would spin on each other's cores.
pytest = OMP_WAIT_POLICY=passive $(1)/bin/python -m pytest -q -n 2 --dist worksteal $(ARGS)

# Packages are installed uncompiled. Without a bytecode cache, every process would compile torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-floors test-newest test-arm test-compiled test-mock lint docs bench
.PHONY: try-gpu test-gpu bench-gpu

demo: $(VENV)/demo.done
	$(BIN)/python examples/finetune.py $(ARGS)

test: $(VENV)/test.done
	$(call pytest,$(VENV))

test-floors: $(VENV)-floors/test.done
	$(call pytest,$(VENV)-floors)

test-newest:
	$(PYTHON) -m venv $(VENV)-newest
	$(call install,$(VENV)-newest) --upgrade --upgrade-strategy eager \
		--editable ".[$(EXTRAS)]" -r requirements/unpinned.txt
	$(call pytest,$(VENV)-newest)

test-arm:
	.ci/arm $(ARGS)

# The GPU tests, on a simulator of the PTX that Triton compiles.
test-compiled: $(VENV)/test.done
	$(call pytest,$(VENV)) -p tests.ptxsim.plugin -k "on_gpu and not gpu_hardware" --ignore tests/compiled
	$(call pytest,$(VENV)) -p tests.ptxsim.plugin -m "slow or not slow" tests/compiled

# The GPU tests, on a mock of the device that runs the host's side of them.
test-mock: $(VENV)/test.done
	OMP_NUM_THREADS=1 $(call pytest,$(VENV)) -p tests.mockcuda.plugin \
		-k "on_gpu or gpu_hardware or mockcuda"

lint: $(VENV)/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The pages are copied as they lie, so that one set of links serves the site and the plain files.
docs: $(VENV)/docs.done
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md docs examples build/pages
	cat docs/api_docstrings.txt >> build/pages/docs/api.md
	$(BIN)/mkdocs build --strict

bench: $(VENV)/demo.done
	$(BIN)/fusestep bench $(ARGS)

# These three install nothing: they use the machine's own torch and Triton.
try-gpu:
	mkdir -p "$(RESULTS)"
	PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m fusestep try \
		--save "$(RESULTS)/fusestep-gpu.txt" $(ARGS)

test-gpu:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 16 --dist loadgroup \
		-p tests.at_once --tb=short --continue-on-collection-errors \
		-m "not sweep" -k "on_gpu or gpu_hardware" $(ARGS)

bench-gpu:
	mkdir -p "$(RESULTS)"
	PYTHONPATH=src $(PYTHON) -m fusestep bench --device cuda --sweep --time-limit 300 \
		--save "$(RESULTS)/gpu.json" --plot "$(RESULTS)/gpu.png" $(ARGS)

$(VENV)/demo.done: requirements/demo.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements/demo.txt
	$(INSTALL) --no-deps --editable .
	touch $@

$(VENV)/test.done: $(VENV)/demo.done requirements/test.txt requirements/triton.txt
	$(INSTALL) -r requirements/test.txt
	$(BIN)/python -c "import triton" 2>/dev/null || $(INSTALL) -r requirements/triton.txt
	touch $@

$(VENV)/docs.done: $(VENV)/demo.done requirements/docs.txt
	$(INSTALL) -r requirements/docs.txt
	touch $@

$(VENV)-floors/test.done: requirements/floors.txt requirements/unpinned.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)-floors
	$(call install,$(VENV)-floors) --editable ".[$(EXTRAS)]" -r requirements/floors.txt
	touch $@
