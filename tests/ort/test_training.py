"""`ort.training` on real artifacts, against what ONNX Runtime 1.19.2 did with them."""

import numpy as np
import pytest
import torch

from fusestep._kernels import cpu
from fusestep.ort import training
from tests.ort.recording.loop import assert_same_run, load, train
from tests.ort.recording.models import CASES

onnx = pytest.importorskip("onnx")
REPEATABLE = [name for name in CASES if "dropout" not in name]


def batch(folder, index=0):
    batches = np.load(folder / "batches.npz")
    return batches["inputs"][index], batches["targets"][index]


def snapshot(state):
    return {name: (p.data.copy(), np.copy(p.grad)) for name, p in state.parameters}


@pytest.mark.parametrize("name", REPEATABLE)
def test_a_run_and_both_resumed_runs_are_the_recorded_one(artifacts, name, tmp_path):
    folder = artifacts / name
    recorded, found = np.load(folder / "results.npz"), train(training, folder, tmp_path / "ours")
    assert found.keys() == recorded.keys()
    assert_same_run(found, recorded)
    for checkpoint in ("midway", tmp_path / "ours"):
        assert_same_run(train(training, folder, resume_from=checkpoint), recorded)


@pytest.mark.parametrize("name", sorted(CASES.keys() - REPEATABLE))
def test_dropout_is_on_only_in_training(artifacts, name):
    folder = artifacts / name
    _, module, _ = load(training, folder)
    assert module(*batch(folder))[0] != module(*batch(folder))[0]
    found, recorded = train(training, folder), np.load(folder / "results.npz")
    assert_same_run({key: found[key] for key in ("first loss", "first output")}, recorded)
    np.testing.assert_allclose(found["losses"].mean(), recorded["losses"].mean(), rtol=0.1)


def test_the_loss_and_the_update_are_our_kernels(artifacts, monkeypatch):
    ran = []
    for name in ("loss_forward", "loss_backward", "adam"):
        kernel = getattr(cpu, name)
        monkeypatch.setattr(
            cpu, name, lambda *a, f=kernel, n=name, **k: ran.append(n) or f(*a, **k)
        )
    _, module, optimizer = load(training, artifacts / "cnn")
    module(*batch(artifacts / "cnn"))
    optimizer.step()
    assert ran == ["loss_forward", "loss_backward", "adam"]


def test_gradients_add_up_until_a_training_call_follows_the_reset(artifacts):
    state, module, _ = load(training, artifacts / "mlp")
    inputs, grad = batch(artifacts / "mlp"), state.parameters["0.weight"].grad
    module(*inputs)
    once = grad.copy()
    module(*map(torch.from_numpy, inputs))
    module.lazy_reset_grad()
    module.eval()(*inputs)
    np.testing.assert_array_equal(grad, 2 * once)
    module.train()(*inputs)
    np.testing.assert_array_equal(grad, once)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x, y: (x,), RuntimeError, "got 1 inputs"),
        (lambda x, y: (x.astype(float), y), TypeError, "'input' has dtype float64"),
        (lambda x, y: (x[:, 1:], y), RuntimeError, r"expected \[any, 3, 8, 8\]"),
        (lambda x, y: (x, y + 4), IndexError, "out of bounds"),  # after batch norm has written
    ],
)
def test_a_call_that_fails_changes_nothing(artifacts, spoil, error, message):
    state, module, _ = load(training, artifacts / "cnn")
    module(*batch(artifacts / "cnn"))
    before = snapshot(state)
    with pytest.raises(error, match=message):
        module(*spoil(*batch(artifacts / "cnn")))
    np.testing.assert_equal(snapshot(state), before)


