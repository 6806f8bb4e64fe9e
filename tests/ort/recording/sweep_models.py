"""One small model for each common layer, way of indexing, and loss written inside the model.

Their artifacts are made with default arguments. docs/onnxruntime.md lists the layers for which
1.19.2 cannot make any. Every input is (3, 4, 6, 6).
"""

import torch
import torch.nn.functional as F
from torch import nn

SHAPE = (3, 4, 6, 6)


class Around(nn.Module):
    """Learned layers on both sides, so that the gradient must pass through the middle."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.scale = nn.Parameter(1 + torch.randn(SHAPE[1:]) / 4)

    def forward(self, x):
        return self.function(x * self.scale, *self.layers)


class FrozenFirst(nn.Module):
    """No gradient passes through its LSTM."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 5, bidirectional=True).requires_grad_(False)
        self.head = nn.Linear(10, 2)

    def forward(self, x):
        return self.head(self.lstm(sequence(x))[0])


def layer(make, arrange=lambda x: x):
    return lambda: Around(lambda x, own: own(arrange(x)), make())


def function(middle):
    return lambda: Around(middle)


def recurrent(kind, take=lambda outputs, state: outputs, **options):
    return lambda: Around(lambda x, own: take(*own(sequence(x))), kind(6, 5, **options))


def sequence(x):
    return x[:, 0]


def volume(x):
    return x.view(3, 2, 2, 6, 6)


def positive(x):
    return x * x + 0.5


def labels(x):
    return (x[:, :3]).argmax(1)


def assigned(x):
    y = x.clone()
    y[:, 1] = 2 * x[:, 2]
    return y


def assigned_by_mask(x):
    y = x.clone()
    y[x > 1] = 0.5
    return y


def from_a_learned_state(x, own):
    first = x[:, 1, :, :5].mean(0, keepdim=True)
    outputs, (hidden, cell) = own(sequence(x), (first, 2 * first))
    return outputs + hidden + cell


TARGET = torch.linspace(-2, 2, 432).sin().view(SHAPE)
PICKS = torch.tensor([2, 0, 2])
LAYERS = {
    "conv1d": layer(lambda: nn.Conv1d(6, 4, 3, 2, 1, groups=2), sequence),
    "conv3d": layer(lambda: nn.Conv3d(2, 3, 2), volume),
    "conv_same": layer(lambda: nn.Conv2d(4, 2, 3, padding="same")),
    "conv_circular": layer(lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular")),
    "conv_transpose": layer(lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2)),
    "batch_norm": layer(lambda: nn.BatchNorm2d(4)),
    "local_response_norm": layer(lambda: nn.LocalResponseNorm(3)),
    "attention": lambda: Around(
        lambda x, own: own(x[:, 0], x[:, 1], x[:, 2])[0], nn.MultiheadAttention(6, 2, bias=False)
    ),
    "causal_attention": function(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)),
    "lstm": recurrent(nn.LSTM),
    "lstm_stacked": recurrent(nn.LSTM, lambda _, state: state[0], num_layers=2, batch_first=True),
    "lstm_without_bias": recurrent(nn.LSTM, lambda _, state: state[1], bias=False),
    "lstm_from_a_state": lambda: Around(from_a_learned_state, nn.LSTM(6, 5)),
    "lstm_both_ways": recurrent(nn.LSTM, bidirectional=True),
    "lstm_frozen": lambda: Around(
        lambda x, own: own(sequence(x))[0], nn.LSTM(6, 5).requires_grad_(False)
    ),
    "lstm_frozen_first": FrozenFirst,
    "lstm_cell": lambda: Around(lambda x, own: own(x[:, 0, 0])[0], nn.LSTMCell(6, 5)),
    "gru": recurrent(nn.GRU),
    "gru_stacked": recurrent(nn.GRU, lambda _, state: state, num_layers=2, batch_first=True),
    "gru_both_ways": recurrent(nn.GRU, bidirectional=True),
    "gru_cell": lambda: Around(lambda x, own: own(x[:, 0, 0]), nn.GRUCell(6, 5)),
}
FUNCTIONS = {
    # Activations and arithmetic
    **{name: getattr(F, name) for name in ("silu", "softsign", "hardtanh", "logsigmoid", "glu")},
    **{name: getattr(F, name) for name in ("tanhshrink", "softshrink", "hardshrink", "normalize")},
    **{name: getattr(torch, name) for name in ("sin", "cos", "erf", "square", "neg")},
    "roots": lambda x: positive(x).sqrt() + positive(x).rsqrt() + positive(x).reciprocal(),
    "logarithms": lambda x: positive(x).log1p() + positive(x).log2(),
    "powers": lambda x: x**3 + positive(x) ** -1.5,
    "maximum": lambda x: torch.maximum(x, x[:, :1] / 2) + torch.minimum(x[:1] / 3, x),
    "clamp": lambda x: x.clamp(-0.5, 1) + x.clamp(min=0),
    "float64": lambda x: (x.double() * 2).float(),
    "products": lambda x: torch.baddbmm(x[:, 0], x[:, 1], x[:, 2], beta=0.5, alpha=2),
    "cosine_similarity": lambda x: F.cosine_similarity(x[:, 0], x[:, 1]),
    "distance": lambda x: F.pairwise_distance(x[:, 0, 0], x[:, 1, 0]),
    "variance": lambda x: x.var(1) + x.std(1),
    "top_k": lambda x: x.topk(2, 1).values,
    "sort": lambda x: x.sort(2).values,
    # Pooling and resizing
    "max_pool3d": lambda x: F.max_pool3d(volume(x), 2),
    "max_pool_dilated": lambda x: F.max_pool2d(x, 2, 1, dilation=2),
    "avg_pool1d": lambda x: F.avg_pool1d(sequence(x), 3, 2, 1, count_include_pad=False),
    "avg_pool_ceil": lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, 1),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear_resize": lambda x: F.interpolate(x, (9, 4), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (9, 7), mode="bicubic", align_corners=True),
    "enlarged_crop": lambda x: x + F.interpolate(x[..., :4, :3], (6, 6), mode="bilinear"),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "unfold": lambda x: F.unfold(x, 3, padding=1, stride=2),
    "pad_negative": lambda x: F.pad(x, (1, -2, 0, 1), value=0.5),
    # Indexing and masking
    "index_by_tensor": lambda x: x[:, PICKS] + x.index_select(1, PICKS),
    "index_by_two_tensors": lambda x: x[torch.arange(3), PICKS],
    "index_by_mask": lambda x: x[x > 0].mean(0, keepdim=True),
    "masked_select": lambda x: x.masked_select(x < 0).sum(0, keepdim=True),
    "masked_fill": lambda x: x.masked_fill(x[:, :1] > 0, -1.0),
    "where": lambda x: torch.where(x > 0, x[:, :1], x * x),
    "assign": assigned,
    "assign_by_mask": assigned_by_mask,
    "scatter": lambda x: x.scatter(1, labels(x)[:, None], 2 * x[:, :1]),
    "scatter_add": lambda x: x.scatter_add(1, labels(x)[:, None], 2 * x[:, :1]),
    "one_hot": lambda x: x * F.one_hot(labels(x), 4).movedim(3, 1),
    "triangles": lambda x: x.tril() + 2 * x.triu(2),
    "diagonal": lambda x: x.diagonal(dim1=2, dim2=3),
    "flip_and_roll": lambda x: x.flip(2) + x.roll(2, 3),
    "strided_slice": lambda x: x[:, ::2, 1::3, -2:],
    "repeat": lambda x: x.repeat(1, 2, 1, 3),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "expand": lambda x: x[:, :1].expand(-1, 4, -1, -1) * x,
    "squeeze": lambda x: x[:, :1].squeeze(1).unsqueeze(3).permute(3, 1, 0, 2),
}
LOSSES = {
    "cross_entropy": lambda x: F.cross_entropy(x, labels(x), torch.arange(4.0), ignore_index=2),
    "cross_entropy_unreduced": lambda x: F.cross_entropy(x, labels(x), reduction="none").mean(),
    "nll": lambda x: F.nll_loss(x.log_softmax(1), labels(x)),
    "mse": lambda x: F.mse_loss(x, TARGET),
    "bce_with_logits": lambda x: F.binary_cross_entropy_with_logits(x, (x.flip(1) > 0).float()),
    "kl": lambda x: F.kl_div(x.log_softmax(1), TARGET.softmax(1), reduction="batchmean"),
    "focal": lambda x: (
        -((1 - x.softmax(1)) ** 2 * x.log_softmax(1)).gather(1, labels(x)[:, None]).mean()
    ),
}


