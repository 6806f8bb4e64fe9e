"""Writes a Paddle call as plain PyTorch source, with only the lines that its options need."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .layer import CrossEntropyLoss
from .options import CPU_FLOOR, LOG_OF_ZERO, Options

Lines = list[str]
Condition = bool | str  # known now, or the source that decides it at each call


@dataclass(repr=False)
class Variable:
    """In place of an option's value: the converted function takes it as an argument."""

    name: str

    def __repr__(self) -> str:
        return self.name


def _is_true(flag: Any) -> Condition:
    return flag.name if isinstance(flag, Variable) else bool(flag)


def _holds(value: Any, symbol: str, other: Any) -> Condition:
    if isinstance(value, Variable):
        return f"{value} {symbol} {other!r}"
    return bool({"==": operator.eq, ">": operator.gt, ">=": operator.ge}[symbol](value, other))


def _either(a: Condition, b: Condition) -> Condition:
    if isinstance(a, str) and isinstance(b, str):
        return f"{a} or {b}"
    return True if True in (a, b) else a or b


def _both(a: Condition, b: Condition) -> Condition:
    if isinstance(a, str) and isinstance(b, str):
        return " and ".join(f"({side})" if " or " in side else side for side in (a, b))
    return a and b and (b if a is True else a)


def _if(condition: Condition, lines: Lines, otherwise: Lines | None = None) -> Lines:
    """The lines that apply; or, if that is not known yet, the statement that chooses."""
    if isinstance(condition, bool):
        return lines if condition else otherwise or []
    chosen = [f"if {condition}:", *_indented(lines)]
    return [*chosen, "else:", *_indented(otherwise)] if otherwise else chosen


def _indented(lines: Lines) -> Lines:
    return [f"    {line}" for line in lines]


def _refuse(condition: Condition, message: str) -> Lines:
    return _if(condition, [f'raise ValueError("{message}")'])


def _smooths(options: Options) -> Condition:
    return _holds(options.label_smoothing, ">", 0)


def _is_soft(options: Options) -> Condition:
    return _either(_is_true(options.soft_label), _smooths(options))


def _variables(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if isinstance(value, Variable)}


def _checked(options: Options) -> Options:
    variables = _variables(options._asdict())
    defaults = {name: getattr(Options(), name) for name in variables}
    return options._replace(**defaults).checked()._replace(**variables)


def _checks_of_variables(options: Options) -> Lines:
    """Those that `Options.checked` has made of the other options."""
    checks = {
        "reduction": ('reduction not in ("mean", "sum", "none")', "mean, sum or none"),
        "ignore_index": ("not -(2**31) <= ignore_index < 2**31", "a 32-bit integer"),
        "label_smoothing": ("not label_smoothing <= 1", "1 at most"),
    }
    lines = []
    for name, (is_wrong, expected) in checks.items():
        if isinstance(getattr(options, name), Variable):
            lines += _refuse(is_wrong, f"{name} must be {expected}")
    clash = _both(_is_true(options.soft_label), _holds(options.ignore_index, ">", 0))
    return [*lines, *_refuse(clash, "with soft_label, ignore_index must be 0 at most")]


def _hard_label(options: Options, short_allowed: bool) -> Lines:
    axis = options.axis
    short = "label.dim() < input.dim()" + (
        "" if short_allowed else f" and input.shape[{axis}] <= 1"
    )
    return [
        f"index = label.unsqueeze({axis}) if {short} else label",
        "shape = list(input.shape)",
        f"shape[{axis}] = 1",
        *_refuse(
            "list(index.shape) != shape or index.dtype not in (torch.int32, torch.int64)",
            "label must hold one class index for each row",
        ),
    ]


def _soft_label(options: Options) -> Lines:
    mismatch = _refuse(
        "label.shape != input.shape or label.dtype != input.dtype",
        "label must have the input's shape and dtype",
    )
    epsilon = f"torch.tensor({options.label_smoothing!r}, dtype=torch.float32)"
    constants = {
        "cpu": [f"epsilon = {epsilon}"],
        "gpu": [f"epsilon = {epsilon}.to(label.dtype)"],
        None: [
            f"epsilon = {epsilon}",
            "if not input.is_cpu:",
            "    epsilon = epsilon.to(label.dtype)",
        ],
    }
    smoothing = [
        "# Unlike torch: smoothing ignores no label, uses the last axis, and is float32.",
        "if label.dim() == input.dim() - 1 and not label.is_floating_point():",
        "    label = torch.nn.functional.one_hot(label.long(), input.shape[-1]).float()",
        *_refuse("not label.is_floating_point()", "a label of the input's rank must be floating"),
        *constants[options.emulate],
        "label = (label * (1 - epsilon) + epsilon / input.shape[-1]).to(input.dtype)",
    ]
    return [*_if(_smooths(options), smoothing), *mismatch]


