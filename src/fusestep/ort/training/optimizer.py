"""`Optimizer` and `LinearLRScheduler`."""

import numpy as np

from ..files import ArtifactError, PathLike, load_model
from .contents import Group
from .module import Module
from .state import require_values

_GROUP = "group0"
_INPUTS = ["learning_rate", "step", "params", "gradients"]
_MOMENTS = {"first_order_moments": "momentum0", "second_order_moments": "momentum1"}


class Optimizer:
    """Runs `optimizer_model.onnx` on a module's parameters. Its state is in their checkpoint.

    The rate starts at 0.001, after a resume too: a checkpoint does not hold the last one.

    Examples:
        >>> from fusestep.ort.training import CheckpointState
        >>> state = CheckpointState.load_checkpoint("examples/digits/checkpoint")
        >>> module = Module("examples/digits/training_model.onnx", state)
        >>> optimizer = Optimizer("examples/digits/optimizer_model.onnx", module)
        >>> before = module.get_contiguous_parameters(trainable_only=True).numpy()
        >>> _ = module(np.ones((3, 1, 8, 8), "f"), np.array([0, 1, 2]))
        >>> optimizer.step()  # Adam's first step moves a weight by the rate
        >>> print(f"{abs(module.get_contiguous_parameters(True).numpy() - before).max():.4f}")
        0.0010
    """

    def __init__(self, optimizer_uri: PathLike, module: Module) -> None:
        from ..program import load

        model = load_model(optimizer_uri, "optimizer_uri")
        inputs = [value.name for value in model.graph.input]
        if inputs[:4] != _INPUTS or set(inputs[4:]) - _MOMENTS.keys():
            raise ArtifactError(
                f"{optimizer_uri} takes {inputs[:6]}: expected optimizer_model.onnx, which takes "
                f"{_INPUTS} and moments"
            )
        self._program = load(model)
        self._flag = model.graph.output[0].name
        self._moments = {name: _MOMENTS[name] for name in inputs[4:]}
        self._contents = module._contents
        self._lock = module._lock
        self._names = module._train.learned
        self._group = self._contents.groups.get(_GROUP, Group())
        if self._group.moments:
            self._require_fit(optimizer_uri)
        elif not self._contents.is_nominal:
            self._make_moments()
        self._contents.groups[_GROUP] = self._group

    def _require_fit(self, path: PathLike) -> None:
        for name in self._names:
            found = self._group.moments.get(name, {})
            weight = self._contents.weights[name]
            forms = {key: (moment.shape, moment.dtype.name) for key, moment in found.items()}
            expected = dict.fromkeys(self._moments.values(), (weight.shape, weight.dtype.name))
            if forms != expected:
                raise ArtifactError(
                    f"the checkpoint's optimizer state does not fit {path}: {name!r} has the "
                    f"moments {forms}, expected {expected}"
                )

    def _make_moments(self) -> None:
        for name in self._names:
            weight = self._contents.weights[name]
            self._group.moments[name] = {k: np.zeros_like(weight) for k in self._moments.values()}

    def step(self) -> None:
        """Update the parameters from their gradients, which are not reset."""
        require_values(self._contents)
        group = self._group
        names = self._names
        with self._lock:
            if not group.moments:
                self._make_moments()
            grads = [self._contents.grads[name] for name in names]
            feeds = {
                "learning_rate": np.array([group.rate], np.float32),
                "step": np.array([group.step + 1], np.int64),
                "params": [self._contents.weights[name] for name in names],
                "gradients": grads,
                **{
                    feed: [group.moments[name][key] for name in names]
                    for feed, key in self._moments.items()
                },
            }
            # The update checks everything before it writes, so a copy to undo it would be wasted.
            (updated,) = self._program.run_once([self._flag], feeds, grads, undoes=False)
            group.step += int(updated.item())

    def set_learning_rate(self, learning_rate: float) -> None:
        """For the steps from now on. It is rounded to float32."""
        self._group.rate = float(np.float32(learning_rate))

    def get_learning_rate(self) -> float:
        """The next step's rate."""
        return self._group.rate


class LinearLRScheduler:
    """Sets the rate from the optimizer's number of steps t, when built and at each `step`.

    ONNX Runtime 1.19.2 uses its two counts in each other's place, and so does this. With T for
    `total_step_count` and W for `warmup_step_count`, the rate is `initial_lr` times

        t / T  while t < T,  and then  max(0, (W - t) / max(1, W - T))

    So to warm up for 100 steps and reach 0 at step 1000, pass `(optimizer, 1000, 100, rate)`.

    Examples:
        >>> from fusestep.ort.training import CheckpointState
        >>> state = CheckpointState.load_checkpoint("examples/digits/checkpoint")
        >>> module = Module("examples/digits/training_model.onnx", state)
        >>> optimizer = Optimizer("examples/digits/optimizer_model.onnx", module)
        >>> scheduler = LinearLRScheduler(optimizer, 1000, 4, 1.0)
        >>> optimizer.step()
        >>> scheduler.step()
        >>> optimizer.get_learning_rate()
        0.25
    """

    def __init__(
        self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float
    ) -> None:
        self._optimizer = optimizer
        self._peak_rate = np.float32(initial_lr)
        self._peak = total_step_count
        self._end = warmup_step_count
        optimizer._group.initial_rate = float(self._peak_rate)
        self.step()

    def step(self) -> None:
        """Call it after the optimizer's `step`."""
        t = self._optimizer._group.step
        if t < self._peak:
            share = t / self._peak
        else:
            share = max(0, self._end - t) / max(1, self._end - self._peak)
        self._optimizer.set_learning_rate(float(self._peak_rate * np.float32(share)))
