"""Notices state that torch.distributed.checkpoint did not load.

It fills in the optimizer's own `state_dict()`, so it loads only the keys that this already has.
With `allow_partial_load`, a checkpoint of another mode gives its options and its step counts, and
leaves the other tensors as they were. They would pass for the checkpoint's.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._dtensor import local_part, whole
from .byte_moments import SCALES
from .state_tensors import State
from .storage import Storage

_REMEDY = "Build the optimizer in the checkpoint's mode, load it, and then call convert_state"


class Loaded(NamedTuple):
    """One parameter, with its state and storage in the checkpoint and in the optimizer."""

    param: Tensor
    state: State
    storage: Storage
    live_state: State
    live_storage: Storage

    @property
    def was_filled_in_place(self) -> bool:
        return "step" in self.state and self.state["step"] is self.live_state.get("step")

    def missing_keys(self) -> set[str]:
        """Those that the saved options call for, if they are not the optimizer's."""
        if self.storage == self.live_storage:
            return set()
        needed = {tensor.key for tensor in self.storage.layout(self.param).tensors}
        return needed - self.state.keys()

    def has_blank_moments(self) -> bool:
        moments = self.storage.algorithm.moments
        keys = {key for moment in moments for key in (moment.key, moment.codes_key)}
        return not any(whole(self.state[key].any()) for key in sorted(keys & self.state.keys()))


def require_whole_load(loaded: Sequence[Loaded]) -> None:
    # A missing key alone proves nothing: the mode may have changed since a parameter's last step.
    lacking = [each for each in loaded if each.missing_keys()]
    if lacking and (lacking[0].was_filled_in_place or all(map(Loaded.has_blank_moments, lacking))):
        raise ValueError(
            f"the checkpoint is of another mode, and its {sorted(lacking[0].missing_keys())} were "
            f"not loaded, as happens with allow_partial_load. {_REMEDY}"
        )

    # torch's own checkpoints name no mode. Only gradients that were all 0 also leave blank codes.
    in_bytes = [each for each in loaded if SCALES in each.state]
    if all(map(Loaded.has_blank_moments, in_bytes)):
        stepped = [each for each in in_bytes if local_part(each.state.get("step", 0)) > 1]
        problem = (
            "every 8-bit moment in the checkpoint is 0, as happens when one with other moments is "
            f"loaded with allow_partial_load. {_REMEDY}"
        )
        if stepped and stepped[0].was_filled_in_place:
            raise ValueError(problem)
        if stepped:
            warnings.warn(f"fusestep: {problem}", stacklevel=2)
