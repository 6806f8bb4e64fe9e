"""Config lines from files as people save them."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

# UTF-32's marks come first, because one of them starts with UTF-16's.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"), " ")


class Line(NamedTuple):
    source: str
    number: int
    text: str  # with its indentation, so that columns are right


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    start = data[:256]
    if encoding == "utf-8-sig" and start.count(0) > len(start) // 4:  # UTF-16 with no mark
        encoding = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    # Configs are ASCII, so a stray byte is either in a comment or an error on its own line.
    return data.decode(encoding, errors="replace")


def config_lines(source: str, data: bytes) -> Iterator[Line]:
    for number, text in enumerate(re.split(r"\r\n|\r|\n", _decode(data)), start=1):
        text = text.translate(_INVISIBLE).rstrip()
        if text and not text.lstrip().startswith("#"):
            yield Line(source, number, text)
