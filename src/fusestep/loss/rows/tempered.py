"""Token scores with a temperature for each row, which the kernels do not take.

Each slice of rows is divided in a copy, which stays in cache for the kernels that read it next.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..._kernels.reference.slices import row_boxes
from ..._kernels.reference.softmax import transform_slope, transformed
from ..base import Flags, Tensors
from .scores import TokenScores
from .weights import live_rows


def over_temperature(z: Tensor, temperature: Tensor) -> Tensor:
    """For autograd. An infinite logit would give the temperature a gradient of 0 * inf."""
    return z.where(z.isinf(), z.masked_fill(z.isinf(), 0) / temperature.to(z).unsqueeze(-1))


def _take(tensors: Tensors, box: tuple[slice, ...]) -> Tensors:
    return [None if tensor is None else tensor[box] for tensor in tensors]


@dataclass
class TemperedScores(TokenScores):
    """The temperature has the rows' shape, and is 1 in those that are ignored."""

    tensor_names = (*TokenScores.tensor_names, "temperature")  # type: ignore[assignment]
    temporaries = 5

    @property
    def _plain(self) -> TokenScores:
        spec = self.spec._replace(logit_scale=1.0, softcap=None)
        return TokenScores(spec, self.selects, self.moments)

    def _divided(self, tensors: Tensors) -> Tensors:
        logits, target, ids, temperature = tensors
        z = transformed(logits.to(working_dtype(logits.dtype)), self.spec)
        return z / temperature.to(z.dtype).unsqueeze(-1), target, ids

    def forward(self, tensors: Tensors) -> list[Tensor]:
        self.check_rows(tensors)
        outputs = self.empty_results(tensors)
        for box in row_boxes(tensors[0]):
            parts = self._plain.forward(self._divided(_take(tensors, box)))
            for output, part in zip(outputs, parts, strict=False):
                output[box] = part
        return outputs

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        return super().empty_results(tensors[:3])[: len(self.outputs)]

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        grad = tensors[0] if inplace else torch.empty_like(tensors[0])
        for box in row_boxes(grad):
            logits, target, _, temperature = rows = _take(tensors, box)
            (part,) = self._plain.backward(
                self._divided(rows), [], _take(upstreams, box), wanted, True
            )
            part *= transform_slope(logits.to(part.dtype), self.spec) / temperature.unsqueeze(-1)
            grad[box] = part.masked_fill_(~live_rows(target, self.spec).unsqueeze(-1), 0)
        return [grad]

    def reference(self, tensors: Tensors) -> list[Tensor]:
        logits, target, ids, temperature = tensors
        # Cleared first, or an ignored row's NaN would reach the gradients as 0 * NaN.
        x = logits.where(live_rows(target, self.spec).unsqueeze(-1), 0)
        z = transformed(x.to(working_dtype(x.dtype)), self.spec)
        return self._plain.reference((over_temperature(z, temperature), target, ids))

    def check_rows(self, tensors: Tensors) -> None:
        super().check_rows(tensors[:3])

    def gradient_bound(self, tensors: Tensors, upstreams: Tensors) -> Tensor:
        return super().gradient_bound(tensors, upstreams) / tensors[3]