def test_the_contiguous_buffer_goes_both_ways(artifacts):
    state, module, _ = load(training, artifacts / "frozen")
    assert (module.get_parameters_size(), module.get_parameters_size(False)) == (82, 124)
    everything, learned = (module.get_contiguous_parameters(only) for only in (False, True))
    before = snapshot(state)
    alone = module.get_contiguous_parameters(True).numpy()  # It must outlive its OrtValue.
    assert [np.full(82, 7, "f") for _ in range(9)] and (alone == learned.numpy()).all()
    assert (learned.data_type(), learned.shape()) == ("tensor(float)", [82])
    learned.update_inplace(2 * learned.numpy())
    module.copy_buffer_to_parameters(learned)
    for name, parameter in state.parameters:
        assert (parameter.data == (1 + parameter.requires_grad) * before[name][0]).all()
    with pytest.raises(RuntimeError, match=r"124 elements .* expected 82"):
        module.copy_buffer_to_parameters(everything)
    module.copy_buffer_to_parameters(everything, trainable_only=False)
    np.testing.assert_equal(snapshot(state), before)


def test_a_nominal_checkpoint_trains_once_it_has_values(artifacts):
    folder = artifacts / "mlp"
    full, nominal = load(training, folder), load(training, folder, "nominal_checkpoint")
    with pytest.raises(RuntimeError, match="nominal"):
        nominal[1](*batch(folder))
    nominal[1].copy_buffer_to_parameters(full[1].get_contiguous_parameters())
    for _, module, optimizer in (full, nominal):
        module(*batch(folder))
        optimizer.step()
    np.testing.assert_equal(snapshot(nominal[0]), snapshot(full[0]))


@pytest.mark.parametrize("name", ["cnn_dropout", "gpt"])
def test_todays_onnxruntime_runs_an_export(artifacts, name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder, exported = artifacts / name, tmp_path / "model.onnx"
    evaluation = onnx.load(folder / "eval_model.onnx")
    for node in evaluation.graph.node:  # as generate_artifacts leaves them
        if node.op_type == "BatchNormalization":
            node.output.extend(["running mean", "running variance"])
    onnx.save(evaluation, tmp_path / "eval_model.onnx")
    state = training.CheckpointState.load_checkpoint(folder / "midway")
    module = training.Module(folder / "training_model.onnx", state, tmp_path / "eval_model.onnx")
    with pytest.raises(RuntimeError, match="graph_output_names"):
        module.export_model_for_inferencing(exported, ["logits"])
    module.export_model_for_inferencing(exported, ["output"])
    x, y = batch(folder)
    (output,) = onnxruntime.InferenceSession(exported).run(None, {"input": x})
    np.testing.assert_allclose(output, module.eval()(x, y)[1], 1e-5, 1e-6)


def test_files_in_each_others_places_are_named(artifacts):
    folder = artifacts / "mlp"
    state, module, _ = load(training, folder)
    with pytest.raises(RuntimeError, match=r"expected training_model\.onnx"):
        training.Module(folder / "eval_model.onnx", state)
    with pytest.raises(RuntimeError, match=r"expected optimizer_model\.onnx"):
        training.Optimizer(folder / "training_model.onnx", module)
    with pytest.raises(RuntimeError, match="not an ONNX file"):
        training.Module(folder / "checkpoint", state)
    with pytest.raises(RuntimeError, match="pass eval_model_uri"):
        training.Module(folder / "training_model.onnx", state).eval()(*batch(folder))


def test_the_example_learns_and_exports(tmp_path):
    for package in ("sklearn", "onnxruntime", "flatbuffers"):
        pytest.importorskip(package)
    from examples.digits_artifacts import accuracy_of, train

    train(tmp_path, epochs=3)
    assert accuracy_of(tmp_path / "digits.onnx") > 0.9


def test_a_second_module_leaves_the_gradients_for_the_step(artifacts):
    folder, weights = artifacts / "mlp", []
    for interrupted in (False, True):
        state, module, optimizer = load(training, folder)
        module(*batch(folder))
        if interrupted:
            training.Module(folder / "training_model.onnx", state)
        optimizer.step()
        weights.append(module.get_contiguous_parameters().numpy())
    np.testing.assert_array_equal(*weights)


def test_the_api_is_at_onnxruntimes_path():
    from fusestep.ort.training.api import Module

    assert Module is training.api.Module is training.Module
