"""Refuses what `dcp.load` with `allow_partial_load` has left half loaded, where that shows.

It fills in the optimizer's own `state_dict()`, so it loads only the keys that this already has, and
the other tensors would pass for the checkpoint's. Only the checkpoint's list of keys tells for
certain, and `load_distributed` reads that.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._dtensor import local_part, whole
from .byte_moments import SCALES
from .state_tensors import State
from .storage import Storage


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

    def has_blank_codes(self) -> bool:
        keys = [moment.codes_key for moment in self.storage.algorithm.moments]
        return not any(whole(self.state[key].any()) for key in keys if key in self.state)


def require_whole_load(loaded: Sequence[Loaded]) -> None:
    filled = [each for each in loaded if each.was_filled_in_place]
    missing = {key for each in filled for key in each.missing_keys()}
    in_bytes = [each for each in filled if SCALES in each.state]
    has_stepped = any(local_part(each.state["step"]) > 1 for each in in_bytes)
    if missing or (has_stepped and all(map(Loaded.has_blank_codes, in_bytes))):
        raise ValueError(
            f"the checkpoint's {sorted(missing) or 'moments'} were not loaded, as happens with "
            "allow_partial_load when the modes differ: use optimizer.load_distributed"
        )
