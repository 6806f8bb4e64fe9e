"""Reads a call from a Paddle program or a config line. The text is parsed, and never run."""

import ast
import inspect
import json
import re
import warnings
from collections.abc import Callable
from itertools import accumulate
from typing import Any

LONGEST_TEXT = 100_000
DEEPEST_NESTING = 32

# Each replacement keeps the length, so that positions stay those of the user's text.
_LOOKALIKES = str.maketrans(
    dict.fromkeys("\xa0\u202f\u3000\ufeff\u200b\x1a", " ") | {"\u2212": "-"}
)
_NEAR_PYTHON = [
    (r"[\u201c\u2018](\w*)[\u201d\u2019]", r'"\1"'),  # a word processor's quotes
    (r"\b(list|tuple)\[\]", r"\1()"),  # these two are PaddleAPITest's
    (r"\b(Place\(\w+):", r"\1_"),
]
_BRACKETS = (ast.Call, ast.List, ast.Tuple, ast.Subscript)


class ReadError(ValueError):
    def __init__(self, line: int, column: int, problem: str) -> None:
        super().__init__(f"line {line}, column {column}: {problem}")
        self.column = column
        self.problem = problem


def lines_of(data: bytes) -> list[str]:
    """From UTF-8, UTF-16 or UTF-32. A stray byte is either in a comment, or an error later."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    return re.split(r"\r\n|\r|\n", text.translate(_LOOKALIKES))


def as_python(text: str) -> str:
    if len(text) > LONGEST_TEXT:
        raise ReadError(1, 1, f"the text is longer than {LONGEST_TEXT} characters")
    for pattern, replacement in _NEAR_PYTHON:
        text = re.sub(pattern, replacement, text)
    return text


class WrittenCall:
    """One call and nothing else, which starts at `line` and after `indent` characters.

    Attributes:
        path: What is called, such as "F.cross_entropy".
    """

    def __init__(self, text: str, line: int = 1, indent: int = 0) -> None:
        self._text = text.lstrip(" \t")
        # ast counts in bytes. Its own `get_source_segment` would split the text at each call.
        self._bytes = self._text.encode(errors="surrogatepass")
        self._line_starts = [0, *accumulate(map(len, self._bytes.splitlines(keepends=True)))]
        self._line = line
        self._indent = indent + len(text) - len(self._text)
        call = self._parsed()
        if not isinstance(call, ast.Call):
            raise self.error(call, "expected one call")
        self._check_nesting(call)
        self._call = call
        self.path = "".join(self.text_of(call.func).split())

    def _parsed(self) -> ast.expr:
        try:
            with warnings.catch_warnings(action="ignore"):  # about escapes in strings, for one
                return ast.parse(self._text, mode="eval").body
        except SyntaxError as error:
            raise self._error_at(error.lineno or 1, error.offset or 1, error.msg) from None
        except (RecursionError, MemoryError):  # Python's parser raises either
            raise self._error_at(1, 1, "the call is nested too deeply") from None
        except ValueError as error:  # a null character
            raise self._error_at(1, 1, str(error)) from None

    def _check_nesting(self, call: ast.Call) -> None:
        waiting: list[tuple[ast.AST, int]] = [(call, 0)]
        while waiting:
            node, depth = waiting.pop()
            if isinstance(node, _BRACKETS):
                depth += 1
                if depth > DEEPEST_NESTING:
                    raise self.error(node, f"brackets are nested more than {DEEPEST_NESTING} deep")
            waiting += [(child, depth) for child in ast.iter_child_nodes(node)]

    def _error_at(self, line: int, column: int, problem: str) -> ReadError:
        return ReadError(self._line + line - 1, column + self._indent * (line == 1), problem)

    def error(self, node: ast.expr | ast.keyword, problem: str) -> ReadError:
        before = self._text.split("\n")[node.lineno - 1].encode()[: node.col_offset]
        return self._error_at(node.lineno, len(before.decode()) + 1, problem)

    def text_of(self, node: ast.expr | ast.keyword) -> str:
        start = self._line_starts[node.lineno - 1] + node.col_offset
        stop = self._line_starts[(node.end_lineno or node.lineno) - 1] + (node.end_col_offset or 0)
        return self._bytes[start:stop].decode()

    def arguments(
        self, function: Callable[..., Any], call: ast.Call | None = None
    ) -> dict[str, ast.expr]:
        """By the names of `function`'s parameters. `call` is this one, or one inside it."""
        call = call or self._call
        keywords = {}
        for node in call.args:
            if isinstance(node, ast.Starred):
                raise self.error(node, f"`{self.text_of(node)}` may hold options: write them out")
        for keyword in call.keywords:
            if keyword.arg is None:
                problem = f"`{self.text_of(keyword)}` may hold options: write them out"
                raise self.error(keyword, problem)
            if keyword.arg in keywords:
                raise self.error(keyword, f"{keyword.arg} is given twice")
            if keyword.arg == "emulate":
                raise self.error(keyword, "Paddle has no argument called emulate")
            keywords[keyword.arg] = keyword.value
        try:
            return dict(inspect.signature(function).bind(*call.args, **keywords).arguments)
        except TypeError as error:
            raise self.error(call, f"{self.text_of(call.func)}: {error}") from None
