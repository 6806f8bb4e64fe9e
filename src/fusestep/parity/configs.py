"""PaddleAPITest's config lines, as calls of the supported APIs."""

import ast
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import paddle
from ..paddle.convert import CONVERTERS
from ..paddle.reading import WrittenCall, as_python, lines_of

PREFIX = "paddle.nn.functional."
_NAMED_NUMBERS = {"nan": math.nan, "math.nan": math.nan, "inf": math.inf, "math.inf": math.inf}
_ALIASES = {"logits": "input", "target": "label", "size": "shape"}


class Line(NamedTuple):
    source: str
    number: int
    text: str  # with its indentation, so that columns are right


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    contiguous: bool = True


class Call(NamedTuple):
    function: str
    tensors: dict[str, TensorSpec]  # input, label and perhaps weight
    options: dict[str, Any]  # those that the line gives

    @property
    def elements(self) -> int:
        """Of the largest tensor, the loss included: rows without classes still have one."""
        shapes = [tensor.shape for tensor in self.tensors.values()]
        logits = list(shapes[0])
        axis = self.options.get("axis", -1)
        if isinstance(axis, int) and -len(logits) <= axis < len(logits):
            logits[axis] = 1
        return max(map(math.prod, [*shapes, logits]))

    def source(self, emulate: str | None = None) -> str:
        return CONVERTERS[self.function](**self.options, emulate=emulate)


def config_lines(source: str, data: bytes) -> Iterator[Line]:
    for number, text in enumerate(lines_of(data), start=1):
        if text.strip() and not text.lstrip().startswith("#"):
            yield Line(source, number, text.rstrip())


def read_config(text: str) -> Call | None:
    """None for a line of another API. Raises `ReadError` if it does not fit Paddle's signature."""
    written = WrittenCall(as_python(text))
    function = written.path.removeprefix(PREFIX)
    if not written.path.startswith(PREFIX) or function not in CONVERTERS:
        return None
    given = _without_aliases(written, written.arguments(getattr(paddle, function)))
    given.pop("name", None)
    if "label" not in given:
        raise written.error(given["input"], "expected a label after the input")
    tensors = {name: _tensor(written, name, given.pop(name)) for name in ("input", "label")}
    weight = given.pop("weight", None)
    if weight is not None and written.text_of(weight) != "None":
        tensors["weight"] = _tensor(written, "weight", weight)
    return Call(function, tensors, {name: _scalar(written, name, given[name]) for name in given})


def _without_aliases(written: WrittenCall, given: dict[str, ast.expr]) -> dict[str, ast.expr]:
    for alias, name in _ALIASES.items():
        if alias in given and name in given:
            raise written.error(given[alias], f"{name} is given twice, once as {alias}")
    return {_ALIASES.get(name, name): node for name, node in given.items()}


def _scalar(written: WrittenCall, name: str, node: ast.expr) -> Any:
    sign = None
    unsigned = node
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.UAdd | ast.USub):
        sign = -1 if isinstance(node.op, ast.USub) else 1
        unsigned = node.operand
    if isinstance(unsigned, ast.Constant):
        value: Any = unsigned.value
    else:
        value = _NAMED_NUMBERS.get(written.text_of(unsigned), ...)
    if isinstance(value, int | float):
        return value if sign is None else sign * value
    if isinstance(value, str | None) and sign is None:
        return value
    raise written.error(node, f"{name} must be a number, a bool or text in quotes")


def _tensor_signature(
    shape: Any = None,
    dtype: Any = None,
    *,
    size: Any = None,
    place: Any = None,
    is_contiguous: Any = None,
    strides: Any = None,
) -> None:
    """Of a config's `Tensor`."""


def _tensor(written: WrittenCall, name: str, node: ast.expr) -> TensorSpec:
    wrong = written.error(node, f'{name}: expected Tensor([size, ...], "dtype")')
    if not (isinstance(node, ast.Call) and written.text_of(node.func) == "Tensor"):
        raise wrong
    fields = _without_aliases(written, written.arguments(_tensor_signature, node))
    if not fields.keys() >= {"shape", "dtype"}:
        raise wrong
    sizes = _items(fields["shape"])
    if sizes is None:
        raise wrong
    shape = tuple(_scalar(written, "a size", size) for size in sizes)
    if not all(type(size) is int and size >= 0 for size in shape):
        raise written.error(node, "a Tensor's sizes must be integers, at least 0")
    if not isinstance(dtype := _scalar(written, "dtype", fields["dtype"]), str):
        raise wrong
    contiguous = fields.get("is_contiguous")
    return TensorSpec(shape, dtype, not contiguous or written.text_of(contiguous) != "False")


def _items(node: ast.expr) -> list[ast.expr] | None:
    """Of a sequence, in any of the ways that configs write one."""
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Call(ast.Name("list" | "tuple"), items):
            return items
        case ast.Subscript(ast.Name("list" | "tuple"), inside):
            return inside.elts if isinstance(inside, ast.Tuple) else [inside]
        case ast.Call(ast.Attribute(ast.Name("paddle"), "Size"), [sequence]):
            return _items(sequence)
    return None
