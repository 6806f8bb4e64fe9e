"""LSTM, GRU and RNN, and the gradients of the first two.

Tensors are laid out as in ONNX: time, then direction, then batch. An LSTM's gates are in the order
input, output, forget, cell; a GRU's are update, reset, new.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import Node, Tape, operator, stand_in

_ACTIVATIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_TORCHS_GATES = {torch.lstm: [0, 2, 3, 1], torch.gru: [1, 0, 2]}  # Where each is among ONNX's.


class _Direction(NamedTuple):
    """One direction of a layer."""

    weight: Tensor  # of the hidden state
    bias: Tensor  # of the hidden state
    peepholes: Any
    activations: list[Callable[[Tensor], Tensor]]
    clipped: Callable[[Tensor], Tensor]


# From a direction, one step's projected input and the states, to the new states.
Cell = Callable[..., list[Tensor]]


def _rnn_cell(way: _Direction, x: Tensor, hidden: Tensor) -> list[Tensor]:
    return [way.activations[0](way.clipped(x + F.linear(hidden, way.weight, way.bias)))]


def _gru_cell(linear_before_reset: int, way: _Direction, x: Tensor, hidden: Tensor) -> list[Tensor]:
    gate, squash = way.activations
    parts = [2 * hidden.shape[1], hidden.shape[1]]
    x_gates, x_new = x.split(parts, 1)
    gates_weight, new_weight = way.weight.split(parts)
    gates_bias, new_bias = way.bias.split(parts)
    gates = gate(way.clipped(x_gates + F.linear(hidden, gates_weight, gates_bias)))
    update, reset = gates.chunk(2, 1)
    if linear_before_reset:
        recalled = reset * F.linear(hidden, new_weight, new_bias)
    else:
        recalled = F.linear(reset * hidden, new_weight, new_bias)
    return [squash(way.clipped(x_new + recalled)).lerp(hidden, update)]


def _lstm_cell(way: _Direction, x: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    gate, squash_input, squash_output = way.activations
    write, show, keep, new = (x + F.linear(hidden, way.weight, way.bias)).chunk(4, 1)
    if way.peepholes is not None:
        to_write, to_show, to_keep = way.peepholes.chunk(3)
        write = write + to_write * cell
        keep = keep + to_keep * cell
    written = gate(way.clipped(write)) * squash_input(way.clipped(new))
    cell = gate(way.clipped(keep)) * cell + written
    show = show if way.peepholes is None else show + to_show * cell
    return [gate(way.clipped(show)) * squash_output(cell), cell]


def _through_time(
    cell: Cell,
    way: _Direction,
    projected: Tensor,
    states: list[Tensor],
    lengths: Any,
    backwards: bool,
) -> list[Tensor]:
    """Every step's hidden state, then the last states. Past its length, a sequence stands still."""
    outputs = []
    steps = list(enumerate(projected))
    for time, x in reversed(steps) if backwards else steps:
        new = cell(way, x, *states)
        if lengths is None:
            states = new
            output = new[0]
        else:
            is_live = (time < lengths)[:, None]
            states = [a.where(is_live, b) for a, b in zip(new, states, strict=True)]
            output = new[0].where(is_live, 0)
        outputs.append(output)
    return [torch.stack(outputs[::-1] if backwards else outputs), *states]


def _fused(
    layer: Any, X: Tensor, W: Tensor, R: Tensor, B: Tensor, initial: Sequence[Any]
) -> list[Tensor]:
    """One of torch's layers, which runs forwards or both ways."""
    gates = torch.tensor(_TORCHS_GATES[layer])
    weights = [
        part.unflatten(0, (len(gates), -1)).index_select(0, gates).flatten(0, 1)
        for way in range(len(W))
        for part in (W[way], R[way], *B[way].chunk(2))
    ]
    zeros = X.new_zeros(len(W), X.shape[1], R.shape[2])
    states = [zeros if state is None else state for state in initial]
    start = states if layer is torch.lstm else states[0]
    outputs, *last = layer(
        X,
        start,
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=True,
        bidirectional=len(W) == 2,
        batch_first=False,
    )
    return [outputs.unflatten(2, (len(W), -1)).transpose(1, 2), *last]


