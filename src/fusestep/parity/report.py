"""A parity run's progress, summary and exit status."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track
from rich.table import Table

from .logs import Log
from .runner import Result, distinct, run_lines
from .settings import Settings
from .sources import Line
from .verdicts import Verdict

_LONGEST_ECHO = 400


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
    lines, console, status = distinct(lines), Console(), Console(stderr=True)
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
