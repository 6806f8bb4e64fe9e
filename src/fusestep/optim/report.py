"""`optimizer.reporting()`: three norms for each parameter, from sums that the kernels take."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels.contract import COLUMN, WEIGHT_ROLES, Sums, Tracking
from .._kernels.reference.sums import widest_dtype
from .._kernels.updates.launches import launches, tracked, with_tensors
from .clipping import Sharding, sharding_of, summed_over_ranks
from .replays import SharedResults
from .work import Work


class Report:
    """What a step did to each parameter that had a gradient. Printed, it is a table.

    The norms are tensors on the device, with an element for each name.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self._norms = torch.zeros(len(Sums._fields), 0)
        # An optimizer learns that a scaler has skipped its step only by not being called.
        self._unreported_skip: Callable[[], None] | None = None

    def _settled(self) -> "Report":
        if self._unreported_skip is not None:
            self._unreported_skip()
        return self

    @property
    def names(self) -> list[str]:
        """In the optimizer's order. They are positions, if it was given no names."""
        return self._settled()._names

    @property
    def grad_norm(self) -> Tensor:
        """Of the gradient, unscaled and before clipping."""
        return self._settled()._norms[Sums().grad]

    @property
    def update_norm(self) -> Tensor:
        """Of the change in the master, decay included. It is 0 after a skipped step."""
        return self._settled()._norms[Sums().change]

    @property
    def weight_norm(self) -> Tensor:
        """Of the master, after the step."""
        return self._settled()._norms[Sums().weight]

    def __str__(self) -> str:
        norms = torch.stack([self.grad_norm, self.update_norm, self.weight_norm], 1).tolist()
        width = max(map(len, ["parameter", *self.names]))
        finite = []
        not_finite = []
        for name, row in zip(self.names, norms, strict=True):
            line = name.ljust(width) + "".join(f"{norm:12.3e}" for norm in row)
            if all(map(math.isfinite, row)):
                finite.append(line)
            else:
                not_finite.append(f"{line}  not finite")
        titles = "".join(title.rjust(12) for title in ("gradient", "update", "weight"))
        return "\n".join(["parameter".ljust(width) + titles, *not_finite, *finite])


class _Entry(NamedTuple):
    """One parameter's. It holds no gradient, since stepping in backward must free those."""

    position: int
    name: str
    sharding: Sharding
    dtype: torch.dtype
    sums: Tensor  # this rank's


class Reporter:
    """Fills in a `Report` at the end of each step."""

    def __init__(self) -> None:
        self.report = Report()
        self._entries: list[_Entry] = []
        self._shared = SharedResults()

    def expect_skip(self, measure: Callable[[], None]) -> None:
        """`measure` is called when the report is needed, unless a step comes first."""
        self.report._unreported_skip = measure

    def settle(self) -> None:
        self.report._settled()

    def watch(self, work: Work) -> None:
        """Have the kernels take the sums of this work."""
        for index, (members, updates) in enumerate(work.checked):
            batch = updates.batch
            count = len(members.params)
            wide = widest_dtype(batch.device)
            sums = torch.zeros(count, len(Sums._fields), dtype=wide, device=batch.device)
            batch.table[:, COLUMN["sums_row"]] = np.arange(count)
            work.checked[index] = members, tracked(updates, Tracking(sums=sums))
            self._entries += map(
                _Entry,
                members.positions,
                map(str, members.labels),
                map(sharding_of, work.updated(members)),
                [batch.dtypes.weight] * count,
                sums.unbind(),
            )

    def measure_if_skipped(self, work: Work, skip: Tensor | None) -> None:
        """The updates of a skipped step read nothing, so this reads in their stead."""
        if skip is None or (skip.is_cpu and not skip.item()):
            return
        for _, updates in work.checked:
            tensors = updates.batch.tensors
            read = {role: tensors[role] for role in (*WEIGHT_ROLES, "grad") if role in tensors}
            for held in with_tensors(updates, range(len(updates.rows)), read):
                for launch in launches(held, skip=~skip, only_reads=read):
                    launch.backend.hold(launch.batch, launch.skip)

    def forget(self) -> None:
        """What an unfinished step has left."""
        self._entries = []
        self.report._unreported_skip = None

    def finish(self, loss_scale: Tensor | None) -> None:
        entries = sorted(self._entries, key=lambda entry: entry.position)
        self.forget()
        report = self.report
        report._names = [entry.name for entry in entries]
        if not entries:
            report._norms = torch.zeros(len(Sums._fields), 0)
            return
        norms = _global_sums(entries).T.sqrt()
        if loss_scale is not None:
            norms[Sums().grad] /= loss_scale.reshape(()).to(norms)
        is_wide = any(entry.dtype is torch.float64 for entry in entries)
        norms = norms.to(norms.dtype if is_wide else torch.float32).contiguous()
        (report._norms,) = self._shared.of([norms])


def _global_sums(entries: list[_Entry]) -> Tensor:
    """A row for each entry, on the first one's device. Those sharded alike share a collective."""
    rows = [entry.sums.to(entries[0].sums) for entry in entries]
    sharded = defaultdict(list)
    for index, entry in enumerate(entries):
        if entry.sharding.axes:
            sharded[entry.sharding].append(index)
    for sharding, indices in sharded.items():
        totals = summed_over_ranks(torch.stack([rows[index] for index in indices]), sharding)
        for index, total in zip(indices, totals, strict=True):
            rows[index] = total
    return torch.stack(rows)
