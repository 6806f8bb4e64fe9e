import pathlib
import shutil
import struct

import numpy as np
import pytest

from fusestep.ort import training
from tests import test_released
from tests.ort.recording.loop import assert_same_run, load, train

pytest.importorskip("flatbuffers")
pytest.importorskip("onnx")
import flatbuffers

from fusestep.ort.training import checkpoint_file, flat_tables

read, write = training.CheckpointState.load_checkpoint, training.CheckpointState.save_checkpoint


def tables(path):
    """Every field, with lists of tables by name: their order is free."""

    def by_name(value):
        if isinstance(value, list):
            return {table["name"]: by_name(table) for table in value}
        return {k: by_name(v) for k, v in value.items()} if isinstance(value, dict) else value

    return by_name(flat_tables.read_root(path.read_bytes(), checkpoint_file._ROOT))


@pytest.mark.parametrize("name", ["cnn", "frozen", "sgd"])
def test_saving_gives_back_every_field_that_onnx_runtime_wrote(artifacts, name, tmp_path):
    write(read(artifacts / name / "midway"), tmp_path / "again", include_optimizer_state=True)
    np.testing.assert_equal(tables(tmp_path / "again"), tables(artifacts / name / "midway"))


def test_properties_and_the_initial_rate_are_saved_as_onnx_runtime_does(artifacts, tmp_path):
    theirs, ours = artifacts / "mlp" / "midway", tmp_path / "ours"
    train(training, artifacts / "mlp", ours)
    assert dict(read(theirs).properties) == {"epoch": 2**40, "best": 0.25, "note": "héllo"}
    assert tables(ours)["properties"] == tables(theirs)["properties"]
    for field in ("step", "initial_rate"):
        assert tables(ours)["groups"]["group0"][field] == tables(theirs)["groups"]["group0"][field]
    write(read(theirs), ours)
    assert not tables(ours)["groups"]
    with pytest.raises(TypeError, match="'sizes' is a list"):
        read(ours).properties["sizes"] = [1, 2]


def test_large_tensors_go_to_a_companion_file(artifacts, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_file, "MOST_INLINE_BYTES", 100)
    folder, companion = artifacts / "cnn", tmp_path / "ours.data"
    train(training, folder, tmp_path / "ours")
    resumed = train(training, folder, resume_from=tmp_path / "ours")
    assert_same_run(resumed, np.load(folder / "results.npz"))
    companion.write_bytes(companion.read_bytes()[:-1])
    with pytest.raises(RuntimeError, match=r"ours\.data.* missing or truncated"):
        read(tmp_path / "ours")


@pytest.mark.parametrize("layout", ["inline", "companion"])
def test_a_checkpoint_that_0_3_saved_resumes(artifacts, layout, tmp_path):
    saved = test_released.load("ort_checkpoints_097a349")[layout]
    test_released.unpack(saved["files"], tmp_path)
    state = read(tmp_path / "midway")
    assert dict(state.properties) == saved["properties"]
    np.testing.assert_equal(
        {name: parameter.data for name, parameter in state.parameters},
        {name: values.numpy() for name, values in saved["parameters"].items()},
    )
    resumed = train(training, artifacts / "mlp", resume_from=tmp_path / "midway")
    assert_same_run(resumed, {key: values.numpy() for key, values in saved["run"].items()})


def test_a_truncated_file_is_refused_wherever_it_ends(artifacts, tmp_path):
    whole = (artifacts / "mlp" / "midway").read_bytes()
    padding = 4  # a string's terminator and alignment are never read
    for size in [*range(12), *range(12, len(whole) - padding, 37)]:
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(RuntimeError, match="truncated"):
            read(tmp_path / "cut")


def test_a_foreign_or_newer_file_is_named(artifacts, tmp_path):
    with pytest.raises(RuntimeError, match="not an ONNX Runtime training checkpoint"):
        read(artifacts / "mlp" / "training_model.onnx")
    data = bytearray((artifacts / "mlp" / "checkpoint").read_bytes())
    root = flatbuffers.table.Table(data, struct.unpack_from("<I", data)[0])
    struct.pack_into("<i", data, root.Pos + root.Offset(4), 3)
    (tmp_path / "newer").write_bytes(data)
    with pytest.raises(RuntimeError, match="version 3: expected up to 2"):
        read(tmp_path / "newer")


