"""Train a digit classifier as one ONNX graph, in mixed precision, with ONNX Runtime's operators.

    python examples/digits_onnx.py

The data is scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" set
(Alpaydin and Kaynak, 1998).
"""

from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits

from fusestep.ort import Session

SHAPES = {"w1": (64, 48), "b1": (48,), "w2": (48, 10), "b2": (10,)}
MICRO_BATCH, MICRO_BATCHES = 16, 4
GROWTH_INTERVAL = 40


def node(op: str, inputs: str, outputs: str, domain: str = "", **attributes: object) -> object:
    """Names are separated by spaces, and "-" is an absent one."""
    ins, outs = ([name.replace("-", "") for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(op, ins, outs, domain=domain, **attributes)


def ms(op: str, inputs: str, outputs: str, **attributes: object) -> object:
    return node(op, inputs, outputs, "com.microsoft", **attributes)


def build_model(random: np.random.Generator) -> ModelProto:
    """Forward and backward in float16; sums of gradients, weights and moments in float32."""
    nodes = [
        node("Gemm", "x w1_half b1_half", "before_relu"),
        node("Relu", "before_relu", "hidden"),
        node("Gemm", "hidden w2_half b2_half", "logits"),
        node("SparseSoftmaxCrossEntropy", "logits y", "loss log_prob"),
        node("Div", "loss_scale micro_batches", "d_loss"),
        node("SparseSoftmaxCrossEntropyGrad", "d_loss log_prob y", "d_logits"),
        node("Gemm", "hidden d_logits", "d_w2", transA=1),
        node("ReduceSum", "d_logits axis_0", "d_b2", keepdims=0),
        node("Gemm", "d_logits w2_half", "d_hidden", transB=1),
        ms("ReluGrad", "d_hidden before_relu", "d_before_relu"),
        node("Gemm", "x d_before_relu", "d_w1", transA=1),
        node("ReduceSum", "d_before_relu axis_0", "d_b1", keepdims=0),
    ]
    state = {"micro_batches": np.float32(MICRO_BATCHES), "axis_0": np.array([0])}
    for name, shape in SHAPES.items():
        weight = (random.normal(size=shape) * (len(shape) - 1) / shape[0] ** 0.5).astype(np.float32)
        state |= {
            name: weight,
            f"{name}_half": weight.astype(np.float16),
            f"{name}_step": np.int64(1),
        }
        state |= {f"{name}_{part}": np.zeros_like(weight) for part in ("sum", "m", "v")}
        nodes.append(
            ms("InPlaceAccumulatorV2", f"{name}_sum d_{name} first", f"{name}_done {name}_grad")
        )
    grads = " ".join(f"{name}_grad" for name in SHAPES)
    nodes += [
        ms("IsAllFinite", grads, "finite"),
        ms("ReduceAllL2", grads, "norm"),
        node("And", "finite last", "do_update"),
    ]
    for p in SHAPES:
        inputs = f"rate {p}_step {p} {p}_grad {p}_m {p}_v {p}_half loss_scale norm do_update"
        outputs = f"{p}_step_new {p}_m_new {p}_v_new {p}_new - {p}_half_new"
        nodes.append(ms("AdamOptimizer", inputs, outputs, max_norm_clip=1.0, **{"lambda": 0.01}))

    half, single, flag = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.BOOL
    feeds = {"x": half, "y": TensorProto.INT64, "rate": single, "loss_scale": single}
    feeds |= {"first": flag, "last": flag}
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info(name, kind, None) for name, kind in feeds.items()],
        [
            helper.make_tensor_value_info(n, k, [])
            for n, k in {"loss": half, "finite": flag}.items()
        ],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in state.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets)


@dataclass
class Result:
    session: Session
    accuracy: float = 0.0
    steps: int = 0
    skipped: int = 0


def train(epochs: int = 10) -> Result:
    random = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float16)
    held_out, training = np.split(random.permutation(len(images)), [389])
    result = Result(Session(build_model(random)))
    loss_scale, clean_steps = 2.0**24, 0  # too high on purpose: the first steps overflow

    for epoch in range(epochs):
        losses = []
        for batch in random.permutation(training).reshape(-1, MICRO_BATCHES, MICRO_BATCH):
            for index, rows in enumerate(batch):
                feeds = {
                    "x": images[rows],
                    "y": labels[rows],
                    "rate": 0.01,
                    "loss_scale": loss_scale,
                }
                feeds |= {"first": index == 0, "last": index == MICRO_BATCHES - 1}
                loss, finite = result.session.run(None, feeds)
                losses.append(float(loss))
            result.steps += 1
            result.skipped += not finite
            clean_steps = clean_steps + 1 if finite else 0
            if not finite:
                loss_scale /= 2
            elif clean_steps % GROWTH_INTERVAL == 0:
                loss_scale *= 2

        w = result.session.state
        logits = np.maximum(images[held_out] @ w["w1"] + w["b1"], 0) @ w["w2"] + w["b2"]
        result.accuracy = float((logits.argmax(1) == labels[held_out]).mean())
        print(
            f"epoch {epoch + 1:2}  loss {np.mean(losses):.3f}  held-out accuracy "
            f"{result.accuracy:.1%}  loss scale {loss_scale:.0f}  steps skipped {result.skipped}"
        )
    return result


if __name__ == "__main__":
    train()
