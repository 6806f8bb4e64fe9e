"""Benchmark results as tables, JSON or a plot."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from ..ort.files import replacing
from .timing import OURS

Record = dict[str, Any]


@dataclass
class Report:
    machine: str
    scale: float
    cases: list[Record] = field(default_factory=list)
    sweep: list[Record] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    out_of_time: list[str] = field(default_factory=list)

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=1)


def save_json(report: Report, path: Path) -> None:
    with replacing(path) as draft:  # so that a run that is killed leaves a whole file
        draft.write_text(report.as_json())


def _figure(value: float | None, unit: float = 1) -> str:
    if value is None:
        return ""
    return f"{value / unit:.0f}" if value >= 100 * unit else f"{value / unit:.3g}"


def print_tables(report: Report) -> None:
    console = Console()
    console.print(_cases_table(report.machine, report.cases))
    for record in report.sweep:
        table = Table("warps", "vectors", "steps", "ms", "of a copy's speed", box=None)
        table.title = record["kernel"]
        for *tuning, seconds, share in map(dict.values, record["tunings"]):
            table.add_row(*map(str, tuning), _figure(seconds, 1e-3), f"{share:.0%}")
        console.print(table)
    for record in report.cases:
        for peer, error in record["dropped_peers"].items():
            reason = error.splitlines()[0]
            console.print(f"{record['case']}: {peer} could not run. {reason}", markup=False)
    if report.out_of_time:
        console.print(f"Not run, for lack of time: {', '.join(report.out_of_time)}")


def _ratios(record: Record) -> str:
    first = record["ratio"]
    second = record["ratio_on_small_pages"]
    if first is None:
        return "no peer"
    return f"{first:.2f}x" if second is None else f"{first:.2f}x ({second:.2f}x)"


def _cases_table(title: str, records: list[Record]) -> Table:
    headers = ("ms", "peak MiB", "GB/s", "of FMA peak", "x floor", "ratio")
    table = Table("case", *(Column(h, justify="right") for h in headers), title=title, box=None)
    for record in records:
        table.add_row(record["case"], style="bold")
        floor = record["floor_seconds"]
        for name, result in record["contenders"].items():
            seconds = result["seconds"]
            peak = result["peak_bytes"]
            share = result["share_of_peak"]
            table.add_row(
                f"  {name}",
                _figure(seconds, 1e-3),
                "" if peak is None else f"{peak / 2**20:.1f}",
                _figure(result["gigabytes_per_second"]),
                "" if share is None else f"{share:.0%}",
                f"{seconds / floor:.2f}",
                _ratios(record) if name == OURS else "",
            )
        copy = record["copy_gigabytes_per_second"]
        table.add_row(
            f"  floor: {'a copy' if copy else 'the GEMMs'}", _figure(floor, 1e-3), "", _figure(copy)
        )
        if record["peak_gigaflops"]:
            table.add_row(f"  float32 FMA peak: {record['peak_gigaflops']:.0f} GFLOP/s")
    table.caption = "ratio: the fastest peer's time over fusestep's (with torch on small pages)"
    return table


def _least_ratio(record: Record) -> float:
    """Huge pages are usually torch's best setting, but not always."""
    ratios = record["ratio"], record["ratio_on_small_pages"]
    return min(ratio for ratio in ratios if ratio is not None)


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    records = [record for record in report.cases if record["ratio"] is not None]
    figure = Figure(figsize=(10, 1.3 + 0.3 * len(records)), layout="constrained")
    speedups, distances = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    names = [record["case"] for record in records]
    over_floor = [r["contenders"][OURS]["seconds"] / r["floor_seconds"] for r in records]
    panels = [
        (
            speedups,
            list(map(_least_ratio, records)),
            "#1f6fb2",
            "times as fast as the fastest peer",
        ),
        (distances, over_floor, "#8a8f98", "time over the floor (a copy, or the GEMMs)"),
    ]
    for axes, values, colour, label in panels:
        shown = [min(value, 12) for value in values]  # call overhead would flatten the rest
        axes.bar_label(
            axes.barh(names, shown, color=colour), [f"{v:.2f}" for v in values], padding=3
        )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlabel(label)
        axes.margins(x=0.15, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    speedups.invert_yaxis()
    figure.suptitle(report.machine)
    figure.savefig(path, dpi=110)