def _logits(options: Options) -> Lines:
    if options.emulate == "gpu":
        return ["logits = input"]
    clamp = ["with torch.no_grad():", f"    logits.clamp_(min={CPU_FLOOR:g})"]
    if options.emulate is None:
        clamp = _if("input.is_cpu", clamp)
    return [
        f"# Unlike torch: on a CPU, logits are floored at {-CPU_FLOOR:g} below the row's largest.",
        f"logits = input - input.detach().amax({options.axis}, keepdim=True)",
        *clamp,
    ]


def _log_of(probability: str) -> Lines:
    return [
        f"# Unlike torch: the input holds probabilities, and log(0) is {LOG_OF_ZERO:g}.",
        f"log_prob = {probability}.log()",
        f"log_of_zero = max({LOG_OF_ZERO:g}, torch.finfo(input.dtype).min)",
        "with torch.no_grad():",
        f"    log_prob.masked_fill_({probability} == 0, log_of_zero)",
    ]


def _hard_loss(options: Options) -> Lines:
    axis = options.axis
    from_logits = [
        *_logits(options),
        f"log_prob = logits.log_softmax({axis}).gather({axis}, index)",
    ]
    from_probabilities = [
        f"picked = input.gather({axis}, index).masked_fill(ignored, 1)",
        *_log_of("picked"),
    ]
    return [
        f"ignored = index == {options.ignore_index}",
        "index = index.long().masked_fill(ignored, 0)",
        *_if(_is_true(options.use_softmax), from_logits, from_probabilities),
        "loss = (-log_prob).masked_fill(ignored, 0)",
    ]


def _soft_loss(options: Options) -> Lines:
    over_classes = f"({options.axis}, keepdim=True)"
    from_logits = [
        *_logits(options),
        f"loss = -(label.detach() * logits.log_softmax({options.axis})).sum{over_classes}",
        "# Unlike torch: the gradient is softmax - label, whatever label sums to. This term is 0.",
        f"total = logits.logsumexp{over_classes}",
        f"loss = loss + (1 - label.detach().sum{over_classes}) * (total - total.detach())",
    ]
    from_probabilities = [
        *_log_of("input"),
        f"loss = -(label.detach() * log_prob).sum{over_classes}",
    ]
    return _if(_is_true(options.use_softmax), from_logits, from_probabilities)


def _hard_weights(options: Options) -> Lines:
    """The lines that weight the losses of hard labels, and find the mean's divisor."""
    is_mean = _holds(options.reduction, "==", "mean")
    divisor = _if(
        _holds(options.ignore_index, ">=", 0),
        ["divisor = (~ignored).sum()"],
        [
            "# Unlike torch: with no weight, ignored rows count in the mean.",
            "divisor = loss.numel()",
        ],
    )
    weighted = [
        "weight = weight if input.dim() > 1 else weight.to(input.dtype)",
        "row_weight = weight[index].masked_fill(ignored, 0)",
        "loss = loss * row_weight",
        *_if(is_mean, ["divisor = row_weight.sum()"]),
    ]
    return [*_if(is_mean, divisor), *_if("weight is not None", weighted)]


def _soft_weights(options: Options) -> Lines:
    """The same lines for soft labels."""
    ignore_index = options.ignore_index
    is_mean = _holds(options.reduction, "==", "mean")
    counts = _holds(ignore_index, ">=", 0)
    counting = [
        "# Unlike torch: the mean counts each element of label that is not "
        f"{ignore_index}, not each row.",
        f"counted = (label != {ignore_index}).sum({options.axis}, keepdim=True)",
        "divisor = counted.sum()",
    ]
    weighted_divisor = _if(
        counts, ["divisor = (row_weight * counted).sum()"], ["divisor = row_weight.sum()"]
    )
    weighted = [
        "# Unlike torch: a row has one weight, the sum of label * weight over the last axis.",
        "row_weight = (label.to(weight.dtype) @ weight).reshape(loss.shape)",
        "loss = loss.to(weight.dtype) * row_weight",
        *_if(is_mean, weighted_divisor),
    ]
    divisor = _if(counts, counting, ["divisor = loss.numel()"])
    return [*_if(is_mean, divisor), *_if("weight is not None", weighted)]


def _by_reduction(options: Options, mean: str, total: str, unreduced: Lines) -> Lines:
    otherwise = _if(_holds(options.reduction, "==", "sum"), [total], unreduced)
    return _if(_holds(options.reduction, "==", "mean"), [mean], otherwise)


def _empty_result(options: Options) -> Lines:
    is_soft = _is_soft(options)
    zeros = f"loss = input.sum({options.axis}, keepdim=True)"
    unreduced = _if(is_soft, [zeros], [f"{zeros}.reshape(label.shape)"])
    returned = "return loss if weight is None else loss.to({})".format
    return [
        *_by_reduction(options, "loss = input.mean()", "loss = input.sum()", unreduced),
        *_if(is_soft, [returned("weight.dtype")], [returned("torch.result_type(input, weight)")]),
    ]


