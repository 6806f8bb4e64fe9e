PYTHON ?= python3
VENV ?= .venv
RESULTS ?= build
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

# Packages are installed uncompiled. Without a bytecode cache, every process would compile torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench test-gpu bench-gpu

demo: $(VENV)/demo.done
	$(BIN)/python examples/finetune.py $(ARGS)

# Waiting threads sleep, or the workers would spin on each other's cores.
test: $(VENV)/test.done
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/demo.done
	$(BIN)/fusestep bench $(ARGS)

# These two install nothing: they use the machine's own torch and Triton.
test-gpu:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 16 --dist loadgroup \
		--continue-on-collection-errors -m "slow or not slow" -k "on_gpu or gpu_hardware" $(ARGS)

bench-gpu:
	mkdir -p "$(RESULTS)"
	PYTHONPATH=src $(PYTHON) -m fusestep bench --device cuda --sweep --time-limit 400 \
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
