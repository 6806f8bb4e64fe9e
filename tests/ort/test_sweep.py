"""Artifacts of many small models, against torch's autograd and against what 1.19.2 did."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from fusestep.ort import training
from tests.ort.recording.loop import assert_same_run, load, one_step
from tests.ort.recording.sweep_models import LOSSES, SWEEP

onnx = pytest.importorskip("onnx")
pytest.importorskip("flatbuffers")

WRONG_IN_ONNX_RUNTIME = {
    "where",
    "conv_same",
    "avg_pool_ceil",
    "scatter_add",
    "local_response_norm",
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for name in ("sweep.zip", "front_ends.zip"):
        shutil.unpack_archive(Path(__file__).parent / "data" / name, folder)
    return folder


def torchs_step(name, folder):
    model, state = SWEEP[name](), training.CheckpointState.load_checkpoint(folder / "checkpoint")
    weights = {key: torch.from_numpy(parameter.data) for key, parameter in state.parameters}
    model.load_state_dict(weights, strict=False)
    x, *target = map(torch.from_numpy, np.load(folder / "inputs.npz").values())
    loss = model(x) if name in LOSSES else (model(x) - target[0]).square().mean()
    loss.backward()
    grads = {f"grad {n}": p.grad.numpy() for n, p in model.named_parameters() if p.requires_grad}
    return {"loss": loss.detach().numpy(), **grads}


@pytest.mark.parametrize("name", SWEEP)
def test_a_step(sweep, name):
    found, expected = one_step(training, sweep / name), torchs_step(name, sweep / name)
    assert_same_run({key: found[key] for key in expected}, expected)
    if (sweep / name / "results.npz").exists():
        with pytest.raises(AssertionError) if name in WRONG_IN_ONNX_RUNTIME else nullcontext():
            assert_same_run(found, np.load(sweep / name / "results.npz"))


@pytest.mark.parametrize("name", ["lstm", "batch_norm", "mse"])
def test_an_export_needs_no_additional_outputs(sweep, name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    _, module, _ = load(training, sweep / name)
    module.export_model_for_inferencing(tmp_path / "model.onnx", ["output"])
    onnx.checker.check_model(tmp_path / "model.onnx")
    x, *target = np.load(sweep / name / "inputs.npz").values()
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x})
    loss = np.square(output - target[0]).mean() if target else output
    assert loss == pytest.approx(module.eval()(x, *target), 1e-5)
