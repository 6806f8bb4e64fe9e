"""Reads an optimizer from torch's distributed checkpoint, by that checkpoint's own list of keys.

`dcp.load` fills in a state dict that it is given, and passes over whatever that one lacks. So the
dict is built from the checkpoint's metadata, and not from the optimizer's present state.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._torch import flattened_by_fsdp
from . import byte_moments
from .by_name import regrouped
from .options import Group
from .state_tensors import empty_like

Path = tuple[str | int, ...]  # of a value in a nested state dict. A number is a place in a list


def read_distributed(
    live_groups: list[Group], model: torch.nn.Module, source: Any, key: str
) -> tuple[dict[str, Any], list[Group]]:
    """A `state_dict()`, and the optimizer's parameters in that one's groups."""
    import torch.distributed.checkpoint as dcp

    reader = dcp.FileSystemReader(source) if isinstance(source, str | os.PathLike) else source
    metadata = reader.read_metadata()
    paths = _paths_under(key, metadata.planner_data or {})
    live_names = _names_in(model, live_groups)
    params = {
        name: param
        for group, names in zip(live_groups, live_names, strict=True)
        for name, param in zip(names, group["params"], strict=True)
    }
    values = {}
    for flat_key, path in paths.items():
        stored = metadata.state_dict_metadata[flat_key]
        if path[0] == "param_groups":
            values[flat_key] = _destination(stored)
        elif path[1] in params:
            values[flat_key] = _destination(stored, params[str(path[1])], path[2])
    dcp.load(values, storage_reader=reader)

    checkpoint = {"state": {}} | _nested({paths[flat]: value for flat, value in values.items()})
    groups = _own_groups(checkpoint["param_groups"], params)
    _put_rates_back(groups, params)
    checkpoint["param_groups"] = groups
    saved_names = [group["params"] for group in groups]
    return checkpoint, regrouped(live_groups, live_names, groups, saved_names)


def _paths_under(key: str, all_paths: Mapping[str, Path]) -> dict[str, Path]:
    """For each of the checkpoint's flat keys that is this optimizer's, its path from there."""
    roots = {
        ".".join(map(str, path[:-3])): path[:-3]
        for path in all_paths.values()
        if path[-3:] == ("param_groups", 0, "params")
    }
    if key not in roots:
        raise ValueError(
            f"the checkpoint has no optimizer under the key {key!r}, as get_state_dict gives one "
            f"without flatten_optimizer_state_dict: it has them under {sorted(roots)}"
        )
    depth = len(roots[key])
    return {
        flat_key: path[depth:]
        for flat_key, path in all_paths.items()
        if path[:depth] == roots[key] and path[depth] in ("state", "param_groups")
    }


def _names_in(model: torch.nn.Module, groups: list[Group]) -> list[list[str]]:
    """Each parameter's name as torch saves it, which leaves out wrappers such as DDP."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    params = [param for group in groups for param in group["params"]]
    if any(map(flattened_by_fsdp, params)):
        raise RuntimeError("load_distributed cannot see how FSDP1 shards: use fully_shard")
    if not set(params) <= set(model.parameters()):
        raise ValueError("the optimizer has parameters that are not the model's, and so no names")
    stand_in = torch.optim.Optimizer([{"params": group["params"]} for group in groups], {})
    stand_in.state[params[0]] = {}  # torch would make an optimizer with no state take a step
    named: Any = get_optimizer_state_dict(model, stand_in)
    return [group["params"] for group in named["param_groups"]]


def _destination(stored: Any, param: Tensor | None = None, key: str | int = "") -> Tensor | None:
    """What `dcp.load` is to fill. A rank reads only its shard of what is sharded with `param`."""
    if not hasattr(stored, "size"):  # it is not a tensor, and will replace the None
        return None
    shape = stored.size
    dtype = stored.properties.dtype
    if param is not None and shape == param.shape:
        return empty_like(param, dtype)
    if (
        param is not None
        and key == byte_moments.SCALES
        and byte_moments.row_axes(param) is not None
    ):
        scales = byte_moments.new_scales(param, shape[-1])
        if scales.shape == shape:
            return scales
    return torch.empty(shape, dtype=dtype, device="cpu")


def _nested(values: Mapping[Path, Any]) -> Any:
    if () in values:
        return values[()]
    branches: dict[Any, dict[Path, Any]] = {}
    for path, value in values.items():
        branches.setdefault(path[0], {})[path[1:]] = value
    if all(isinstance(step, int) for step in branches):
        return [_nested(branches[index]) for index in sorted(branches)]
    return {step: _nested(branch) for step, branch in branches.items()}


def _own_groups(groups: list[Group], params: Mapping[str, Tensor]) -> list[Group]:
    """Several optimizers may have been saved as one. The others' groups are left out."""
    own = [g for g in groups if not g["params"] or not params.keys().isdisjoint(g["params"])]
    saved = {name for group in own for name in group["params"]}
    if saved != params.keys():
        raise ValueError(
            f"the checkpoint's optimizer lacks the parameters {sorted(params.keys() - saved)} and "
            f"adds {sorted(saved - params.keys())}: expected the same ones"
        )
    return own


def _put_rates_back(groups: list[Group], params: Mapping[str, Tensor]) -> None:
    """A checkpoint records no device. On its parameters' one, a tensor rate can be captured."""
    for group in groups:
        if isinstance(group.get("lr"), Tensor) and group["params"]:
            group["lr"] = group["lr"].to(params[group["params"][0]].device)
