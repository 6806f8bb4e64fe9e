"""`Adam` and `AdamW`. The functions also serve the AdamW groups of `Muon`."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._kernels.contract import AdamSpec
from .._kernels.updates.launches import Launch
from .base import FusedOptimizer
from .moments import Algorithm, Moment
from .options import Group, check_rates, require_number

_MOMENTS = Moment("exp_avg", "first_moment"), Moment("exp_avg_sq", "second_moment")
_PEAK = Moment("max_exp_avg_sq", "peak_moment")
_ADAM = Algorithm("Adam", _MOMENTS, optional=(_PEAK,))
_AMSGRAD = Algorithm("Adam", (*_MOMENTS, _PEAK), optional=(_PEAK,))


def check_options(group: Group, *, new: bool) -> None:
    check_rates(group, new=new)
    if len(group["betas"]) != 2:
        raise ValueError(f"betas is {group['betas']!r}: expected two numbers")
    for name, beta in zip(("betas[0]", "betas[1]"), group["betas"], strict=True):
        require_number(name, beta, 0, 1, "a number in [0, 1)")
    if group["differentiable"]:
        raise ValueError("differentiable=True is not supported: the fused step has no derivative")


def algorithm(group: Group) -> Algorithm:
    return _AMSGRAD if group["amsgrad"] else _ADAM


def launch_key(group: Group) -> Hashable:
    """Groups that agree in this differ at most in their rates, and so can share a launch."""
    lr = group["lr"]
    key: tuple[Any, ...] = _spec(group, 0.0, None)
    if isinstance(lr, Tensor) and not lr.is_cpu:  # Such rates are stacked where they are.
        key += (lr.device, lr.dtype)
    return key


def update(group: Group, launch: Launch, seed: int | None) -> None:
    """The group's "lr" may be a list, of the rates of several that share this launch."""
    spec = _spec(group, _rates(group["lr"]), seed)
    launch.backend.adam(launch.batch, spec, launch.grad_factor, launch.skip)


def _rates(lr: Any) -> float | list[float] | Tensor:
    if not isinstance(lr, list):
        return lr if isinstance(lr, Tensor) else float(lr)
    if isinstance(lr[0], Tensor) and not lr[0].is_cpu:
        return torch.stack([rate.reshape(()) for rate in lr])
    return list(map(float, lr))


def _spec(group: Group, lr: float | list[float] | Tensor, seed: int | None) -> AdamSpec:
    decay = float(group["weight_decay"])
    decoupled = group["decoupled_weight_decay"]
    return AdamSpec(
        lr=lr,
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        eps=float(group["eps"]),
        weight_decay=decay if decoupled else 0.0,
        l2=0.0 if decoupled else decay,
        maximize=bool(group["maximize"]),
        seed=seed,
        follow_rounded=True,
    )


class Adam(FusedOptimizer):
    """`torch.optim.Adam` in one pass over memory, with mixed precision and clipping built in.

        m = beta1 * m + (1 - beta1) * g          v = beta2 * v + (1 - beta2) * g^2
        w = w - lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    Arguments that torch has mean what they mean there. `foreach` and `capturable` change nothing,
    since the step is always fused and never waits for the device; `differentiable` is refused.

    Args:
        max_grad_norm: Clip by one norm over all groups and shards, leaving `.grad` as it is. A norm
            that is not finite skips the step; `math.inf` does that without clipping.
        skip_above: Skip a step whose gradient norm, unscaled and before clipping, is above this or
            is not finite.
        ema_decay: Keep an average of each master, E = ema_decay * E + (1 - ema_decay) * w, in
            float32 or wider. See `ema_weights`.
        weight_update: For 16-bit parameters. "master" updates a float32 copy and rounds it into
            the parameter. "split" (bfloat16) takes the same steps, and stores only the copy's low
            16 bits. "stochastic" (bfloat16) keeps no copy, and rounds at random.
        state_dtype: The moments' dtype. None is float32 (float64 for float64 parameters).
            `torch.bfloat16` and "8bit" moments are rounded at random.
        seed: Keys the random rounding. Give all replicas the same one. None gives each optimizer
            of a process its own, by the order in which they are built.
        fused: True lets a `GradScaler` leave the unscaling to the step, as float16 parameters do.

    Attributes:
        grad_norm: The last step's norm, unscaled and before clipping. None without `max_grad_norm`
            or `skip_above`.
        step_skipped: A bool tensor: whether the last step was skipped.

    Examples:
        >>> weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
        >>> optimizer = Adam([weight], lr=0.5, max_grad_norm=1.0)
        >>> weight.grad = torch.tensor([3.0, -4.0], dtype=torch.bfloat16)
        >>> optimizer.step()
        >>> weight.tolist(), optimizer.grad_norm
        ([0.5, 1.5], tensor(5.))
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_above: float | None = None,
        ema_decay: float | None = None,
        weight_update: str = "master",
        state_dtype: torch.dtype | str | None = None,
        seed: int | None = 0,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "max_grad_norm": max_grad_norm,
            "skip_above": skip_above,
            "ema_decay": ema_decay,
            "weight_update": weight_update,
            "state_dtype": state_dtype,
            "seed": seed,
        }
        super().__init__(params, defaults)

    def _check_options(self, group: Group, *, new: bool) -> None:
        check_options(group, new=new)

    def _algorithm(self, group: Group) -> Algorithm:
        return algorithm(group)

    def _launch_key(self, group: Group) -> Hashable:
        return launch_key(group)

    def _update(self, group: Group, launch: Launch, seed: int | None) -> None:
        update(group, launch, seed)


class AdamW(Adam):
    """`torch.optim.AdamW`: `Adam` with decoupled weight decay, w = w - lr * weight_decay * w.

    Examples:
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = AdamW([weight], lr=0.5, weight_decay=0.5)
        >>> weight.grad = torch.tensor([0.0, 1.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.7500, 0.2500])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_above: float | None = None,
        ema_decay: float | None = None,
        weight_update: str = "master",
        state_dtype: torch.dtype | str | None = None,
        seed: int | None = 0,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        decoupled_weight_decay: bool = True,
    ) -> None:
        if not decoupled_weight_decay:
            raise ValueError("decoupled_weight_decay is False, which AdamW never is: use Adam")
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            max_grad_norm=max_grad_norm,
            skip_above=skip_above,
            ema_decay=ema_decay,
            weight_update=weight_update,
            state_dtype=state_dtype,
            seed=seed,
            foreach=foreach,
            fused=fused,
            capturable=capturable,
            differentiable=differentiable,
            decoupled_weight_decay=True,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as torch's AdamW does with a checkpoint of Adam
            group["decoupled_weight_decay"] = True
