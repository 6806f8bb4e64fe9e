"""Makes training artifacts with ONNX Runtime 1.19.2, and records what it does with them.

It writes tests/ort/data/artifacts.zip and examples/digits/. From the root, on Python 3.11:

    pip install onnxruntime-training-cpu==1.19.2 "numpy<2" "onnx==1.16.*" torch==2.13.0
    python -m tests.ort.recording.record
"""

import io
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime.training import api, artifacts, onnxblock

from tests.ort.recording.loop import STEPS, train
from tests.ort.recording.models import CASES, EXAMPLE


def make_artifacts(case, folder):
    """Gives the shape of the model's output."""
    torch.manual_seed(0)
    model, x, file = case.model(), case.inputs(), io.BytesIO()
    torch.onnx.export(
        model,
        (x,),
        file,
        dynamo=False,
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        opset_version=case.opset,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes={"input": list(case.dynamic), "output": list(case.dynamic[:1])},
    )
    exported = onnx.load_from_string(file.getvalue())
    for node in exported.graph.node:  # 1.19.2 cannot differentiate these without all their outputs
        wanted = {"LayerNormalization": 3, "Dropout": 2}.get(node.op_type, 0)
        node.output.extend(f"{node.output[0]}_{i}" for i in range(len(node.output), wanted))
    stored = [initializer.name for initializer in exported.graph.initializer]
    learned = [name for name, _ in model.named_parameters() if name not in case.frozen]
    optimizer = artifacts.OptimType[case.optimizer]
    if case.clip:
        optimizer = onnxblock.optim.AdamW(clip_grad=onnxblock.optim.ClipGradNorm(case.clip))
    artifacts.generate_artifacts(
        exported,
        requires_grad=[name for name in stored if name in learned],
        frozen_params=[name for name in stored if name not in learned],
        loss=artifacts.LossType[case.loss],
        optimizer=optimizer,
        artifact_directory=folder,
        additional_output_names=["output"],
        nominal_checkpoint=case is CASES["mlp"],
    )
    evaluation = onnx.load(folder / "eval_model.onnx")
    for node in evaluation.graph.node:  # or 1.19.2 would refuse its own file
        if node.op_type == "BatchNormalization":
            del node.output[1:]
    onnx.save(evaluation, folder / "eval_model.onnx")
    return model(x).shape


def make_batches(case, shape):
    def target():
        if case.loss == "CrossEntropyLoss":
            return torch.randint(shape[1], shape[:1] + shape[2:])
        return torch.rand(shape)

    makers = {"inputs": case.inputs, "targets": target}
    return {
        key: np.stack([make().numpy() for _ in range(2 * STEPS)]) for key, make in makers.items()
    }


def record(case, folder):
    folder.mkdir()
    batches = make_batches(case, make_artifacts(case, folder))
    np.savez(folder / "batches.npz", **batches)
    np.savez(folder / "results.npz", **train(api, folder, folder / "midway"))


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, case in CASES.items():
            record(case, Path(folder) / name)
        shutil.make_archive("tests/ort/data/artifacts", "zip", folder)
    make_artifacts(EXAMPLE, Path("examples/digits"))


if __name__ == "__main__":
    main()
