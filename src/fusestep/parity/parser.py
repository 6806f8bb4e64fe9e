"""Parses a PaddleAPITest config line. Nothing in a line is ever evaluated."""

import math
import re
from typing import Any, NamedTuple

LONGEST_LINE = 100_000
DEEPEST_NESTING = 32

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
      | (?P<name>[A-Za-z_]\w*(?:\s*\.\s*[A-Za-z_]\w*)*)
      | (?P<text>"[^"]*"|'[^']*'|\u201c[^\u201d]*\u201d|\u2018[^\u2019]*\u2019)
      | (?P<mark>[-+()\[\],=:\u2212])
      | (?P<end>(?:\#.*)?\Z)
      | (?P<stray>.)
    )""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS = {"True": True, "False": False, "None": None, "nan": math.nan, "math.nan": math.nan}
_CONSTANTS |= {"inf": math.inf, "math.inf": math.inf}
# Values that no supported API takes. They are read so that other APIs' lines count as skipped.
_OPAQUE = {"slice", "complex", "Dtype", "VarType", "type", "Place"}


class ParseError(ValueError):
    def __init__(self, column: int, problem: str) -> None:
        super().__init__(f"column {column}: {problem}")
        self.column, self.problem = column, problem


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    contiguous: bool = True


class Opaque(NamedTuple):
    kind: str
    contents: tuple[Any, ...]


class Config(NamedTuple):
    api: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Token(NamedTuple):
    kind: str
    text: str
    column: int


class _Parser:
    def __init__(self, line: str) -> None:
        self._matches = _TOKEN.finditer(line)
        self._ahead: list[_Token] = []
        self._depth = 0

    def peek(self, distance: int = 0) -> _Token:
        while len(self._ahead) <= distance:
            match = next(self._matches)
            kind = str(match.lastgroup)
            text = "".join(match[kind].split()) if kind == "name" else match[kind]
            self._ahead.append(_Token(kind, text.replace("\u2212", "-"), match.start(kind) + 1))
        return self._ahead[distance]

    def take(self) -> _Token:
        self.peek()
        return self._ahead.pop(0)

    def accept(self, mark: str) -> bool:
        found = self.peek()[:2] == ("mark", mark)
        if found:
            self.take()
        return found

    def unexpected(self, expected: str) -> ParseError:
        token = self.peek()
        found = "the end of the line" if token.kind == "end" else repr(token.text[:40])
        if token.kind == "stray" and token.text in "\"'":
            found = "a quote that is never closed"
        return ParseError(token.column, f"expected {expected}, found {found}")

    def config(self) -> Config:
        if self.peek().kind != "name":
            raise self.unexpected("the name of an API")
        api = self.take().text
        config = Config(api, *self.arguments("(", ")"))
        if self.peek().kind != "end":
            raise self.unexpected("the end of the line")
        return config

    def arguments(
        self, opening: str, closing: str, bare_names: bool = False
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        column = self.peek().column
        if not self.accept(opening):
            raise self.unexpected(repr(opening))
        self._depth += 1
        if self._depth > DEEPEST_NESTING:
            raise ParseError(column, f"nested more than {DEEPEST_NESTING} deep")
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        while not self.accept(closing):
            first = self.peek()
            if first.kind == "name" and self.peek(1).text == "=" and closing == ")":
                if first.text in kwargs:
                    raise ParseError(first.column, f"{first.text} is given twice")
                self.take(), self.take()
                kwargs[first.text] = self.value(bare_names)
            elif kwargs and first.kind != "end":
                raise ParseError(first.column, "a positional argument follows a named one")
            else:
                args.append(self.value(bare_names))
            if not self.accept(",") and self.peek()[:2] != ("mark", closing):
                raise self.unexpected(f"',' or {closing!r}")
        self._depth -= 1
        return tuple(args), kwargs

    def value(self, bare_names: bool) -> Any:
        token = self.peek()
        if token.kind == "mark" and token.text in "[(":
            return list(self.arguments(token.text, "]" if token.text == "[" else ")")[0])
        if token.kind == "text":
            return self.take().text[1:-1]
        if token.kind == "name" and token.text not in _CONSTANTS:
            return self.named_value(bare_names)
        if token.text in ("True", "False", "None"):
            return _CONSTANTS[self.take().text]
        if self.accept("-"):
            return -self.number()
        self.accept("+")
        return self.number()

    def number(self) -> Any:
        token = self.peek()
        if isinstance(_CONSTANTS.get(token.text), float):
            return _CONSTANTS[self.take().text]
        if token.kind != "number":
            raise self.unexpected("a value")
        if len(token.text) > 100:
            raise ParseError(token.column, "the number has more than 100 digits")
        return (int if token.text.isdigit() else float)(self.take().text)

    def named_value(self, bare_names: bool) -> Any:
        token = self.peek()
        if token.text == "Tensor":
            self.take()
            return _tensor(token.column, *self.arguments("(", ")"))
        if token.text in ("list", "tuple", "paddle.Size"):
            self.take()
            items = self.arguments(*("[]" if self.peek().text == "[" else "()"))[0]
            return items[0] if token.text == "paddle.Size" and len(items) == 1 else list(items)
        if token.text in _OPAQUE:
            self.take()
            return Opaque(token.text, self.arguments("(", ")", bare_names=True)[0])
        if not bare_names:
            raise self.unexpected("a value (text needs quotes)")
        name = self.take().text
        return f"{name}:{self.number()}" if self.accept(":") else name


def _tensor(column: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TensorSpec:
    fields = dict(zip(("shape", "dtype"), args, strict=False))
    for key, value in kwargs.items():
        key = "shape" if key == "size" else key
        if key in fields or key not in ("shape", "dtype", "place", "is_contiguous", "strides"):
            raise ParseError(column, f"Tensor has an unknown or repeated argument, {key}")
        fields[key] = value
    shape, dtype = fields.get("shape"), fields.get("dtype")
    if len(args) > 2 or not isinstance(dtype, str) or not isinstance(shape, list):
        raise ParseError(column, 'expected Tensor([size, ...], "dtype")')
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ParseError(column, "a Tensor's sizes must be integers, at least 0")
    return TensorSpec(tuple(shape), dtype, fields.get("is_contiguous", True) is not False)


def is_config_line(text: str) -> bool:
    """A program names its tensors, and a config line describes them."""
    return text.lstrip().startswith("paddle") and bool(re.search(r"[(=]\s*Tensor\s*\(", text))


def parse(line: str) -> Config:
    if len(line) > LONGEST_LINE:
        raise ParseError(LONGEST_LINE + 1, f"the line is longer than {LONGEST_LINE} characters")
    return _Parser(line).config()
