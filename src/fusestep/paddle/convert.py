"""Writes a Paddle call as plain PyTorch source, with only the lines that its options need."""

from collections.abc import Callable

from .options import CPU_FLOOR, LOG_OF_ZERO, Options

Lines = list[str]
LAYER = """

class CrossEntropyLoss(torch.nn.Module):
    def __init__(self, weight=None):
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)

    def forward(self, input, label):
        return cross_entropy(input, label, self.weight)
"""


def _refuse(condition: str, message: str) -> Lines:
    return [f"if {condition}:", f'    raise ValueError("{message}")']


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
    if not options.smooths:
        return mismatch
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
    return [
        "# Unlike torch: smoothing ignores no label, uses the last axis, and is float32.",
        "if label.dim() == input.dim() - 1 and not label.is_floating_point():",
        "    label = torch.nn.functional.one_hot(label.long(), input.shape[-1]).float()",
        *_refuse("not label.is_floating_point()", "a label of the input's rank must be floating"),
        *constants[options.emulate],
        "label = (label * (1 - epsilon) + epsilon / input.shape[-1]).to(input.dtype)",
        *mismatch,
    ]


def _logits(options: Options) -> Lines:
    if options.emulate == "gpu":
        return ["logits = input"]
    clamp = ["with torch.no_grad():", f"    logits.clamp_(min={CPU_FLOOR:g})"]
    if options.emulate is None:
        clamp = ["if input.is_cpu:", *(f"    {line}" for line in clamp)]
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
    lines = [
        f"ignored = index == {options.ignore_index}",
        "index = index.long().masked_fill(ignored, 0)",
    ]
    if options.use_softmax:
        lines += [*_logits(options), f"log_prob = logits.log_softmax({axis}).gather({axis}, index)"]
    else:
        lines += [
            f"picked = input.gather({axis}, index).masked_fill(ignored, 1)",
            *_log_of("picked"),
        ]
    return [*lines, "loss = (-log_prob).masked_fill(ignored, 0)"]


def _soft_loss(options: Options) -> Lines:
    over_classes = f"({options.axis}, keepdim=True)"
    if not options.use_softmax:
        return [*_log_of("input"), f"loss = -(label.detach() * log_prob).sum{over_classes}"]
    return [
        *_logits(options),
        f"loss = -(label.detach() * logits.log_softmax({options.axis})).sum{over_classes}",
        "# Unlike torch: the gradient is softmax - label, whatever label sums to. This term is 0.",
        f"total = logits.logsumexp{over_classes}",
        f"loss = loss + (1 - label.detach().sum{over_classes}) * (total - total.detach())",
    ]


def _weigh(options: Options) -> Lines:
    if options.soft:
        lines = [
            "# Unlike torch: a row has one weight, the sum of label * weight over the last axis.",
            "row_weight = (label.to(weight.dtype) @ weight).reshape(loss.shape)",
            "loss = loss.to(weight.dtype) * row_weight",
        ]
    else:
        lines = [
            "weight = weight if input.dim() > 1 else weight.to(input.dtype)",
            "row_weight = weight[index].masked_fill(ignored, 0)",
            "loss = loss * row_weight",
        ]
    if options.reduction == "mean":
        counts = options.soft and options.ignore_index >= 0
        lines.append(f"divisor = {'(row_weight * counted)' if counts else 'row_weight'}.sum()")
    return ["if weight is not None:", *(f"    {line}" for line in lines)]


def _unweighted_divisor(options: Options) -> Lines:
    k = options.ignore_index
    if options.soft and k >= 0:
        return [
            f"# Unlike torch: the mean counts each element of label that is not {k}, not each row.",
            f"counted = (label != {k}).sum({options.axis}, keepdim=True)",
            "divisor = counted.sum()",
        ]
    if k >= 0:
        return ["divisor = (~ignored).sum()"]
    note = (
        [] if options.soft else ["# Unlike torch: with no weight, ignored rows count in the mean."]
    )
    return [*note, "divisor = loss.numel()"]


def _empty_result(options: Options) -> str:
    if options.reduction != "none":
        return f"input.{options.reduction}()"
    zeros = f"input.sum({options.axis}, keepdim=True)"
    return zeros if options.soft else f"{zeros}.reshape(label.shape)"


def _result(options: Options) -> str:
    if options.reduction == "mean":
        return "loss.sum() / (divisor + (divisor == 0))  # unlike torch, 0 / 0 is 0"
    if options.reduction == "sum":
        return "loss.sum()"
    if options.soft:
        return "loss  # unlike torch, with size 1 on the class axis"
    return "loss.reshape(label.shape)"


def _function(header: str, called_with: dict[str, object], body: Lines) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in called_with.items())
    summary = f'"""Paddle\'s {header.partition("(")[0]}({arguments})."""'
    return "\n".join(
        ["import torch", "", "", f"def {header}:", *(f"    {x}" for x in [summary, *body]), ""]
    )


def _changed(options: Options, default: Options) -> dict[str, object]:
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

    Example:
        >>> import torch
        >>> exec(to_torch(reduction="sum"), converted := {})
        >>> converted["cross_entropy"](torch.tensor([[0.0, -100.0]]), torch.tensor([1]))  # not 100
        tensor(64.)
    """
    options = Options(
        ignore_index, reduction, soft_label, axis, use_softmax, label_smoothing, emulate
    ).checked()
    weighted_dtype = "weight.dtype" if options.soft else "torch.result_type(input, weight)"
    body = [
        *(_soft_label(options) if options.soft else _hard_label(options, short_allowed=True)),
        *_refuse(
            f"weight is not None and weight.shape != (input.shape[{options.axis}],)",
            "weight must have one element for each class",
        ),
        "if input.numel() == 0:",
        f"    loss = {_empty_result(options)}",
        f"    return loss if weight is None else loss.to({weighted_dtype})",
        *(_soft_loss(options) if options.soft else _hard_loss(options)),
        *(_unweighted_divisor(options) if reduction == "mean" else []),
        *_weigh(options),
        f"return {_result(options)}",
    ]
    return _function("cross_entropy(input, label, weight=None)", _changed(options, Options()), body)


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
    ignore_index = -100 if soft_label else ignore_index
    options = Options(ignore_index, "none", soft_label, axis, emulate=emulate).checked()
    body = _soft_label(options) if options.soft else _hard_label(options, short_allowed=False)
    if not numeric_stable_mode and options.axis != -1:
        body += _refuse(f"{options.axis} != input.dim() - 1", "axis must be the last")
    empty = f"input.sum({options.axis}, keepdim=True)"
    body += [
        "if input.numel() == 0:",
        f"    return {empty}, input" if return_softmax else f"    return {empty}",
        *(_soft_loss(options) if options.soft else _hard_loss(options)),
        f"return loss, logits.softmax({options.axis})" if return_softmax else "return loss",
    ]
    called_with = _changed(options, Options(reduction="none"))
    called_with |= {"return_softmax": True} if return_softmax else {}
    return _function("softmax_with_cross_entropy(input, label)", called_with, body)


CONVERTERS: dict[str, Callable[..., str]] = {
    "cross_entropy": to_torch,
    "softmax_with_cross_entropy": softmax_with_cross_entropy_to_torch,
}
