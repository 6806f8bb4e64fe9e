"""Private torch names stay in _torch.py."""

import ast
from collections import defaultdict

from tests.helpers import ROOT

NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}
OTHER_LIBRARIES = {"_library", "_BaseTrainer"}  # numba, TRL


def private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")
        elif isinstance(node, ast.ClassDef):
            yield from (item.target.id for item in node.body if isinstance(item, ast.AnnAssign))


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
