"""`Muon`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..._kernels.contract import DescentSpec, MomentumSpec, UpdateEntry, working_dtype
from ..._kernels.updates.checks import Updates, checked_updates
from ..._kernels.updates.columns import Column
from ..._kernels.updates.launches import Launch, launches
from .. import adam
from ..base import FusedOptimizer
from ..clipping import StepDecision
from ..members import Members
from ..moments import Algorithm, Moment
from ..options import Group
from ..work import Run, Work
from . import options
from .newton_schulz import Triple
from .waves import waves

_MUON = Algorithm("Muon", (Moment("momentum_buffer", "first_moment"),), needs_step=False)
_ADAMW_DEFAULTS = {
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
    "differentiable": False,
    "decoupled_weight_decay": True,
}
_MOMENTUM_ROLES = ("grad", "first_moment", "scales", "step")
_DESCENT_ROLES = ("weight", "rounded", "low_bits", "step")


class Muon(FusedOptimizer):
    """`torch.optim.Muon` for matrices and AdamW for the rest, with one clip and one checkpoint.

        B = momentum * B + (1 - momentum) * g     X = (1 - momentum) * g + momentum * B
        W = (1 - lr * weight_decay) * W - lr * r * orthogonalised(X)

    Arguments that torch has mean what they mean there, and `adjust_lr_fn` chooses r. Those not
    listed here are `fusestep.AdamW`'s, as are `grad_norm` and `step_skipped`.

    A group with `"algorithm": "adamw"` takes AdamW's options, and steps as `fusestep.AdamW` does.
    In any other, a parameter of more than two axes needs `"flatten"`: True for its first axis
    against the rest, or False for a stack of matrices. `muon_groups` makes such groups.

    Args:
        ns_coefficients: The iteration's (a, b, c), or a list with one such triple for each step.
        cautious_decay: Do not decay a weight whose sign is opposite to that of orthogonalised(X).
        gemm_dtype: Of the iteration. None is float32 on a CPU and float16 elsewhere, or float64 for
            float64. bfloat16, which torch uses, is the least accurate.

    Examples:
        >>> import fusestep
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> optimizer = Muon(fusestep.muon_groups(model), lr=0.02, max_grad_norm=1.0)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> [sorted(optimizer.state[layer.weight]) for layer in model]
        [['momentum_buffer', 'step'], ['exp_avg', 'exp_avg_sq', 'step']]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Triple | Sequence[Triple] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        cautious_decay: bool = False,
        max_grad_norm: float | None = None,
        weight_update: str = "master",
        state_dtype: torch.dtype | str | None = None,
        gemm_dtype: torch.dtype | None = None,
        seed: int | None = 0,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "algorithm": "muon",
            "flatten": None,
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "cautious_decay": cautious_decay,
            "max_grad_norm": max_grad_norm,
            "weight_update": weight_update,
            "state_dtype": state_dtype,
            "gemm_dtype": gemm_dtype,
            "seed": seed,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("algorithm") == "adamw":
            for key, value in _ADAMW_DEFAULTS.items():
                param_group.setdefault(key, value)
        super().add_param_group(param_group)

    def _check_options(self, group: Group, *, new: bool) -> None:
        if group["algorithm"] == "muon":
            options.check_options(group, new=new)
        elif group["algorithm"] != "adamw":
            raise ValueError(f"algorithm is {group['algorithm']!r}: expected 'muon' or 'adamw'")
        elif missing := sorted(_ADAMW_DEFAULTS.keys() - group.keys()):
            raise ValueError(f"a group has become 'adamw', but lacks {missing}: add it anew")
        else:
            adam.check_options(group, new=new)

    def _check_parameter(self, group: Group, name: str, param: Tensor) -> None:
        super()._check_parameter(group, name, param)
        if group["algorithm"] == "muon":
            options.check_parameter(group, name, param)

    def _checked_work(self, members: Members) -> Work:
        for row, index in enumerate(members.groups):
            if (group := self.param_groups[index])["algorithm"] == "muon":
                options.check_parameter(group, members.name(row), members.params[row])
        return super()._checked_work(members)

    def _algorithm(self, group: Group) -> Algorithm:
        return _MUON if group["algorithm"] == "muon" else adam.algorithm(group)

    def _update(self, group: Group, launch: Launch, seed: int | None) -> None:
        adam.update(group, launch, seed)

    def _update_run(self, group: Group, run: Run, decision: StepDecision, seed: int | None) -> None:
        if group["algorithm"] == "adamw":
            return super()._update_run(group, run, decision, seed)
        batch, iteration = run.updates.batch, options.iteration(group)
        momentum = MomentumSpec(float(group["momentum"]), bool(group["nesterov"]), seed)
        lr = group["lr"] if isinstance(group["lr"], Tensor) else float(group["lr"])
        descent = DescentSpec(lr, float(group["weight_decay"]), bool(group["cautious_decay"]), seed)
        first_position = UpdateEntry(*batch.table[run.rows.start].tolist()).stream

        for wave in waves(run.params, run.rows, bool(group["flatten"]), first_position):
            weights = [batch.tensors["weight"][row] for row in wave.rows]
            sizes, dtype = [w.numel() for w in weights], working_dtype(batch.dtypes.weight)
            flat = torch.empty(sum(sizes), dtype=dtype, device=batch.device)
            directions = [x.view(w.shape) for x, w in zip(flat.split(sizes), weights, strict=True)]

            first = _pass(run.updates, wave.rows, _MOMENTUM_ROLES, decision, weight=directions)
            for launch in first:
                launch.backend.momentum(launch.batch, momentum, launch.grad_factor, launch.skip)
            wave.orthogonalise_(flat, iteration)
            for launch in _pass(run.updates, wave.rows, _DESCENT_ROLES, decision, grad=directions):
                launch.backend.descend(launch.batch, descent, launch.skip)


def _pass(
    updates: Updates,
    rows: list[int],
    roles: Sequence[str],
    decision: StepDecision,
    **scratch: list[Tensor],
) -> Iterator[Launch]:
    """On those tensors of these updates that one pass takes."""
    tensors = updates.batch.tensors
    taken = {role: [tensors[role][row] for row in rows] for role in roles if role in tensors}
    columns = {role: Column.of(column) for role, column in (taken | scratch).items()}
    entries = list(map(UpdateEntry._make, updates.batch.table[rows].tolist()))
    streams, starts = [e.stream for e in entries], [e.first_element for e in entries]
    for checked in checked_updates(columns, lambda role, _: role, streams, starts):
        yield from launches(checked, decision.grad_factor, decision.skip)