class Dequantized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, codes):
        return codes.float() / 256

    @staticmethod
    def symbolic(graph, codes):
        return graph.op(
            "DequantizeLinear", codes, graph.op("Constant", value_t=torch.tensor(2**-8))
        )


class FakeQuantized(torch.autograd.Function):
    """torch's own export casts the zero point, which 1.19.2 needs to be a constant."""

    @staticmethod
    def forward(ctx, x):
        codes = (x / 0.01).round() + 100
        ctx.passes = (codes >= 0) & (codes <= 255)
        return (codes.clamp(0, 255) - 100) * 0.01

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.passes

    @staticmethod
    def symbolic(graph, x):
        values = torch.tensor(0.01), torch.tensor(100, dtype=torch.uint8)
        constants = [graph.op("Constant", value_t=value) for value in values]
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, *constants), *constants)


class Int8Conv(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        shape = (outputs, inputs, 3, 3)
        self.register_buffer("codes", torch.randint(-40, 40, shape, dtype=torch.int8))

    def forward(self, x):
        return F.conv2d(x, Dequantized.apply(self.codes), padding=1)


class OldDropout(torch.autograd.Function):
    """Before opset 12, ONNX Runtime drops nothing."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad)
    symbolic = staticmethod(lambda graph, x: graph.op("Dropout", x, ratio_f=0.25, outputs=2)[0])


class Spectrum(nn.Module):
    def forward(self, x):
        options = {"window": torch.hann_window(16), "center": False, "return_complex": False}
        return torch.stft(x.flatten(1), 16, 8, **options).square().sum(-1)


# These are in a file of their own, so that the others stay as they were recorded.
FRONT_ENDS = {
    "fake_quantize": function(FakeQuantized.apply),
    "int8_backbone": lambda: nn.Sequential(Int8Conv(4, 3), nn.ReLU(), nn.Linear(6, 2)),
    "stft": lambda: nn.Sequential(Spectrum(), nn.Linear(17, 2)),
    "old_dropout": function(OldDropout.apply),
}
OPSETS = {"old_dropout": 11}
SWEEP = (
    FRONT_ENDS | LAYERS | {name: function(middle) for name, middle in (FUNCTIONS | LOSSES).items()}
)
