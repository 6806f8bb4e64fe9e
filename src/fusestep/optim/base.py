"""What any fused optimizer does around its kernel: groups, clipping, loss scaling, checkpoints."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._dtensor import local_part
from .._kernels.transfers import is_capturing, refuse_host_read_in_capture
from .._kernels.updates.launches import Launch, launches
from .._torch import GradScalerProtocol, enclosing_zero_optimizer, flattened_by_fsdp, not_compiled
from . import average, moments, replays, weights
from .average_in_model import holding_averages
from .blocks import EagerBlock, OpenBlocks
from .checkpoint import FORMAT_VERSION, VERSION_KEY, read_checkpoint
from .clipping import StepDecision, decide, global_sum_of_squares
from .distributed_checkpoint import read_distributed
from .flat_shards import require_not_swapped
from .in_backward import StepInBackward
from .members import Members
from .moments import Algorithm
from .options import (
    SAVED_IF_SET,
    Group,
    check_seed,
    next_own_seed,
    norm_limits,
    plain_options,
    saved_options,
    signed_seed,
)
from .report import Report, Reporter
from .resting import advance_averages, resting_members
from .runs import Run, runs_of
from .state_tensors import State
from .storage import Storage
from .work import Work, checked_gradients


class FusedOptimizer(GradScalerProtocol, torch.optim.Optimizer):
    """A subclass supplies the next three methods.

    Beside its own options, its `defaults` have "max_grad_norm", "weight_update", "state_dtype",
    "seed" and "fused", and may have "ema_decay" and "skip_above". Those are seen to here.
    """

    def _check_options(self, group: Group, *, new: bool) -> None:
        """Raise unless its own options are good. Those of a `new` group have met no scheduler."""
        raise NotImplementedError

    def _algorithm(self, group: Group) -> Algorithm:
        raise NotImplementedError

    def _update(self, group: Group, launch: Launch, seed: int | None) -> None:
        """Update a batch of the group's parameters. With a `seed`, it must round at random."""
        raise NotImplementedError

    def _launch_key(self, group: Group) -> Hashable:
        """Groups with one key share an `_update`, whose group then has a list of their rates."""
        return id(group)

    def _update_run(self, group: Group, run: Run, decision: StepDecision, seed: int | None) -> None:
        """An algorithm that needs whole parameters, and not their elements alone, replaces this."""
        for launch in launches(run.updates, decision.grad_factor, decision.skip, chosen=run.rows):
            self._update(group, launch, seed)

    def _check_parameter(self, group: Group, name: str, param: Tensor) -> None:
        self._storage(group).check_parameter(name, param)

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        defaults = {**plain_options(defaults), VERSION_KEY: FORMAT_VERSION}
        for key in SAVED_IF_SET:
            defaults.setdefault(key, None)
        self._given: set[int] = set()  # the `id` of each parameter that `add_param_group` saw
        if defaults["seed"] is None:
            defaults["seed"] = next_own_seed()
        self._check_group(defaults, new=True)
        super().__init__(params, defaults)
        norm_limits(self.param_groups)
        zero = enclosing_zero_optimizer()
        self._zero = None if zero is None else weakref.ref(zero)
        # Not by default: it hides skips from Accelerate, and stops Lightning from clipping.
        float16 = any(param.dtype is torch.float16 for param in self._all_ranks_members().params)
        self._unscales = bool(defaults["fused"]) or float16
        self._last = StepDecision()
        self._blocks = OpenBlocks()

    def __getstate__(self) -> dict[str, Any]:
        self._blocks.require_own_weights("a copy or a pickle of the optimizer")
        return {**super().__getstate__(), "_unscales": self._unscales, "_last": tuple(self._last)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_zero", None)
        self.__dict__.setdefault("_blocks", OpenBlocks())
        self.__dict__.setdefault("_given", set(map(id, Members.of(self.param_groups).params)))
        self._last = StepDecision(*self._last)
        for group in (self.defaults, *self.param_groups):
            group[VERSION_KEY] = FORMAT_VERSION
            for key in SAVED_IF_SET:
                group.setdefault(key, None)

    @property
    def grad_norm(self) -> Tensor | None:
        return self._last.grad_norm

    @property
    def step_skipped(self) -> Tensor:
        return torch.tensor(False, device="cpu") if self._last.skip is None else self._last.skip

    def _scaler_may_skip(self) -> None:
        norm = torch.tensor(math.inf) if norm_limits(self.param_groups).names() else None
        self._last = StepDecision(None, torch.tensor(True), norm)  # a step would replace it
        if (reporter := self._blocks.reporter) is not None:
            members = self._members().with_gradients()
            reporter.expect_skip(partial(self._report_skip, reporter, members))

    @torch.no_grad()
    def _report_skip(self, reporter: Reporter, members: Members) -> None:
        """The scaler has unscaled these gradients, and skipped."""
        work = self._checked_work(members)
        reporter.watch(work)
        reporter.measure_if_skipped(work, self._last.skip)
        reporter.finish(None)
        if members.params and not reporter.report.grad_norm.any():
            raise RuntimeError(
                "a GradScaler skipped this step, and its gradients were zeroed before they could "
                "be reported: use the optimizer's zero_grad, or zero them after the block"
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._blocks.reporter is not None:
            self._blocks.reporter.settle()
        super().zero_grad(set_to_none)

    def _check_group(self, group: Group, *, new: bool = False) -> None:
        self._check_options(group, new=new)
        weights.check_option(group["weight_update"])
        moments.check_option(group["state_dtype"])
        average.check_option(group.get("ema_decay"))
        check_seed(group["seed"])

    def _storage(self, group: Group) -> Storage:
        averages = group.get("ema_decay") is not None
        algorithm = self._algorithm(group)
        return Storage(algorithm, group["weight_update"], group["state_dtype"], averages)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            group = self.param_groups[-1]
            group.update(plain_options(group))
            self._check_group(group, new=True)
            norm_limits([group])
            for index, param in enumerate(group["params"]):
                if param.requires_grad:
                    place = f"{index} of group {len(self.param_groups) - 1}"
                    label = group["param_names"][index] if "param_names" in group else place
                    self._check_parameter(group, f"parameter {label}", param)
        except Exception:
            self.param_groups.pop()
            raise
        self._given.update(map(id, group["params"]))

    @not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure` returns, if given."""
        self._blocks.require_own_weights("step")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        blocks = self._blocks
        members = self._members()
        self._check_step(members)
        moving = members.with_gradients()
        follows_backward = blocks.after_backward
        blocks.after_backward = False
        if follows_backward and not moving.params:
            return  # A trainer calls `step` after `step_in_backward` has taken that step.
        work = self._checked_work(moving)
        if len(moving.params) < len(members.params):
            average.drop_unwanted(self.param_groups, self.state)
        resting = self._resting_work(members)
        decision = StepDecision(*blocks.decisions.of(self._decide(work)))
        self._last = decision
        if blocks.reporter is not None:
            blocks.reporter.watch(work)
        if decision.skip is None or not decision.skip.is_cpu or not decision.skip.item():
            self._write(work, decision)
            if resting is not None:
                resting.store_new_states(self.state)
                advance_averages(resting, self.param_groups, decision.skip)
        if blocks.reporter is not None:
            blocks.reporter.measure_if_skipped(work, decision.skip)
            blocks.reporter.finish(getattr(self, "grad_scale", None))

    def _check_step(self, members: Members) -> None:
        for group in self.param_groups:
            self._check_group(group)
        features = norm_limits(self.param_groups).names()
        if self._blocks.reporter is not None:
            features.append("reporting")
        if average.averaging_groups(self.param_groups):
            features.append("ema_decay")
            if any(map(flattened_by_fsdp, members.params)):
                raise RuntimeError("ema_decay cannot reach FSDP1's whole weights: use fully_shard")
        if features:
            require_not_swapped(features[0], members.params, self._given)

    def _resting_work(self, members: Members) -> Work | None:
        if not average.averaging_groups(self.param_groups):
            return None
        stepped = self._blocks.stepped or ()
        return self._checked_work(resting_members(members, self.param_groups, self.state, stepped))

    @not_compiled
    def step_in_backward(self, *, gradients_are_final: bool = False) -> AbstractContextManager[Any]:
        """A block whose `backward()` also does `step()` and `zero_grad()`, as it goes.

        Each is updated once its gradient is complete, small ones a few at a time, and that gradient
        is then freed. The result is bit for bit that of `backward(); step()`. A block takes one
        backward.

        It raises before anything moves if a step may need more than its own gradient: with
        `max_grad_norm`, `skip_above`, a `GradScaler`, DDP, ZeRO or FSDP1. After an exception in
        backward itself, each parameter has taken the whole step or none.

        Args:
            gradients_are_final: Your word that no scaler scales the loss, and that nothing averages
                the gradients after backward. Neither leaves a mark, so without it the block also
                refuses a loss that is multiplied by a 0-D float32 tensor and, if there is a process
                group, any parameter that is not a DTensor over all the ranks.

        Examples:
            >>> import fusestep
            >>> weight = torch.ones(2, requires_grad=True)
            >>> optimizer = fusestep.Adam([weight], lr=0.5)
            >>> with optimizer.step_in_backward():
            ...     weight.sum().backward()
            >>> weight.tolist(), weight.grad
            ([0.5, 0.5], None)
        """
        return EagerBlock(partial(StepInBackward, self, gradients_are_final))

    @not_compiled
    def _step_alone(self, members: Members) -> None:
        """For parameters whose step needs no norm, and is never skipped."""
        with torch.no_grad():
            work = self._checked_work(members.with_gradients())
            if self._blocks.reporter is not None:
                self._blocks.reporter.watch(work)
            self._write(work, StepDecision())

    @not_compiled
    def reporting(self) -> AbstractContextManager[Report]:
        """A block that gives a `Report`, which each step inside it fills in anew.

        The kernels take its sums as they go, so nothing is copied, nothing waits for the device,
        and no bit of the step changes. With sharded parameters, every rank must ask for it.

        Examples:
            >>> import fusestep
            >>> weight = torch.ones(4, requires_grad=True)
            >>> optimizer = fusestep.Adam([("weight", weight)], lr=0.25)
            >>> weight.grad = torch.full((4,), 3.0)
            >>> with optimizer.reporting() as report:
            ...     optimizer.step()
            >>> print(report)
            parameter    gradient      update      weight
            weight      6.000e+00   5.000e-01   1.500e+00
        """
        return EagerBlock(self._reporting)

    @contextmanager
    def _reporting(self) -> Iterator[Report]:
        if self._blocks.reporter is not None:
            raise RuntimeError("reporting is open already: expected one block at a time")
        reporter = Reporter()
        self._blocks.reporter = reporter
        try:
            yield reporter.report
            reporter.settle()
        finally:
            reporter.forget()
            self._blocks.reporter = None

    @not_compiled
    def ema_weights(self) -> AbstractContextManager[None]:
        """A block in which each parameter holds its average, rounded to the parameter's dtype.

        The parameters' own values are set aside in a copy, and come back bit for bit, after an
        exception too. Buffers are left alone. A step or a load inside the block raises.

        Examples:
            >>> import fusestep
            >>> weight = torch.ones(1, requires_grad=True)
            >>> optimizer = fusestep.Adam([weight], lr=0.5, ema_decay=0.75)
            >>> weight.grad = torch.ones(1)
            >>> optimizer.step()
            >>> with optimizer.ema_weights():
            ...     weight.tolist()
            [0.875]
            >>> weight.tolist()
            [0.5]
        """
        return EagerBlock(self._holding_averages)

    def _holding_averages(self) -> AbstractContextManager[None]:
        self._blocks.require_own_weights("ema_weights")
        if not average.averaging_groups(self.param_groups):
            raise RuntimeError("ema_weights needs an average, but no group has an ema_decay")
        members = self._members()
        self._check_step(members)
        zero = self._zero and self._zero()
        averaged = average.having_one(members, self.param_groups, self.state)
        return holding_averages(averaged, self.state, self._blocks, zero)

    def _members(self) -> Members:
        whole = None if self._zero is None else self._all_ranks_members().params
        return Members.of(self.param_groups, whole)

    def _all_ranks_members(self) -> Members:
        """Under ZeRO, that includes the parameters that other ranks update."""
        owner = self._zero and self._zero()
        return Members.of((owner or self).param_groups)

    def _checked_work(self, members: Members) -> Work:
        storages = {index: self._storage(self.param_groups[index]) for index in set(members.groups)}
        work = Work(members, storages, self.state)
        if is_capturing():
            work.require_replayable()
            for name, value in (item for group in self.param_groups for item in group.items()):
                if isinstance(value, Tensor) and not name.endswith("lr"):
                    refuse_host_read_in_capture(name, value)
            self._blocks.was_captured = True
        return work

    def _decide(self, work: Work) -> StepDecision:
        limits = norm_limits(self.param_groups)
        squares = None
        norm_dtype = torch.float32
        if limits.names():
            params, grads = work.gradients()
            if self._zero is not None:  # ZeRO runs under DDP, so this rank holds every gradient
                members = self._all_ranks_members().with_gradients()
                params = members.params
                grads = checked_gradients(members)
            squares = global_sum_of_squares(params, grads) if params else torch.zeros(())
            if any(grad.dtype is torch.float64 for grad in grads):
                norm_dtype = torch.float64
        loss_scale = getattr(self, "grad_scale", None)
        overflow = getattr(self, "found_inf", None)
        # GradScaler gives 0 if there are no gradients.
        overflow = local_part(overflow) if isinstance(overflow, Tensor) else None
        return decide(squares, norm_dtype, limits, loss_scale, overflow)

    def _write(self, work: Work, decision: StepDecision) -> None:
        work.store_new_states(self.state)
        for group, run in runs_of(work, self.param_groups, self._launch_key):
            seed = None
            if self._storage(group).rounds_at_random:
                seed = signed_seed(
                    self.defaults["seed"] if group["seed"] is None else group["seed"]
                )
            self._update_run(group, run, decision, seed)
        work.finish()

    @torch.no_grad()
    def full_precision_state(self, param: Tensor, *keys: str) -> dict[str, Tensor]:
        """Copies of a parameter's "master", its moments, its "step" and any "ema", in any mode.

        If you name some `keys`, only those are decoded.

        The moments are under torch's keys. All but the step have the parameter's shape and
        placements, and are float32 or wider. If no master is kept, "master" is the parameter.

        Examples:
            >>> import fusestep
            >>> weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
            >>> optimizer = fusestep.Adam([weight], lr=1e-3, weight_update="split")
            >>> weight.grad = torch.ones_like(weight)
            >>> optimizer.step()
            >>> weight.item(), optimizer.full_precision_state(weight)["master"]
            (1.0, tensor([0.9990]))
        """
        members = self._members()
        own_value = (self._blocks.own_weights or {}).get(param, param)
        for row, member in enumerate(members.params):
            if member is param:
                storage = self._storage(self.param_groups[members.groups[row]])
                found = self.state.get(param, {})
                return storage.full_precision(members.name(row), own_value, found, keys)
        raise ValueError("param is not one of this optimizer's parameters")

    @torch.no_grad()
    def convert_state(self, **options: Any) -> None:
        """Give every group another `weight_update` or `state_dtype`, and convert the state now.

        A split master is half in the parameter, so load the model's weights first.

        Examples:
            >>> import fusestep
            >>> weight = torch.ones(64, 64, requires_grad=True)
            >>> optimizer = fusestep.Adam([weight])
            >>> weight.grad = torch.ones_like(weight)
            >>> optimizer.step()
            >>> optimizer.convert_state(state_dtype="8bit")
            >>> optimizer.state[weight]["moment_scales"].dtype
            torch.uint8
        """
        self._blocks.require_own_weights("convert_state")
        if self._blocks.was_captured:
            raise RuntimeError(f"convert_state would make new tensors, but {replays.REMEDY}")
        if unknown := options.keys() - {"weight_update", "state_dtype"}:
            raise TypeError(f"got {sorted(unknown)}: expected weight_update or state_dtype")
        for group in self.param_groups:
            self._check_group(group | options)
        members = self._members()
        storages = [self._storage(group | options) for group in self.param_groups]
        for row, param in enumerate(members.params):
            if param.requires_grad or param in self.state:
                storages[members.groups[row]].check_parameter(members.name(row), param)
        for group in (self.defaults, *self.param_groups):
            group.update(options)
        for row, param in enumerate(members.params):  # one by one, to need little memory
            if found := self.state.get(param):
                storage = storages[members.groups[row]]
                self.state[param] = storage.complete(members.name(row), param, found)

    @not_compiled
    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the options in plain values, whatever a scheduler has put there."""
        checkpoint = super().state_dict()
        if "param_groups" in checkpoint:  # a hook may have made something else of it
            checkpoint["param_groups"] = list(map(saved_options, checkpoint["param_groups"]))
        return checkpoint

    @not_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this optimizer, or of its counterpart in torch.

        The state keeps its precision. Options that the checkpoint lacks keep their present values.
        If both name the same parameters, they are matched by name, and the optimizer takes the
        checkpoint's groups. If it is refused, the optimizer is left as it was.
        """
        self._blocks.require_own_weights("load_state_dict")
        state: dict[Any, State] = {}
        live_state = dict(self.state) if self._blocks.was_captured else {}
        live_groups = self.param_groups

        # torch would cast the state to the parameters' dtypes, so it is given only the groups.
        def take_state(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            with torch.no_grad():
                found, groups = read_checkpoint(
                    checkpoint, self.param_groups, self.state, self._check_group, self._storage
                )
            if self._blocks.was_captured:
                replays.require_same_forms(self.state, found)
            state.update(found)
            self.param_groups = groups
            numbered = [group | {"params": range(len(group["params"]))} for group in groups]
            return {"state": {}, "param_groups": numbered}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(state), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
        if self._blocks.was_captured:
            replays.load_in_place(live_state, live_groups, self.state, self.param_groups)
        self.defaults.update(norm_limits(self.param_groups)._asdict())  # for a group added later

    @not_compiled
    def load_distributed(self, model: torch.nn.Module, source: Any, key: str = "optimizer") -> None:
        """`load_state_dict`, from what torch.distributed.checkpoint saved on any number of ranks.

        It reads all that the checkpoint holds for these parameters, whatever mode this optimizer
        is in. Every rank calls it, after loading the model's weights.

        Args:
            model: It gives the parameters their names.
            source: The checkpoint's folder, or a `StorageReader`.
            key: Where the saved dict had the optimizer's part of `get_state_dict`. Nested keys are
                joined with dots.
        """
        before = self.param_groups
        checkpoint, self.param_groups = read_distributed(before, model, source, key)
        try:
            self.load_state_dict(checkpoint)
        except Exception:
            self.param_groups = before
            raise