@pytest.mark.parametrize(
    ("graph", "checkpoint", "message"),
    [
        ("gpt", "mlp/checkpoint", "lacks the parameters"),
        ("l1", "frozen/checkpoint", "lacks the parameters|only one of them trains"),
        ("mlp", "activations/checkpoint", "only one of them trains"),
        ("mlp", "sgd/midway", "optimizer state does not fit"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(artifacts, graph, checkpoint, message):
    with pytest.raises(RuntimeError, match=message):
        load(training, artifacts / graph, artifacts / checkpoint)


def test_a_parameter_of_another_shape_is_refused(artifacts):
    state = read(artifacts / "mlp" / "checkpoint")
    with pytest.raises(RuntimeError, match=r"expected float32 of shape \[6\]"):
        state.parameters["0.bias"] = np.zeros(1, np.float32)
    state._contents.weights["0.bias"] = np.zeros(1, np.float32)
    with pytest.raises(RuntimeError, match=r"does not fit .* '0\.bias' has shape \[1\]"):
        training.Module(artifacts / "mlp" / "training_model.onnx", state)


def test_a_save_that_fails_keeps_the_old_file(artifacts, tmp_path, monkeypatch):
    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError("No space left on device")

    (tmp_path / "saved").write_text("old")
    monkeypatch.setattr(pathlib.Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write(read(artifacts / "mlp" / "midway"), tmp_path / "saved")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("saved", "old")]


@pytest.mark.parametrize("most_inline", [2**30, 100])
def test_a_save_goes_through_a_link_and_keeps_the_mode(
    artifacts, tmp_path, monkeypatch, most_inline
):
    monkeypatch.setattr(checkpoint_file, "MOST_INLINE_BYTES", most_inline)
    (tmp_path / "runs").mkdir()
    target, link = tmp_path / "runs" / "7", tmp_path / "latest"
    write(read(artifacts / "mlp" / "checkpoint"), target)
    target.chmod(0o600)
    link.symlink_to("runs/7")
    if most_inline == 100:  # where 1.19.2 would have put it
        shutil.copy(tmp_path / "runs" / "7.data", tmp_path / "latest.data")
    write(state := read(artifacts / "mlp" / "midway"), link)
    assert link.is_symlink()
    assert {file.stat().st_mode & 0o777 for file in target.parent.iterdir()} == {0o600}
    for path in (link, target):
        assert (read(path).parameters["0.bias"].data == state.parameters["0.bias"].data).all()


@pytest.mark.parametrize("most_inline", [2**30, 0])
def test_tables_that_are_shared_many_times_are_refused(
    artifacts, tmp_path, monkeypatch, most_inline
):
    """Every list repeats one table 300 times, so the few kilobytes describe 27 million."""
    write_child = flat_tables._write_child

    def repeating(builder, value, kind):
        if not (isinstance(kind, list) and value):
            return write_child(builder, value, kind)
        member = flat_tables._write(builder, value[0], kind[0])
        builder.StartVector(4, 300, 4)
        for _ in range(300):
            builder.PrependUOffsetTRelative(member)
        return builder.EndVector()

    monkeypatch.setattr(flat_tables, "_write_child", repeating)
    monkeypatch.setattr(checkpoint_file, "MOST_INLINE_BYTES", most_inline)
    write(read(artifacts / "mlp" / "midway"), tmp_path / "shared", include_optimizer_state=True)
    with pytest.raises(RuntimeError, match="more data than the file holds"):
        read(tmp_path / "shared")


def test_older_and_other_formats_say_what_to_do(artifacts, tmp_path):
    with pytest.raises(RuntimeError, match=r"is a folder.*1\.15.*new artifacts"):
        read(tmp_path)
    (tmp_path / "model.ort").write_bytes(b"\x14\0\0\0ORTM" + bytes(40))
    with pytest.raises(RuntimeError, match=r"\.ort format.*use the \.onnx file"):
        training.Module(tmp_path / "model.ort", read(artifacts / "mlp" / "checkpoint"))


def test_a_companion_file_may_be_a_link(artifacts, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_file, "MOST_INLINE_BYTES", 100)
    path, link, elsewhere = (tmp_path / name for name in ("saved", "saved.data", "tensors"))
    checkpoint_file.write(checkpoint_file.read(artifacts / "mlp" / "checkpoint"), path, False)
    link.symlink_to(link.rename(elsewhere))
    checkpoint_file.write(state := checkpoint_file.read(artifacts / "mlp" / "midway"), path, False)
    assert link.is_symlink()
    assert (checkpoint_file.read(path).weights["0.bias"] == state.weights["0.bias"]).all()
