"""Resumes a run in the groups that it was saved in, which `muon_groups` may no longer make.

One algorithm's state is of no use to the other, so the checkpoint outranks the optimizer here, as
it does for every option.
"""

from ..by_name import matched_groups
from ..options import Group
from .group_keys import ADAMW_ONLY, FOR_ADAMW_GROUPS


def as_saved(live_groups: list[Group], saved_groups: list[Group]) -> list[Group]:
    """The live parameters in the saved groups, with only the options that those may inherit."""
    matched = matched_groups(saved_groups, live_groups)
    if len(matched) != len(saved_groups):  # it will be refused
        return live_groups
    memberships = [set(group["params"]) for group in live_groups]
    stand_ins = []
    for live, saved in zip(matched, saved_groups, strict=True):
        if saved.get("algorithm", live["algorithm"]) != live["algorithm"]:
            members = {key: live[key] for key in ("params", "param_names") if key in live}
            stand_ins.append(saved | members)
            continue
        # These keys are absent while they are off, and a run keeps its rate factor and its beta1.
        absent = {"transposed", "momentum"} if "algorithm" in saved else set()
        if set(live["params"]) not in memberships:
            absent.add("parts")
        stand_ins.append({key: value for key, value in live.items() if key not in absent})
    return stand_ins


def without_ignored_keys(group: Group) -> Group:
    """Release 0.3 let a group keep keys that it ignored, which are now refused."""
    group = {key: value for key, value in group.items() if key not in FOR_ADAMW_GROUPS}
    if "use_muon" in group and "algorithm" in group:
        group["use_muon"] = group["algorithm"] == "muon"
    if group.get("algorithm") == "muon":
        for key in ADAMW_ONLY:
            group.pop(key, None)
    return group
