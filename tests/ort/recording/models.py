"""The models whose artifacts are recorded. Between them they have what ordinary ones need."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from tests.ort.recording.sweep_models import Int8Conv


class Case(NamedTuple):
    model: Callable[[], nn.Module]
    inputs: Callable[[], torch.Tensor]
    loss: str = "CrossEntropyLoss"
    optimizer: str = "AdamW"
    frozen: tuple[str, ...] = ()
    dynamic: tuple[int, ...] = (0,)  # the input's axes
    clip: float | None = None
    opset: int = 17


class Calls(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


def mlp(*activations):
    layers = [layer for act in activations for layer in (nn.Linear(6, 6), act)]
    return nn.Sequential(*layers, nn.Linear(6, 4))


def cnn(width=4, dropout=0.0):
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(width, 2 * width, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Dropout(dropout),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2 * width, 4),
    )


def mobile():
    def forward(x, stem, depthwise, norm, gate, head):
        x = F.relu6(stem(x))
        x = x + F.silu(norm(depthwise(x)))
        x = x * torch.sigmoid(gate(F.adaptive_avg_pool2d(x, 1)))
        return head(F.avg_pool2d(F.pad(x, (1, 0, 0, 1)), 2, 2, 1).flatten(1))

    return Calls(
        forward,
        stem=nn.Conv2d(3, 4, 3, 2, 1),
        depthwise=nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4, bias=False),
        norm=nn.BatchNorm2d(4),
        gate=nn.Conv2d(4, 4, 1),
        head=nn.Linear(36, 4),
    )


def dense_output():
    return nn.Sequential(
        nn.Conv2d(3, 4, 4, 2, 1),
        nn.Tanh(),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.Conv2d(4, 1, 2),
    )


def text_cnn():
    def forward(x, words, conv, head):
        x = F.max_pool1d(conv(words(x).transpose(1, 2)), 2, ceil_mode=True)
        return head(torch.cat([x[:, :, 0], x[:, :, 1:].sum(2)], 1))

    return Calls(forward, words=nn.Embedding(11, 6), conv=nn.Conv1d(6, 3, 3), head=nn.Linear(6, 4))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.first, self.second = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        # A key's bias has no gradient but rounding errors, which Adam would magnify.
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        batch, length, width = x.shape
        parts = self.qkv(self.first(x)).split(x.size(2), 2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        scores = q @ k.transpose(2, 3) / (self.qkv.in_features // self.heads) ** 0.5
        scores = scores.masked_fill(torch.ones(length, length).tril() == 0, -1e4)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, width))
        return x + self.down(F.gelu(self.up(self.second(x))))


def gpt(words=11, width=8, layers=2, heads=2, length=7):
    def forward(x, words, places, blocks, head):
        return head(blocks(words(x) + places(torch.arange(x.shape[1]))))[:, -1]

    return Calls(
        forward,
        words=nn.Embedding(words, width),
        places=nn.Embedding(length, width),
        blocks=nn.Sequential(*(Block(width, heads) for _ in range(layers))),
        head=nn.Linear(width, 4),
    )


def encoder(dropout=0.0):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
    return Calls(
        lambda x, words, layer, head: head(layer(words(x)).mean(1)),
        words=nn.Embedding(11, 8),
        layer=layer,
        head=nn.Linear(8, 4),
    )


def gated():
    def forward(x, words, norm, gate, up, head):
        x = words(x)
        x = norm.weight * (x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt())
        x = F.gelu(gate(x), approximate="tanh") * up(x)
        return head(x).log_softmax(-1).sum(1)

    layers = {name: nn.Linear(6, 6) for name in ("gate", "up", "head")}
    return Calls(forward, words=nn.Embedding(11, 6), norm=nn.RMSNorm(6), **layers)


def bert():
    def forward(x, words, norm, query, key, up, head):
        real = (x > 1).unsqueeze(2).float()
        x = norm(words(x))
        scores = torch.where(
            real.transpose(1, 2) > 0, query(x) @ key(x).transpose(1, 2) * 0.5, -1e4
        )
        x = norm(x + up(scores.softmax(-1) @ x))
        first, second = x.chunk(2, 2)
        x = torch.stack([first.exp().clamp(max=2), second.abs().add(1).log()], 2).flatten(2)
        return head((x * real).sum(1) + x.gather(1, real.long().expand(-1, -1, 6))[:, 0])

    layers = {name: nn.Linear(6, 6, bias=name != "key") for name in ("query", "key", "up", "head")}
    return Calls(forward, words=nn.Embedding(11, 6, padding_idx=0), norm=nn.LayerNorm(6), **layers)


def digits():
    return nn.Sequential(
        nn.Conv2d(1, 12, 3, padding=1, bias=False),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(192, 10),
    )


def lstm():
    return Calls(
        lambda x, lstm, head: head(lstm(x)[0][:, -1]),
        lstm=nn.LSTM(16, 32, batch_first=True),
        head=nn.Linear(32, 4),
    )


def gru():
    model = lstm()
    model.layers["lstm"] = nn.GRU(16, 32, batch_first=True)
    return model


def mobilenet():
    """The first version, at half its width."""

    def layer(inputs, outputs, kernel, stride=1, groups=1):
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

    widths = [16, 32, 64, 64, 128, 128, *[256] * 6, 512, 512]
    layers = layer(3, 16, 3, 2)
    for index, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        layers += layer(inputs, inputs, 3, 1 + (index > 0 and outputs > inputs), inputs)
        layers += layer(inputs, outputs, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 4))


def int8_backbone():
    backbone = [Int8Conv(3, 32), nn.ReLU(), Int8Conv(32, 32), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*backbone, nn.Flatten(), nn.Linear(32, 4))


def rows():
    return torch.randn(5, 6)


def images():
    return torch.randn(3, 3, 8, 8)


def tokens():
    return torch.randint(11, (3, 7))


CASES = {
    "mlp": Case(lambda: mlp(nn.ReLU()), rows, opset=18),
    "activations": Case(lambda: mlp(nn.Tanh(), nn.Sigmoid(), nn.LeakyReLU(0.2), nn.GELU()), rows),
    "frozen": Case(lambda: mlp(nn.ReLU(), nn.LayerNorm(6)), rows, frozen=("0.weight", "0.bias")),
    "clipped": Case(lambda: mlp(nn.Tanh()), rows, clip=0.05),
    "sgd": Case(lambda: mlp(nn.Softmax(1)), rows, "MSELoss", "SGD"),
    "bce": Case(
        lambda: mlp(nn.Sequential(nn.Tanh(), nn.BatchNorm1d(6))), rows, "BCEWithLogitsLoss", "SGD"
    ),
    "l1": Case(lambda: mlp(nn.LayerNorm(6), nn.GELU()), rows, "L1Loss", "SGD", opset=14),
    "cnn": Case(cnn, images),
    "mobile": Case(mobile, images, dynamic=()),
    "dense_output": Case(dense_output, images, "MSELoss"),
    "text_cnn": Case(text_cnn, tokens),
    "gpt": Case(gpt, tokens, dynamic=(0, 1)),
    "encoder": Case(encoder, tokens, optimizer="SGD"),
    "gated": Case(gated, tokens),
    "bert": Case(bert, tokens, dynamic=(0, 1), opset=14),
    # The masks are random, so only evaluation can be compared.
    "cnn_dropout": Case(lambda: cnn(dropout=0.25), images),
    "encoder_dropout": Case(lambda: encoder(0.1), tokens),
}
EXAMPLE = Case(digits, lambda: torch.randn(3, 1, 8, 8))
LARGE = {
    "cnn": Case(lambda: cnn(32, 0.25), lambda: torch.randn(64, 3, 32, 32)),
    "gpt": Case(lambda: gpt(1000, 128, 2, 4, 64), lambda: torch.randint(1000, (16, 64))),
    "mlp": Case(
        lambda: nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)),
        lambda: torch.randn(64, 784),
    ),
    "lstm": Case(lstm, lambda: torch.randn(16, 40, 16), dynamic=()),
    "gru": Case(gru, lambda: torch.randn(16, 40, 16), dynamic=()),
    "mobilenet": Case(mobilenet, lambda: torch.randn(8, 3, 96, 96)),
    "int8 backbone": Case(int8_backbone, lambda: torch.randn(16, 3, 32, 32)),
}
