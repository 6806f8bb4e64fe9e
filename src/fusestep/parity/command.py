"""`fusestep parity`: takes each line to a verdict, and reports them."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import track
from rich.table import Table

from ..paddle.reading import ReadError
from .configs import Call, Line, read_config
from .logs import Log
from .verdicts import Outcome, Settings, Verdict
from .worker import Worker

_NOT_ON_CPU = ("float16", "bfloat16")
_LONGEST_ECHO = 400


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
        call = read_config(text)
    except ReadError as error:
        return Outcome(Verdict.UNREADABLE, f"column {error.column}: {error.problem}")
    if call is None:
        return Outcome(Verdict.SKIP, "another API")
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


def _describe(result: Result, settings: Settings) -> dict[str, Any]:
    line, outcome, _ = result
    record = {"source": line.source, "line": line.number, "config": line.text.strip()}
    record |= {"verdict": outcome.verdict, "detail": outcome.detail}
    # JSON has no infinity.
    record["errors"] = {
        name: {kind: value if math.isfinite(value) else "inf" for kind, value in errors.items()}
        for name, errors in outcome.errors.items()
    }
    if outcome.verdict.fails and outcome.verdict is not Verdict.UNREADABLE:
        record["reproduce"] = settings.command(line.text.strip())
    return record


def _print_failure(console: Console, record: dict[str, Any]) -> None:
    place = f"{record['source']}, line {record['line']}"
    lines = [f"{record['verdict']}: {place}", *record["detail"].splitlines()]
    lines.append(record.get("reproduce") or record["config"][:_LONGEST_ECHO])
    console.print("\n  ".join(lines), markup=False, highlight=False, soft_wrap=True)


def _print_summary(console: Console, results: list[Result]) -> None:
    counts = Counter(
        (r.outcome.verdict, r.outcome.detail if r.outcome.verdict is Verdict.SKIP else "")
        for r in results
    )
    table = Table("verdict", "reason", "lines", box=None)
    for verdict, reason in sorted(counts, key=lambda key: (list(Verdict).index(key[0]), key[1])):
        table.add_row(verdict, reason, str(counts[verdict, reason]))
    console.print(table)
    if names := sorted({name for r in results for name in r.outcome.errors}):
        table = Table("largest error against Paddle", "absolute", "relative", "ULP", box=None)
        for name in names:
            rows = [r.outcome.errors[name] for r in results if name in r.outcome.errors]
            table.add_row(name, *(f"{max(e[k] for e in rows):.3g}" for k in ("abs", "rel", "ulp")))
        console.print(table)
    if resumed := sum(r.resumed for r in results):
        console.print(f"{resumed} of these verdicts come from the checkpoint.")


def run_and_report(
    lines: list[Line], settings: Settings, log_dir: Path | None, as_json: bool
) -> int:
    lines = distinct(lines)
    console = Console()
    status = Console(stderr=True)
    log = None if log_dir is None else Log(log_dir, settings)
    results = []
    for result in track(
        run_lines(lines, settings, log),
        "Comparing",
        total=len(lines),
        console=status,
        transient=True,
        disable=not status.is_terminal,
    ):
        results.append(result)
        if result.outcome.verdict.fails and not as_json:
            _print_failure(status if status.is_terminal else console, _describe(result, settings))

    verdicts = Counter(result.outcome.verdict for result in results)
    if as_json:
        skips = Counter(r.outcome.detail for r in results if r.outcome.verdict is Verdict.SKIP)
        records = [_describe(result, settings) for result in results]
        print(json.dumps({"counts": verdicts, "skipped": skips, "results": records}, indent=1))
    else:
        _print_summary(console, results)
    if verdicts.keys() <= {Verdict.SKIP}:
        status.print("Nothing ran: there was no line, or every line was skipped.")
        return 1
    return int(any(verdict.fails for verdict in verdicts))
