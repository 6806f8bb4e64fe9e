"""Takes each line to a verdict."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .calls import Call, bind, is_supported
from .logs import Log
from .parser import ParseError, parse
from .settings import Settings
from .sources import Line
from .verdicts import Outcome, Verdict
from .worker import Worker

_NOT_ON_CPU = ("float16", "bfloat16")


class Result(NamedTuple):
    line: Line
    outcome: Outcome
    resumed: bool = False


def distinct(lines: Iterable[Line]) -> list[Line]:
    first_seen: dict[str, Line] = {}
    for line in lines:
        first_seen.setdefault(line.text.strip(), line)
    return list(first_seen.values())


def _skip_reason(call: Call, settings: Settings) -> str | None:
    for tensor in call.tensors.values():
        if tensor.dtype in _NOT_ON_CPU:
            return f"Paddle cannot run {tensor.dtype} on a CPU"
    return "over --max-elements" if call.elements > settings.max_elements else None


def judge_line(text: str, settings: Settings, worker: Worker) -> Outcome:
    try:
        config = parse(text)
        if not is_supported(config):
            return Outcome(Verdict.SKIP, "another API")
        call = bind(config)
    except ParseError as error:
        return Outcome(Verdict.UNREADABLE, str(error))
    except ValueError as error:
        return Outcome(Verdict.UNREADABLE, f"column {text.index('(') + 1}: {error}")
    reason = _skip_reason(call, settings)
    return Outcome(Verdict.SKIP, reason) if reason else worker.run(call, settings)


def run_lines(
    lines: Iterable[Line], settings: Settings, log: Log | None = None
) -> Iterator[Result]:
    with Worker() as worker:
        for line in lines:
            key = line.text.strip()
            if log is not None and key in log.done:
                yield Result(line, log.done[key], resumed=True)
                continue
            outcome = judge_line(line.text, settings, worker)
            if log is not None:
                log.record(key, outcome)
            yield Result(line, outcome)
