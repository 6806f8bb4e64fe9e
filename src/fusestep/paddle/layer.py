"""`paddle.nn.CrossEntropyLoss` as a torch module."""

import torch
from torch import Tensor

from ..loss.calls.arguments import check_tensor
from .functional import cross_entropy
from .options import Options


class CrossEntropyLoss(torch.nn.Module):
    """`paddle.nn.CrossEntropyLoss`: calls `cross_entropy`, which see, with the options given here.

    Each option is an attribute. `weight` moves with the module, and is not in its `state_dict`.

    Examples:
        >>> loss = CrossEntropyLoss(ignore_index=0)
        >>> loss(torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]]), torch.tensor([2, 0]))
        tensor(0.4076)
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        soft_label: bool = False,
        axis: int = -1,
        use_softmax: bool = True,
        label_smoothing: float = 0.0,
        name: str | None = None,
        *,
        emulate: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(ignore_index, bool):  # torch's second argument is size_average
            raise TypeError(f"ignore_index is {ignore_index}: expected an integer")
        options = Options(
            ignore_index, reduction, soft_label, axis, use_softmax, label_smoothing, emulate
        )
        vars(self).update(options.checked()._asdict(), name=name)
        if weight is not None:
            check_tensor("weight", weight)
        self.register_buffer("weight", weight, persistent=False)

    def forward(
        self, input: Tensor, label: Tensor | None = None, *, target: Tensor | None = None
    ) -> Tensor:
        options = {option: getattr(self, option) for option in Options._fields}
        return cross_entropy(input, label, self.weight, target=target, **options)
