"""`Muon`."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..._kernels.contract import WEIGHT_ROLES, DescentSpec, MomentumSpec, UpdateEntry, working_dtype
from ..._kernels.updates.checks import Updates
from ..._kernels.updates.launches import Launch, launches, with_tensors
from ..._torch import enclosing_zero_optimizer, not_compiled
from .. import adam
from ..base import FusedOptimizer
from ..clipping import StepDecision
from ..members import Members
from ..moments import Algorithm, Moment
from ..options import Group
from ..runs import Run
from ..work import Work
from . import group_keys as keys
from . import options
from .newton_schulz import Triple
from .saved_groups import as_saved, without_ignored_keys
from .waves import waves

_MOMENTUM = Moment("momentum_buffer", "first_moment", linear=True)
_MUON = Algorithm(
    "Muon", (_MOMENTUM,), needs_step=False, former=(_MOMENTUM._replace(linear=False),)
)
_MOMENTUM_ROLES = ("grad", "first_moment", "scales", "step")
_DESCENT_ROLES = (*WEIGHT_ROLES, "average", "step")


class Muon(FusedOptimizer):
    """`torch.optim.Muon` for matrices and AdamW for the rest, with one clip and one checkpoint.

        B = momentum * B + (1 - momentum) * g     X = (1 - momentum) * g + momentum * B
        W = (1 - lr * weight_decay) * W - lr * r * orthogonalised(X)

    Arguments that torch has mean what they mean there, and `adjust_lr_fn` chooses r. Those not
    listed here are `fusestep.AdamW`'s, as are `grad_norm` and `step_skipped`.

    A group with `"algorithm": "adamw"` takes AdamW's options, and steps as `fusestep.AdamW` does.
    In any other, a parameter of more than two axes needs `"flatten"`: True for its first axis
    against the rest, or False for a stack of matrices. `"transposed": True` is for matrices
    that store their inputs first. `muon_groups` makes such groups. `"parts"`, a count or a list of
    sizes, cuts a fused matrix's outputs into parts that are orthogonalised alone.

    Args:
        ns_coefficients: The iteration's (a, b, c), or a list with one such triple for each step.
        cautious_decay: Do not decay a weight whose sign is opposite to that of orthogonalised(X).
            It is for the Muon groups.
        adamw_betas: The `betas` of every AdamW group that has none of its own.
        adamw_eps: Likewise their `eps`. The argument `eps` is the iteration's.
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
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        max_grad_norm: float | None = None,
        skip_above: float | None = None,
        ema_decay: float | None = None,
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
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            "max_grad_norm": max_grad_norm,
            "skip_above": skip_above,
            "ema_decay": ema_decay,
            "weight_update": weight_update,
            "state_dtype": state_dtype,
            "gemm_dtype": gemm_dtype,
            "seed": seed,
            "fused": fused,
        }
        for_adamw = keys.ADAMW_DEFAULTS | {"betas": adamw_betas, "eps": adamw_eps}
        adam.check_options(defaults | for_adamw, new=True)
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["param_groups"] = list(map(without_ignored_keys, state["param_groups"]))
        super().__setstate__(state)
        for group in filter(keys.has_inherited_muons_keys, self.param_groups):
            keys.drop_muons_keys(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)  # which refuses it
        self._take_back_zeros_defaults(param_group)
        self._check_own_keys(param_group)
        own_momentum = None
        if keys.stated_algorithm(param_group) == "adamw":
            param_group["algorithm"] = "adamw"
            if keys.has_inherited_muons_keys(param_group):
                keys.drop_muons_keys(param_group)
            keys.check_adamw_keys(param_group)
            own_momentum = param_group.get("momentum")
            shared = {key: self.defaults.get(name) for name, key in keys.FOR_ADAMW_GROUPS.items()}
            for key, value in keys.ADAMW_DEFAULTS.items():
                param_group.setdefault(key, value if shared.get(key) is None else shared[key])
            adam.check_options(self.defaults | keys.as_adamw_reads_it(param_group), new=True)
        super().add_param_group(param_group)
        # torch has given it every default, whichever algorithm that is for.
        for name in keys.FOR_ADAMW_GROUPS:
            param_group.pop(name, None)
        if own_momentum is not None:
            param_group["momentum"] = own_momentum

    def _check_own_keys(self, group: Group) -> None:
        """Those that a new group states, before they are mixed with the optimizer's."""
        keys.refuse_muons_arguments(group)
        if group.get("fused") and not self.defaults["fused"]:
            raise ValueError("fused is True in one group: expected it as an argument of Muon")
        has_both = group.get("momentum") is not None and "betas" in group
        is_own = "max_momentum" not in group and "ns_steps" not in group
        if has_both and is_own and group["momentum"] != group["betas"][0]:
            raise ValueError("a group has both momentum and betas, which disagree: expected one")

    def _take_back_zeros_defaults(self, group: Group) -> None:
        """ZeRO copies our arguments into all its groups, and those into ours at every step."""
        zero = enclosing_zero_optimizer()
        if zero is None:
            return
        for each in (group, *zero.param_groups):
            inherited = [*keys.FOR_ADAMW_GROUPS]
            if keys.stated_algorithm(each) == "adamw":
                inherited += keys.MUON_ONLY
            for key in inherited:
                if key in zero.defaults and each.get(key) is zero.defaults[key]:
                    each.pop(key, None)

    def _check_options(self, group: Group, *, new: bool) -> None:
        if not new:  # A new group still has all of the optimizer's defaults.
            keys.refuse_muons_arguments(group)
        if keys.stated_algorithm(group) != "adamw":
            keys.check_muon_keys(group)
            options.check_options(group, new=new)
            return
        if missing := sorted(keys.ADAMW_DEFAULTS.keys() - group.keys()):
            raise ValueError(f"a group has become 'adamw', but lacks {missing}: add it anew")
        # Here, since ZeRO writes a checkpoint's groups straight into ours.
        if keys.has_inherited_muons_keys(group):
            keys.drop_muons_keys(group)
        keys.check_adamw_keys(group)
        adam.check_options(keys.as_adamw_reads_it(group), new=new)

    @not_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `fusestep.AdamW` does. Named parameters go back to the groups that they were in."""
        live_groups = self.param_groups

        def regroup(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            if "param_groups" not in checkpoint:
                return checkpoint
            saved_groups = list(map(without_ignored_keys, checkpoint["param_groups"]))
            self.param_groups = as_saved(live_groups, saved_groups)
            return checkpoint | {"param_groups": saved_groups}

        try:
            with self.register_load_state_dict_pre_hook(regroup):
                super().load_state_dict(state_dict)
        except Exception:
            self.param_groups = live_groups
            raise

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

    def _launch_key(self, group: Group) -> Hashable:
        if group["algorithm"] == "adamw":
            return adam.launch_key(keys.as_adamw_reads_it(group))
        return super()._launch_key(group)

    def _update(self, group: Group, launch: Launch, seed: int | None) -> None:
        adam.update(keys.as_adamw_reads_it(group), launch, seed)

    def _update_run(self, group: Group, run: Run, decision: StepDecision, seed: int | None) -> None:
        if group["algorithm"] == "adamw":
            return super()._update_run(group, run, decision, seed)
        batch = run.updates.batch
        iteration = options.iteration(group)
        momentum = MomentumSpec(float(group["momentum"]), bool(group["nesterov"]), seed)
        lr = group["lr"] if isinstance(group["lr"], Tensor) else float(group["lr"])
        descent = DescentSpec(lr, float(group["weight_decay"]), bool(group["cautious_decay"]), seed)
        first_position = UpdateEntry(*batch.table[run.rows[0]].tolist()).stream

        for wave in waves(run.params, run.rows, bool(group["flatten"]), first_position):
            weights = [batch.tensors["weight"][row] for row in wave.rows]
            sizes = [w.numel() for w in weights]
            dtype = working_dtype(batch.dtypes.weight)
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
    for checked in with_tensors(updates, rows, taken | scratch):
        yield from launches(checked, decision.grad_factor, decision.skip)
