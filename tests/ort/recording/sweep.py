"""Records what ONNX Runtime 1.19.2 does with each model of `sweep_models`.

It writes tests/ort/data/sweep.zip, or with the argument front_ends that other file. It names the
models that 1.19.2 cannot run on a CPU, which have no results. Run it as `record`, in the same
environment.
"""

import io
import multiprocessing
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.training import api, artifacts

from tests.ort.recording.loop import one_step
from tests.ort.recording.sweep_models import FRONT_ENDS, LOSSES, OPSETS, SHAPE, SWEEP


def record(name, folder):
    torch.manual_seed(0)
    model, x, file = SWEEP[name](), torch.randn(SHAPE), io.BytesIO()
    names = {"input_names": ["input"], "output_names": ["output"]}
    training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(
        model, (x,), file, dynamo=False, opset_version=OPSETS.get(name, 17), **names, **training
    )
    exported = onnx.load_from_string(file.getvalue())
    for tensor in (attribute.t for node in exported.graph.node for attribute in node.attribute):
        if tensor.data_type == onnx.TensorProto.UINT8:  # 1.19.2 cannot read a raw zero point.
            tensor.int32_data.extend(tensor.raw_data)
            tensor.ClearField("raw_data")
    stored = [initializer.name for initializer in exported.graph.initializer]
    learned = {key for key, parameter in model.named_parameters() if parameter.requires_grad}
    artifacts.generate_artifacts(
        exported,
        requires_grad=[key for key in stored if key in learned],
        frozen_params=[key for key in stored if key not in learned],
        loss=None if name in LOSSES else artifacts.LossType.MSELoss,
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=folder,
    )
    inputs = [x] if name in LOSSES else [x, torch.randn_like(model(x))]
    np.savez(folder / "inputs.npz", *inputs)
    np.savez(folder / "results.npz", **one_step(api, folder))


def record_or_explain(name, folder):
    onnxruntime.set_default_logger_severity(4)
    warnings.simplefilter("ignore")
    try:
        record(name, folder)
    except Exception as error:
        print(f"{name}: {' '.join(str(error).split())[-150:]}", flush=True)


def main(file="sweep"):
    with tempfile.TemporaryDirectory() as root:
        for name in FRONT_ENDS if file == "front_ends" else SWEEP.keys() - FRONT_ENDS:
            (folder := Path(root) / name).mkdir()
            # Some models crash it, and each failure leaves its state behind.
            process = multiprocessing.Process(target=record_or_explain, args=(name, folder))
            process.start()
            process.join()
            if process.exitcode:
                print(f"{name}: crashed", flush=True)
        shutil.make_archive(f"tests/ort/data/{file}", "zip", root)


if __name__ == "__main__":
    main(*sys.argv[1:])