def _layer(
    cell: Cell,
    torchs_layer: Any,
    usual_activations: list[str],
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Any,
    lengths: Any,
    initial: Sequence[Any],
    peepholes: Any = None,
    *,
    direction: str = "forward",
    activations: list[str] | None = None,
    clip: float | None = None,
    hidden_size: int | None = None,
    **others: Any,
) -> list[Tensor]:
    names = [name.lower() for name in activations or usual_activations * len(W)]
    unsupported = [name for name in others if others[name]] + sorted({*names} - {*_ACTIVATIONS})
    if unsupported:
        raise ValueError(f"fusestep cannot run a recurrent layer with {', '.join(unsupported)}")
    B = W.new_zeros(len(W), 2 * W.shape[1]) if B is None else B
    is_usual = names == usual_activations * len(W) and clip is None and peepholes is None
    are_whole = lengths is None or bool((lengths == len(X)).all())
    if torchs_layer and is_usual and are_whole and direction != "reverse":
        return _fused(torchs_layer, X, W, R, B, initial)
    zeros = X.new_zeros(X.shape[1], R.shape[2])
    count = len(usual_activations)
    results = []
    for index, backwards in enumerate(_BACKWARDS[direction]):
        input_bias, hidden_bias = B[index].chunk(2)
        way = _Direction(
            R[index],
            hidden_bias,
            None if peepholes is None else peepholes[index],
            [_ACTIVATIONS[name] for name in names[index * count : (index + 1) * count]],
            lambda x: x if clip is None else x.clamp(-clip, clip),
        )
        states = [zeros if state is None else state[index] for state in initial]
        projected = F.linear(X, W[index], input_bias)
        results.append(_through_time(cell, way, projected, states, lengths, backwards))
    return [torch.stack(ways, -3) for ways in zip(*results, strict=True)]


@stand_in("RNN")
def _rnn(
    node: Node,
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Any = None,
    lengths: Any = None,
    initial_h: Any = None,
    **options: Any,
) -> Any:
    return _layer(_rnn_cell, None, ["tanh"], X, W, R, B, lengths, [initial_h], **options)


@stand_in("GRU")
def _gru(
    node: Node,
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Any = None,
    lengths: Any = None,
    initial_h: Any = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> Any:
    cell = partial(_gru_cell, linear_before_reset)
    fused = torch.gru if linear_before_reset else None
    return _layer(cell, fused, ["sigmoid", "tanh"], X, W, R, B, lengths, [initial_h], **options)


@stand_in("LSTM")
def _lstm(
    node: Node,
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Any = None,
    lengths: Any = None,
    initial_h: Any = None,
    initial_c: Any = None,
    P: Any = None,
    **options: Any,
) -> Any:
    usual = ["sigmoid", "tanh", "tanh"]
    initial = [initial_h, initial_c]
    return _layer(_lstm_cell, torch.lstm, usual, X, W, R, B, lengths, initial, P, **options)


# ONNX Runtime's training versions also give their gates, which only their gradients read. In the
# gates' place ours give autograd's record of the run.


def _recorded(layer: Any, count: int, node: Node, inputs: Sequence[Any], options: Any) -> Tape:
    """The layer has `count` inputs. The lengths are the only one without a gradient."""
    X, W, R, B, lengths, *others = list(inputs) + [None] * (count - len(inputs))

    def forward(X: Tensor, W: Tensor, R: Tensor, B: Any, *others: Any) -> Any:
        return layer(node, X, W, R, B, lengths, *others, **options)

    return Tape(forward, [X, W, R, B, *others])


def _gradients(tape: Any, upstreams: Sequence[Any]) -> Any:
    if not isinstance(tape, Tape):
        raise ValueError("it needs the gates of its forward node, in the same graph")
    return tape.gradients(upstreams)


@operator("GRUTraining")
def _gru_training(node: Node, *inputs: Any, **options: Any) -> Any:
    tape = _recorded(_gru, 6, node, inputs, options)
    return *tape.outputs, tape


@operator("LSTMTraining")
def _lstm_training(node: Node, *inputs: Any, **options: Any) -> Any:
    tape = _recorded(_lstm, 8, node, inputs, options)
    return *tape.outputs, inputs[0].new_empty(0), tape


@operator("GRUGrad")
def _gru_grad(node: Node, *inputs: Any, **unused: Any) -> Any:
    tape, *upstreams = inputs[7:]  # The tape stands where ONNX Runtime passes the gates.
    return _gradients(tape, upstreams)


@operator("LSTMGrad")
def _lstm_grad(node: Node, *inputs: Any, **unused: Any) -> Any:
    tape, *upstreams = inputs[8:]
    return _gradients(tape, upstreams)
