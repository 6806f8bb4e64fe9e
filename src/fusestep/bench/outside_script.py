"""Runs in a peer's own interpreter, which has neither torch nor fusestep.

It saves the peer's results once. Then, for each number that it reads, it times that many calls.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def paddle_step(x: np.ndarray, target: np.ndarray, threads: int) -> Callable[[], Any]:
    import paddle

    paddle.base.core.set_num_threads(threads)
    logits = paddle.to_tensor(x, stop_gradient=False)
    label = paddle.to_tensor(target)

    def step() -> Any:
        loss = paddle.nn.functional.cross_entropy(
            logits, label, soft_label=target.dtype.kind == "f", axis=1
        )
        return loss, paddle.grad(loss, logits)[0]

    return step


def onnxruntime_step(x: np.ndarray, target: np.ndarray, threads: int) -> Callable[[], Any]:
    import onnxruntime
    from onnx import TensorProto, helper

    def values(**kinds: int) -> list[Any]:
        return [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]

    nodes = [
        helper.make_node("SparseSoftmaxCrossEntropy", ["x", "y"], ["loss", "log_prob"]),
        helper.make_node("SparseSoftmaxCrossEntropyGrad", ["dY", "log_prob", "y"], ["grad"]),
    ]
    single = TensorProto.FLOAT
    inputs = values(x=single, y=TensorProto.INT64, dY=single)
    outputs = values(loss=single, grad=single)
    graph = helper.make_graph(nodes, "loss", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {"x": x, "y": target, "dY": np.ones((), np.float32)})


def main(peer: str, folder: str, threads: str) -> None:
    inputs = np.load(Path(folder) / "inputs.npz")
    build = {"Paddle": paddle_step, "ONNX Runtime": onnxruntime_step}[peer]
    step = build(inputs["x"], inputs["target"], int(threads))
    loss, grad = map(np.asarray, step())
    np.savez(Path(folder) / "results.npz", loss=loss, grad=grad)
    print("seconds 0", flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            step()
        print("seconds", time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
