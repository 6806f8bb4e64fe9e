"""`muon_groups`: a model's parameters, in groups that each have one algorithm."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import compress

from torch import Tensor, nn

from ..options import Group
from .group_keys import ADAMW_ONLY, MUON_ONLY, stated_algorithm
from .kinds import ADAMW, KINDS, Kind, Listed, kinds

_LAYOUTS = {None: "Muon", True: "Muon, flattened", False: "Muon, as stacks of matrices"}


class Groups(list[Group]):
    """A list of parameter groups, which prints who got what."""

    def __repr__(self) -> str:
        lines = []
        for group in self:
            params = group["params"]
            names = group.get("param_names")
            lines.append(f"{_title(group)}: {sum(map(Tensor.numel, params)):,} elements")
            for name, param in zip(names or range(len(params)), params, strict=True):
                lines.append(f"  {name} {list(param.shape)}")
        return "\n".join(lines)


def _title(group: Group) -> str:
    if stated_algorithm(group) == "adamw":
        return "AdamW"
    title = _LAYOUTS[group.get("flatten")]
    return f"{title}, inputs first" if group.get("transposed") else title


def muon_groups(
    model: nn.Module,
    adamw: Listed = (),
    muon: Listed = (),
    *,
    groups: Iterable[Group] | None = None,
) -> Groups:
    """Parameter groups for `Muon`: the model's hidden matrices, and the rest for AdamW.

    Muon gets a layer's matrix only if the model's structure shows that other layers read its
    output. AdamW gets heads, embeddings, vectors, and anything in doubt. Print the result to check.

    Args:
        adamw: More modules or parameters for AdamW.
        muon: More for Muon. A module stands for its matrices. Where the two lists overlap, the
            narrower entry counts.
        groups: Groups that you already have, to be split by algorithm. Each piece keeps the options
            that its algorithm takes. A group that states its algorithm stays whole.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
        >>> muon_groups(model)
        Muon: 16 elements
          1.weight [4, 4]
        AdamW: 85 elements
          0.weight [9, 4]
          1.bias [4]
          2.weight [9, 4]
          2.bias [9]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: expected a torch.nn.Module")
    kind_of = kinds(model, adamw, muon)
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    if groups is None:
        groups = [{"params": list(names)}]
    named = [_with_names(index, group, names) for index, group in enumerate(groups)]
    pieces = Groups(piece for group in named for piece in split_by_kind(group, kind_of))
    if lost := set().union(*named).difference(*pieces) & {*MUON_ONLY, *ADAMW_ONLY, "eps"}:
        raise ValueError(
            f"{sorted(lost)} would have no effect, since no parameter of a group that has them "
            "goes to the algorithm that takes them"
        )
    return pieces


def _with_names(index: int, group: Group, names: Mapping[Tensor, str]) -> Group:
    """A copy, from any of the forms that torch takes. Checkpoints are matched by these names."""
    if not isinstance(group, Mapping) or "params" not in group:
        raise TypeError(f'groups holds a {type(group).__name__}: expected dicts with "params"')
    if isinstance(group["params"], set):
        raise TypeError(f"group {index} has a set of parameters: expected a list, in a fixed order")
    entries = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    params = []
    labels = []
    for position, entry in enumerate(entries):
        label, param = entry if isinstance(entry, tuple) else (None, entry)
        params.append(param)
        labels.append(label or names.get(param, f"group {index}, parameter {position}"))
    return {"param_names": labels, **group, "params": params}


def split_by_kind(group: Group, kind_of: Mapping[Tensor, Kind]) -> Iterator[Group]:
    """Each piece keeps the group's rate and decay. What is not the model's is left to AdamW."""
    if (algorithm := stated_algorithm(group)) is not None:
        yield group | {"algorithm": algorithm}
        return
    found = [kind_of.get(param, ADAMW) for param in group["params"]]
    if group.get("parts") is not None and set(found) <= {ADAMW}:
        raise ValueError('a group has "parts", but no hidden matrix: list its matrices in muon=')
    for kind in filter(found.__contains__, KINDS):
        others = MUON_ONLY if kind == ADAMW else (*ADAMW_ONLY, "eps")
        piece = kind.options() | {key: value for key, value in group.items() if key not in others}
        for key in {"params", "param_names"} & group.keys():
            piece[key] = list(compress(group[key], (its == kind for its in found)))
        yield piece
