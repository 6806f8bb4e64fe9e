"""Train ONNX Runtime's training artifacts, export the model, and run it on today's onnxruntime.

    python examples/digits_artifacts.py out

examples/digits/ holds a small CNN with batch norm and dropout, as ONNX Runtime 1.19.2's
`generate_artifacts` wrote it. The data is scikit-learn's copy of the UCI "Optical Recognition of
Handwritten Digits" set (Alpaydin and Kaynak, 1998). It needs the `onnx` extra and onnxruntime.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits

from fusestep.ort import training as api  # was: from onnxruntime.training import api

ARTIFACTS, BATCH = Path(__file__).parent / "digits", 32
DIGITS = load_digits()
IMAGES, LABELS = (DIGITS.images[:, None] / 16).astype(np.float32), DIGITS.target.astype(np.int64)
HELD_OUT, TRAINING = np.split(np.random.default_rng(0).permutation(len(IMAGES)), [389])


def train(folder: Path, epochs: int = 8) -> None:
    state = api.CheckpointState.load_checkpoint(ARTIFACTS / "checkpoint")
    module = api.Module(ARTIFACTS / "training_model.onnx", state, ARTIFACTS / "eval_model.onnx")
    optimizer = api.Optimizer(ARTIFACTS / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(0.01)

    for epoch in range(1, epochs + 1):
        module.train()
        for rows in np.random.default_rng(epoch).permutation(TRAINING).reshape(-1, BATCH):
            module(IMAGES[rows], LABELS[rows])
            optimizer.step()
            module.lazy_reset_grad()
        loss, _ = module.eval()(IMAGES[HELD_OUT], LABELS[HELD_OUT])
        print(f"epoch {epoch}  held-out loss {loss:.3f}")

    folder.mkdir(parents=True, exist_ok=True)
    state.properties["epoch"] = epochs
    api.CheckpointState.save_checkpoint(state, folder / "checkpoint", include_optimizer_state=True)
    module.export_model_for_inferencing(folder / "digits.onnx", ["output"])


def accuracy_of(model: Path) -> float:
    (logits,) = onnxruntime.InferenceSession(model).run(None, {"input": IMAGES[HELD_OUT]})
    return float((logits.argmax(1) == LABELS[HELD_OUT]).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoint and the exported model")
    folder = parser.parse_args().folder
    train(folder)
    accuracy = accuracy_of(folder / "digits.onnx")
    print(f"onnxruntime {onnxruntime.__version__}: held-out accuracy {accuracy:.1%}")
