"""Which algorithm each parameter gets under a trainer, in a new run and in one that resumes.

A trainer's optimizer has no names, and its scheduler has an entry for each group. So a run must
resume in the very groups that it was saved in, and those have to be known before either is built.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from transformers.trainer import SCHEDULER_NAME

from ...optim.muon.kinds import ADAMW, Kind, kinds
from ...optim.muon.structure.hidden import declared
from ...optim.muon.structure.layers import CONVOLUTIONS, RECURRENT, is_vector

FILE = "fusestep_muon.json"
# torch's wrappers put these into a name, and a run may resume with other wrappers.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def _plain(name: str) -> str:
    """Checkpoints hold these names, so unlike `optim/by_name.py` it must keep a "module"."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def chosen_kinds(
    model: nn.Module, options: Mapping[str, Any], checkpoint: str | None
) -> dict[Tensor, Kind]:
    listed = {
        algorithm: list(_modules_named(model, algorithm, options.get(f"{algorithm}_modules", ())))
        for algorithm in ("adamw", "muon")
    }
    wanted = kinds(model, **listed)
    if checkpoint is None or not Path(checkpoint, SCHEDULER_NAME).exists():  # weights alone
        return wanted
    saved = _saved_kinds(model, Path(checkpoint, FILE))
    asked = {p for modules in listed.values() for module in modules for p in module.parameters()}
    for name, param in model.named_parameters():
        if param in asked and saved[param].algorithm != wanted[param].algorithm:
            raise ValueError(
                f"optim_args gives {name} to {wanted[param].algorithm}, but the checkpoint has "
                f"its state for {saved[param].algorithm}: resume with the modules that it had"
            )
    return saved


def _modules_named(model: nn.Module, algorithm: str, names: Sequence[str]) -> Iterator[nn.Module]:
    """Those whose dotted name ends in one of these."""
    for name in names:
        found = [m for key, m in model.named_modules() if f".{_plain(key)}".endswith(f".{name}")]
        if not found:
            raise ValueError(
                f"optim_args has {name!r} in {algorithm}_modules, but no module's name ends in it"
            )
        yield from found


def save_kinds(model: nn.Module, groups: Sequence[Mapping[str, Any]], checkpoint: str) -> None:
    """Those of the Muon groups. Any other parameter is AdamW's."""
    names = {param: _plain(name) for name, param in model.named_parameters()}
    saved = {
        names[param]: {"flatten": group["flatten"], "transposed": bool(group.get("transposed"))}
        for group in groups
        if group["algorithm"] == "muon"
        for param in group["params"]
    }
    Path(checkpoint).mkdir(parents=True, exist_ok=True)
    Path(checkpoint, FILE).write_text(json.dumps(saved, indent=1))


def _saved_kinds(model: nn.Module, file: Path) -> dict[Tensor, Kind]:
    if not file.exists():
        return _kinds_in_release_0_3(model)
    saved = json.loads(file.read_text())
    return {
        param: Kind("muon", **saved[_plain(name)]) if _plain(name) in saved else ADAMW
        for name, param in model.named_parameters()
    }


def _kinds_in_release_0_3(model: nn.Module) -> dict[Tensor, Kind]:
    """Its checkpoints do not say, so this is its rule, faults and all."""
    found: dict[Tensor, Kind] = {}
    for module in model.modules():
        for param in module.parameters(recurse=False):
            kind = _kind_in_0_3(module, param)
            found[param] = kind if found.get(param, kind) == kind else ADAMW
    heads = declared(model, "get_output_embeddings")
    if not heads:
        layers = list(_layers_outside_lists(model))
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        tokens = max((table.num_embeddings for table in tables), default=0)
        heads = ([m for m in layers if getattr(m, "out_features", None) == tokens] or layers)[-1:]
    for module in heads + declared(model, "get_input_embeddings"):
        found.update(dict.fromkeys(module.parameters(), ADAMW))
    return found


def _was_linear(module: nn.Module) -> bool:
    sizes = ("in_features", "out_features"), ("nx", "nf")
    return any(all(hasattr(module, size) for size in pair) for pair in sizes)


def _kind_in_0_3(module: nn.Module, param: Tensor) -> Kind:
    if is_vector(param) or param.is_complex():
        return ADAMW
    if isinstance(module, CONVOLUTIONS):
        return Kind("muon", flatten=True)
    if param.ndim == 2:
        is_matrix = isinstance(module, (nn.MultiheadAttention, *RECURRENT)) or _was_linear(module)
        return Kind("muon") if is_matrix else ADAMW
    never_stacks = (nn.LayerNorm, nn.RMSNorm, nn.Bilinear, ParametrizationList)
    is_stack = param.ndim == 3 and min(param.shape) > 1 and not isinstance(module, never_stacks)
    return Kind("muon", flatten=False) if is_stack else ADAMW


def _layers_outside_lists(module: nn.Module) -> Iterator[nn.Module]:
    if _was_linear(module) or isinstance(module, CONVOLUTIONS):
        yield module
    elif not isinstance(module, nn.ModuleList):
        for child in module.children():
            yield from _layers_outside_lists(child)
