"""Private torch names stay in _torch.py, and a torch without them still works."""

import ast
import sys
from collections import defaultdict

import pytest

from fusestep import _torch
from tests.helpers import ROOT, run_python

NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}
OTHER_LIBRARIES = {"_library", "_load_impl", "_get_grad_norm"}  # numba, onnx, transformers


def private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")


def test_no_other_module_uses_one():
    paths = [path for path in (ROOT / "src").rglob("*.py") if path.name != "_torch.py"]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    own_in_folder = defaultdict(set)
    for path, tree in trees.items():
        own_in_folder[path.parent].update(defined_in(tree))
    found = []
    for path, tree in trees.items():
        own = own_in_folder[path.parent]
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                names = {node.attr} - own - NAMED_TUPLE - OTHER_LIBRARIES
            elif isinstance(node, ast.Import | ast.ImportFrom) and " torch" in ast.unparse(node):
                names = set(ast.unparse(node).replace(".", " ").split())
            else:
                continue
            found += [f"{path.name}:{node.lineno} {name}" for name in names if private(name)]
    assert not found


def test_a_torch_that_lacks_them():
    code = """
        import importlib.util, sys, pytest, torch, torch.nn.functional as F

        hidden = [(torch._C, "_are_functorch_transforms_active")]
        hidden += [(torch._C, "_len_torch_dispatch_stack")]
        hidden += [(torch, name) for name in ("_assert_async", "_foreach_copy_", "_disable_dynamo")]
        torch.compiler.disable(print)
        # torch itself needs them, so they are away only while our module probes for them.
        spec = importlib.util.spec_from_file_location("fusestep._torch", sys.argv[1])
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in hidden:
                patch.delattr(owner, name)
            spec.loader.exec_module(module)
        import fusestep

        x, y = torch.randn(5, 7, requires_grad=True), torch.arange(5)
        for loss in (fusestep.cross_entropy, F.cross_entropy):
            torch.testing.assert_close(
                torch.func.grad(loss)(x, y), *torch.autograd.grad(fusestep.cross_entropy(x, y), x)
            )
        x.grad, before = torch.ones_like(x), x.detach().clone()
        fusestep.Adam([x], 0.5).step()
        torch.testing.assert_close(x, before - 0.5)
        module.copy_each([before], [x.detach()])
        assert torch.equal(before, x)
        module.assert_async(torch.tensor(1), "")
        with pytest.raises(RuntimeError, match="out of bounds"):
            module.assert_async(torch.tensor(False), "")
    """
    assert run_python(code, _torch.__file__).returncode == 0


def test_a_missing_distributed_name_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(sys.modules["torch.distributed.distributed_c10d"], "_resolve_process_group")
    with pytest.raises(NotImplementedError, match="does not support a sharded vocabulary on torch"):
        _torch.process_group("0")
