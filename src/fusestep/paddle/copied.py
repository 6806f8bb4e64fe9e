"""Finds the call in text that was copied from a Paddle program, and converts it."""

import ast
import io
import re
import tokenize
from collections.abc import Iterator
from typing import Any

from .convert import CONVERTERS, Variable, layer_to_torch
from .functional import cross_entropy, softmax_with_cross_entropy
from .layer import CrossEntropyLoss
from .reading import ReadError, WrittenCall, as_python

_APIS: dict[str, Any] = {
    api.__name__: api for api in (cross_entropy, softmax_with_cross_entropy, CrossEntropyLoss)
}
# Others, such as torch's and `fluid.layers`, have functions of these names that mean other things.
_OWNERS = {"F", "paddle", "nn", "functional", "layer", "loss"}
_MARGIN = re.compile(r"[ \t]*(?:(?:>>>|\.\.\.) +)?")
_NOT_OPTIONS = {"input", "logits", "label", "target", "weight", "name"}
# Characters. After each one that is no token, Python 3.11 may scan the rest of the line again.
_MOST_RESCANNED = 500_000
_OPENING = set("([{")
_CLOSING = set(")]}")


def _tokens(lines: list[str]) -> list[tokenize.TokenInfo]:
    """With the positions of `lines`. What people copy is seldom a whole, well indented block."""
    margins = [len(_MARGIN.findall(line)[0]) for line in lines]
    flush_left = "".join(f"{line[margin:]}\n" for line, margin in zip(lines, margins, strict=True))

    def in_lines(row: int, column: int) -> tuple[int, int]:
        return row, column + margins[min(row, len(lines)) - 1]

    found = []
    rescanned = 0
    try:
        for token in tokenize.generate_tokens(io.StringIO(flush_left).readline):
            if token.type == tokenize.ERRORTOKEN:
                rescanned += len(token.line)
            if rescanned > _MOST_RESCANNED:
                raise ReadError(*in_lines(*token.start), "too much of the text is not Python")
            if token.string.strip() and token.type != tokenize.COMMENT:
                found.append(token._replace(start=in_lines(*token.start), end=in_lines(*token.end)))
    except tokenize.TokenError as error:
        problem, place = error.args
        # The text may well stop inside some other call. If it is ours, reading that will say so.
        if "multi-line statement" not in problem:
            raise ReadError(*in_lines(*place), problem) from None
    return found


def _calls(lines: list[str]) -> Iterator[WrittenCall]:
    """Those of any function that has one of the names."""
    tokens = _tokens(lines)
    words = ["", *(token.string for token in tokens), ""]
    for at, word in enumerate(words):
        if word not in _APIS or words[at + 1] != "(" or words[at - 1] in ("def", "class"):
            continue
        first = at
        last = at + 1
        depth = 1
        while words[first - 1] == "." and first > 2:
            first -= 2
        while depth and last < len(tokens):
            last += 1
            depth += (words[last] in _OPENING) - (words[last] in _CLOSING)
        top, left = tokens[first - 1].start
        bottom, right = tokens[last - 1].end
        own = [*lines[top - 1 : bottom - 1], lines[bottom - 1][:right]]
        own[1:] = [_MARGIN.sub(lambda margin: " " * len(margin[0]), line, 1) for line in own[1:]]
        yield WrittenCall("\n".join(own)[left:], top, left)


def _value(option: str, node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, RecursionError):
        return Variable(option)


def convert_call(lines: list[str], emulate: str | None = None) -> str:
    calls = _calls(as_python("\n".join(lines)).split("\n"))
    expected = f"expected Paddle's {' or '.join(_APIS)}"
    if (call := next(calls, None)) is None:
        raise ValueError(f"the text has no call that is supported: {expected}")
    if next(calls, None):
        raise ValueError("found more than one call: convert them one at a time")
    *owners, name = call.path.split(".")
    if not _OWNERS.issuperset(owners):
        raise ValueError(f"{call.path} is not supported: {expected}")
    given = call.arguments(_APIS[name])
    options = {key: _value(key, node) for key, node in given.items() if key not in _NOT_OPTIONS}
    return CONVERTERS.get(name, layer_to_torch)(**options, emulate=emulate)
