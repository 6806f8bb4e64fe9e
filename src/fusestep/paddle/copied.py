"""Converts a call copied from a Paddle program. The text is parsed, and never run."""

import ast
import inspect
import re
from typing import Any

from .convert import CONVERTERS, LAYER, to_torch
from .functional import cross_entropy, softmax_with_cross_entropy
from .layer import CrossEntropyLoss

LONGEST_CALL = 100_000
_APIS: dict[str, Any] = {
    api.__name__: api for api in (cross_entropy, softmax_with_cross_entropy, CrossEntropyLoss)
}
# Others, such as torch's and `fluid.layers`, have functions of these names that mean other things.
_OWNERS = {"F", "paddle", "nn", "functional", "layer", "loss"}
_MARGIN = re.compile(r"^[ \t\ufeff\xa0]*(?:(?:>>>|\.\.\.) +)?", re.MULTILINE)
_NOT_OPTIONS = {"input", "logits", "label", "target", "weight", "name"}


def _parsed(text: str) -> ast.Module:
    if len(text) > LONGEST_CALL:
        raise ValueError(f"the call is longer than {LONGEST_CALL} characters")
    try:
        return ast.parse(_MARGIN.sub("", text))
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno} is not Python: {error.msg}") from None


def _only_call(tree: ast.Module) -> tuple[str, ast.Call]:
    calls = [(ast.unparse(n.func), n) for n in ast.walk(tree) if isinstance(n, ast.Call)]
    known = [(path.split("."), call) for path, call in calls if path.split(".")[-1] in _APIS]
    if len(known) > 1:
        raise ValueError(f"found {len(known)} calls: convert them one at a time")
    if not known or not _OWNERS.issuperset(known[0][0][:-1]):
        found = ".".join(known[0][0]) if known else calls[0][0] if calls else "text without a call"
        raise ValueError(f"{found} is not supported: expected Paddle's {' or '.join(_APIS)}")
    return known[0][0][-1], known[0][1]


def _literal(option: str, value: ast.expr) -> Any:
    try:
        return ast.literal_eval(value)
    except ValueError:
        kind = "variable" if isinstance(value, ast.Name | ast.Attribute) else "expression"
        raise ValueError(
            f"{option} is the {kind} `{ast.unparse(value)}`: write its value in its place, because "
            "the converted source depends on it"
        ) from None


def _options(name: str, call: ast.Call) -> dict[str, Any]:
    unpacked: list[ast.AST] = [arg for arg in call.args if isinstance(arg, ast.Starred)]
    if unpacked := unpacked + [keyword for keyword in call.keywords if not keyword.arg]:
        raise ValueError(f"`{ast.unparse(unpacked[0])}` may hold options: write them out")
    keywords = {str(keyword.arg): keyword.value for keyword in call.keywords}
    if len(keywords) < len(call.keywords) or "emulate" in keywords:
        raise ValueError(f"{name}: an argument is repeated, or is `emulate`, which Paddle lacks")
    given = inspect.signature(_APIS[name]).bind(*call.args, **keywords).arguments
    return {key: _literal(key, value) for key, value in given.items() if key not in _NOT_OPTIONS}


def convert_call(text: str, emulate: str | None = None) -> str:
    try:
        name, call = _only_call(_parsed(text))
        options = _options(name, call)
    except (RecursionError, MemoryError):  # Python's parser raises either
        raise ValueError("the call is nested too deeply") from None
    if name in CONVERTERS:
        return CONVERTERS[name](**options, emulate=emulate)
    CrossEntropyLoss(**options)  # for its checks
    return to_torch(**options, emulate=emulate) + LAYER
