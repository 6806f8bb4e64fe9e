"""`Adam` and `AdamW`."""

import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._dtensor import local_part
from .._kernels.memory import require_memory
from .callers import enclosing_zero_optimizer, is_grad_scaler_step
from .checkpoint import FORMAT_VERSION, VERSION_KEY, read_checkpoint
from .clipping import Verdict, global_sum_of_squares, judge
from .options import Group, adam_spec, check_options, shared_max_grad_norm
from .state import check_parameter
from .update import GroupUpdate, StateWatch, kernel_grad


class Adam(torch.optim.Optimizer):
    """`torch.optim.Adam` in one pass over memory, with mixed precision and clipping built in.

        m = beta1 * m + (1 - beta1) * g          v = beta2 * v + (1 - beta2) * g^2
        w = w - lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    Arguments that torch has mean what they mean there. `foreach` and `capturable` change nothing,
    since the step is always fused and never waits for the device; `differentiable` is refused.

    Args:
        max_grad_norm: Clip by one norm over all groups and shards, leaving `.grad` as it is. A norm
            that is not finite skips the step; `math.inf` does that without clipping.
        weight_update: For 16-bit parameters. "master" updates a float32 copy and rounds it into
            the parameter. "stochastic" (bfloat16) keeps no copy, and rounds at random.
        state_dtype: The moments' dtype. None is float32 (float64 for float64 parameters).
            `torch.bfloat16` moments are rounded at random.
        seed: Keys the random rounding. Give all replicas the same one.
        fused: True lets a `GradScaler` leave the unscaling to the step, as float16 parameters do.

    Attributes:
        grad_norm: The last step's norm, unscaled and before clipping. None without `max_grad_norm`.
        step_skipped: A bool tensor: whether the last step was skipped for an overflow.

    Example:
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
        weight_update: str = "master",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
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
            "weight_update": weight_update,
            "state_dtype": state_dtype,
            "seed": seed,
            VERSION_KEY: FORMAT_VERSION,
        }
        check_options(defaults)
        super().__init__(params, defaults)
        shared_max_grad_norm(self.param_groups)
        zero = enclosing_zero_optimizer()
        self._zero = None if zero is None else weakref.ref(zero)
        self._unscales = bool(fused) or any(p.dtype is torch.float16 for p in self._all_params())
        self._updates: dict[int, GroupUpdate] = {}
        self._state_watch = StateWatch(self.state)
        self._last = Verdict()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_unscales": self._unscales, "_last": self._last}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_zero", None)
        self._updates, self._state_watch = {}, StateWatch(self.state)

    @property
    def grad_norm(self) -> Tensor | None:
        return self._last.grad_norm

    @property
    def step_skipped(self) -> Tensor:
        return torch.tensor(False) if self._last.skip is None else self._last.skip

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler should leave unscaling and skipping to `step`.

        Not by default: it hides skips from Accelerate, and stops Lightning from clipping.
        """
        if not self._unscales and is_grad_scaler_step(sys._getframe(1)):
            # Stands only if the scaler finds an overflow, and so never calls `step`.
            clips = shared_max_grad_norm(self.param_groups) is not None
            self._last = Verdict(
                None, torch.tensor(True), torch.tensor(math.inf) if clips else None
            )
        return self._unscales

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            group = self.param_groups[-1]
            check_options(group)
            for index, param in enumerate(group["params"]):
                if param.requires_grad:
                    name = f"parameter {index} of group {len(self.param_groups) - 1}"
                    check_parameter(name, param, group)
        except Exception:
            self.param_groups.pop()
            raise

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure` returns, if given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            with torch.no_grad():
                self._step()
        finally:
            for update in self._updates.values():
                update.release_grads()
        return loss

    def _step(self) -> None:
        if not self._state_watch.holds_for(self.state):
            self._updates, self._state_watch = {}, StateWatch(self.state)
        # Every group is checked before any is written.
        specs = [adam_spec(group) for group in self.param_groups]
        updates = [self._checked_update(i, group) for i, group in enumerate(self.param_groups)]
        self._updates = dict(enumerate(updates))  # without those of groups that have gone
        self._last = verdict = self._judge(updates)
        if verdict.skip is not None and verdict.skip.is_cpu and verdict.skip.item():
            return
        if not all(update.stored for update in updates):
            for update in updates:
                update.store(self.state)
            self._state_watch = StateWatch(self.state)
        for update, spec in zip(updates, specs, strict=True):
            update.run(spec, verdict.grad_factor, verdict.skip)

    def _all_params(self) -> list[Tensor]:
        """Under ZeRO, that includes the parameters that other ranks update."""
        owner = self._zero and self._zero()
        return [p for group in (owner or self).param_groups for p in group["params"]]

    def _checked_update(self, index: int, group: Group) -> GroupUpdate:
        update = self._updates.get(index)
        if update is None or not update.renew(group):
            self._updates.pop(index, None)
            check_options(group)
            positions = {id(p): position for position, p in enumerate(self._all_params())}
            update = self._updates[index] = GroupUpdate(group, self.state, positions)
        return update

    def _judge(self, updates: list[GroupUpdate]) -> Verdict:
        max_grad_norm = shared_max_grad_norm(self.param_groups)
        squares, norm_dtype = None, torch.float32
        if max_grad_norm is not None:
            if self._zero is None:
                params = [p for update in updates for p in update.params]
                grads = [grad for update in updates for grad in update.grads.tensors]
            else:  # ZeRO runs under DDP, so this rank holds every gradient
                params = [p for p in self._all_params() if p.grad is not None]
                grads = [kernel_grad("a parameter", p) for p in params]
                for grad in grads:
                    require_memory("a gradient", grad)
            squares = global_sum_of_squares(params, grads) if params else torch.zeros(())
            if any(grad.dtype is torch.float64 for grad in grads):
                norm_dtype = torch.float64
        loss_scale, overflow = (getattr(self, name, None) for name in ("grad_scale", "found_inf"))
        if not isinstance(overflow, Tensor):  # GradScaler gives 0 if there are no gradients
            overflow = None
        return judge(squares, norm_dtype, max_grad_norm, loss_scale, local_part(overflow))

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this optimizer, or of torch's Adam or AdamW.

        Masters and moments keep their precision. Options that the checkpoint lacks keep their
        present values. If it is refused, the optimizer is left as it was.
        """
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        with torch.no_grad():
            state, groups = read_checkpoint(state_dict, self.param_groups)
        self.__setstate__({"state": state, "param_groups": groups})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)


class AdamW(Adam):
    """`torch.optim.AdamW`: `Adam` with decoupled weight decay, w = w - lr * weight_decay * w."""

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
        weight_update: str = "master",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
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
