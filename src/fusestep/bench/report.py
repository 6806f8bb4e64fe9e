"""Benchmark results as a table or a plot."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from .timing import OURS

Record = dict[str, Any]


def _figure(value: float | None, unit: float = 1) -> str:
    if value is None:
        return ""
    return f"{value / unit:.0f}" if value >= 100 * unit else f"{value / unit:.3g}"


def print_table(title: str, records: list[Record]) -> None:
    headers = ("ms", "peak MiB", "GB/s", "x floor", "ratio")
    table = Table("case", *(Column(h, justify="right") for h in headers), title=title, box=None)
    for record in records:
        table.add_row(record["case"], style="bold")
        floor = record["floor_seconds"]
        for name, result in record["contenders"].items():
            seconds, peak = result["seconds"], result["peak_bytes"]
            table.add_row(
                f"  {name}",
                _figure(seconds, 1e-3),
                "" if peak is None else f"{peak / 2**20:.1f}",
                _figure(result["gigabytes_per_second"]),
                f"{seconds / floor:.2f}",
                f"{record['ratio']:.2f}x" if name == OURS else "",
            )
        copy = record["copy_gigabytes_per_second"]
        table.add_row(
            f"  floor: {'a copy' if copy else 'the GEMMs'}", _figure(floor, 1e-3), "", _figure(copy)
        )
    table.caption = "ratio: the fastest peer's time over fusestep's"
    Console().print(table)


def save_plot(title: str, records: list[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.3 + 0.3 * len(records)), layout="constrained")
    speedups, distances = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    names = [record["case"] for record in records]
    over_floor = [r["contenders"][OURS]["seconds"] / r["floor_seconds"] for r in records]
    panels = [
        (speedups, [r["ratio"] for r in records], "#1f6fb2", "times as fast as the fastest peer"),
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
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