def _result(options: Options) -> Lines:
    unreduced = _if(
        _is_soft(options),
        ["return loss  # unlike torch, with size 1 on the class axis"],
        ["return loss.reshape(label.shape)"],
    )
    mean = "return loss.sum() / (divisor + (divisor == 0))  # unlike torch, 0 / 0 is 0"
    return _by_reduction(options, mean, "return loss.sum()", unreduced)


def _parameters(first: str, options: dict[str, Any]) -> str:
    """A variable has no default, since leaving it out would change the loss without a word."""
    variables = _variables(options)
    return ", ".join([first, "*", *variables]) if variables else first


def _function(name: str, tensors: str, called_with: dict[str, Any], body: Lines) -> str:
    arguments = ", ".join(f"{option}={value!r}" for option, value in called_with.items())
    summary = f'"""Paddle\'s {name}({arguments})."""'
    header = f"def {name}({_parameters(tensors, called_with)}):"
    return "\n".join(["import torch", "", "", header, *_indented([summary, *body]), ""])


def _changed(options: Options, default: Options) -> dict[str, Any]:
    return {name: v for name, v in options._asdict().items() if v != getattr(default, name)}


def to_torch(
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    emulate: str | None = None,
) -> str:
    """The source of `cross_entropy(input, label, weight=None)`, which imports only torch.

    It gives the loss and gradient that Paddle gives with these options. A comment marks each place
    where that is not what `torch.nn.functional.cross_entropy` does.

    Examples:
        >>> import torch
        >>> exec(to_torch(reduction="sum"), converted := {})
        >>> converted["cross_entropy"](torch.tensor([[0.0, -100.0]]), torch.tensor([1]))  # not 100
        tensor(64.)
    """
    options = _checked(
        Options(ignore_index, reduction, soft_label, axis, use_softmax, label_smoothing, emulate)
    )
    is_soft = _is_soft(options)
    body = [
        *_checks_of_variables(options),
        *_if(is_soft, _soft_label(options), _hard_label(options, short_allowed=True)),
        *_refuse(
            f"weight is not None and weight.shape != (input.shape[{options.axis}],)",
            "weight must have one element for each class",
        ),
        *_if("input.numel() == 0", _empty_result(options)),
        *_if(
            is_soft,
            [*_soft_loss(options), *_soft_weights(options)],
            [*_hard_loss(options), *_hard_weights(options)],
        ),
        *_result(options),
    ]
    called_with = _changed(options, Options())
    return _function("cross_entropy", "input, label, weight=None", called_with, body)


def layer_to_torch(**options: Any) -> str:
    """The source of `to_torch`'s function, and of a module that calls it."""
    names = _variables(options)
    CrossEntropyLoss(**{name: options[name] for name in options.keys() - names})  # for its checks
    passed = "".join(f", {name}=self.{name}" for name in names)
    methods = [
        f"def __init__({_parameters('self, weight=None', options)}):",
        "    super().__init__()",
        '    self.register_buffer("weight", weight, persistent=False)',
        *(f"    self.{name} = {name}" for name in names),
        "",
        "def forward(self, input, label):",
        f"    return cross_entropy(input, label, self.weight{passed})",
    ]
    layer = ["class CrossEntropyLoss(torch.nn.Module):", *map(str.rstrip, _indented(methods))]
    return "\n".join([to_torch(**options), "", *layer, ""])


def softmax_with_cross_entropy_to_torch(
    *,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
    emulate: str | None = None,
) -> str:
    """The source of `softmax_with_cross_entropy(input, label)`."""
    is_soft = _is_true(soft_label)
    with_softmax = _is_true(return_softmax)
    if is_soft is True and not isinstance(ignore_index, Variable):
        ignore_index = -100  # soft labels have no use for it, so any value will do
    options = _checked(Options(ignore_index, "none", soft_label, axis, emulate=emulate))
    body = _if(is_soft, _soft_label(options), _hard_label(options, short_allowed=False))
    is_stable = _is_true(numeric_stable_mode)
    if is_stable is not True and options.axis != -1:
        is_inner = f"{options.axis} not in (-1, input.dim() - 1)"
        body += _refuse(
            _both(not is_stable or f"not {is_stable}", is_inner), "axis must be the last"
        )
    empty = f"return input.sum({options.axis}, keepdim=True)"
    body += [
        *_if("input.numel() == 0", _if(with_softmax, [f"{empty}, input"], [empty])),
        *_if(is_soft, _soft_loss(options), _hard_loss(options)),
        *_if(with_softmax, [f"return loss, logits.softmax({options.axis})"], ["return loss"]),
    ]
    called_with = _changed(options, Options(reduction="none"))
    called_with |= _variables({"numeric_stable_mode": numeric_stable_mode})
    if with_softmax:
        called_with["return_softmax"] = with_softmax is True or return_softmax
    return _function("softmax_with_cross_entropy", "input, label", called_with, body)


CONVERTERS: dict[str, Callable[..., str]] = {
    "cross_entropy": to_torch,
    "softmax_with_cross_entropy": softmax_with_cross_entropy_to_torch,
}
