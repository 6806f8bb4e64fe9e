"""What releases pickled and saved: 9b6b733 is 0.1, e4715bf is 0.2, and 097a349 is 0.3.

The files in released/ must never be written again. Each optimizer there has taken three steps.
"""

import copy
import importlib.util
import io
import json
import lzma
from pathlib import Path

import pytest
import torch
from torch import nn

import fusestep
from fusestep.cli import main
from tests.optim import test_muon
from tests.optim.test_checkpoints import MODES, assert_same, build, params_of, train

RELEASED = Path(__file__).parent / "released"
RELEASES = ["e4715bf", "097a349"]  # those with plain values beside their pickles


def load(name, weights_only=False):
    (path,) = RELEASED.glob(f"{name}.pt*")
    file = io.BytesIO(lzma.decompress(path.read_bytes())) if path.suffix == ".xz" else path
    return torch.load(file, weights_only=weights_only)


def unpack(files, folder):
    for name, contents in files.items():
        (folder / name).write_bytes(contents)


def meaning(optimizer):
    return list(map(optimizer.full_precision_state, params_of(optimizer)))


def assert_near(found, expected, share):
    """Each tensor of each state, to a share of its norm."""
    for found_state, expected_state in zip(found, expected, strict=True):
        assert found_state.keys() == expected_state.keys()
        for key, exact in expected_state.items():
            assert (found_state[key] - exact).norm() <= share * exact.norm(), key


@pytest.mark.parametrize("mode", [*MODES, "Adam"])
def test_optimizers_of_0_1_hold_what_torch_computes(mode):
    loaded = load("optimizers_9b6b733")[mode]
    assert type(loaded) is (fusestep.Adam if mode == "Adam" else fusestep.AdamW)
    assert not loaded.step_skipped
    dtype, options = MODES.get(mode, (params_of(loaded)[0].dtype, {}))
    kind = getattr(torch.optim, type(loaded).__name__)
    decay = 0.1 if mode == "Adam" else 0.01
    exact = build(torch.float64, kind, weight_decay=decay, amsgrad=options.get("amsgrad", False))
    for param, start in zip(params_of(exact), params_of(build(dtype)), strict=True):
        param.data.copy_(start)
    if mode == "master":
        exact.register_step_pre_hook(
            lambda *_: torch.nn.utils.clip_grad_norm_(params_of(exact), 1.0) and None
        )
        squares = sum(((torch.arange(n) * 7 % 11 - 6.0) ** 2).sum() for n in (6, 35))
        torch.testing.assert_close(loaded.grad_norm, squares.sqrt())
    share = 0.01 if options.keys() & {"state_dtype", "weight_update"} else 1e-6
    for ours, theirs in [([], range(3)), ([3], [3])]:
        train(exact, theirs)
        expected = [{"master": param, **exact.state[param]} for param in params_of(exact)]
        assert_near(meaning(train(loaded, ours)), expected, share)


ADAMS = {release: load(f"optimizer_values_{release}", weights_only=True) for release in RELEASES}
MUONS = load("muon_values_097a349", weights_only=True)
INHERITED = {"momentum", "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn"}
INHERITED |= {"cautious_decay", "gemm_dtype", "flatten"}


def restored(route, kind, stored, pickled):
    """The optimizer, from its pickle or from its checkpoint, with its weights and options."""
    if route == "pickle":
        optimizer = pickled
        assert type(optimizer) is kind
        assert_same(optimizer.grad_norm, stored["grad_norm"])
    else:
        saved = copy.deepcopy(stored["checkpoint"])
        needed = {"algorithm", "flatten"}  # Muon takes other shapes than matrices only with these.
        groups = [
            {"params": [param.clone()], **{key: group[key] for key in needed & group.keys()}}
            for param, group in zip(stored["params"], saved["param_groups"], strict=True)
        ]
        optimizer = kind(groups)
        optimizer.load_state_dict(saved)
    assert_same(params_of(optimizer), stored["params"])
    return optimizer


@pytest.mark.parametrize(
    ("release", "mode"), [(release, mode) for release in RELEASES for mode in ADAMS[release]]
)
@pytest.mark.parametrize("route", ["pickle", "checkpoint"])
def test_adams_hold_the_values_stored_beside_them(route, release, mode):
    stored = ADAMS[release][mode]
    kind = fusestep.Adam if mode == "Adam" else fusestep.AdamW
    optimizer = restored(route, kind, stored, load(f"optimizers_{release}")[mode])
    assert_same(meaning(optimizer), stored["meaning"])
    assert_same(optimizer.state_dict()["state"], stored["checkpoint"]["state"])
    assert optimizer.state_dict()["param_groups"] == stored["checkpoint"]["param_groups"]
    # Other noise may round each value the other way.
    rounds = "bfloat16" in mode or "stochastic" in mode
    share = 0.08 if "8bit" in mode else 0.01 if rounds else 1e-6
    assert_near(meaning(train(optimizer, [3])), stored["next"], share)


@pytest.mark.parametrize("mode", MUONS)
@pytest.mark.parametrize("route", ["pickle", "checkpoint"])
def test_muons_of_0_3_hold_the_values_stored_beside_them(route, mode):
    """Each has a matrix, a flattened tensor, a stack of matrices and an AdamW group."""
    stored = MUONS[mode]
    optimizer = restored(route, fusestep.Muon, stored, load("muons_097a349")[mode])
    is_recoded = "8bit" in mode and route == "checkpoint"
    assert_near(meaning(optimizer), stored["meaning"], 0.005 if is_recoded else 0)
    groups = optimizer.state_dict()["param_groups"]
    for group, saved in zip(groups, stored["checkpoint"]["param_groups"], strict=True):
        assert group.items() <= saved.items()
        # The AdamW group loses only the options that it had inherited from Muon, and ignored.
        assert saved.keys() - group.keys() == (
            INHERITED if saved["algorithm"] == "adamw" else set()
        )
    test_muon.train(optimizer, [3])
    share = 0.08 if "8bit" in mode else 0.01 if "stochastic" in mode else 1e-6
    assert_near(meaning(optimizer), stored["next"], share)


def test_the_muon_groups_of_0_3_print_and_train_as_they_did():
    saved = load("muon_groups_097a349")
    assert type(saved["groups"]) is type(fusestep.muon_groups(saved["model"]))
    assert repr(saved["groups"]) == saved["printed"]
    test_muon.train(fusestep.Muon(saved["groups"], 0.02), [0])
    torch.testing.assert_close(dict(saved["model"].state_dict()), saved["next"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_distributed_checkpoints_of_0_3_bring_their_mode_and_groups(name, tmp_path):
    import torch.distributed.checkpoint as dcp

    saved = load("distributed_checkpoints_097a349")[name]
    unpack(saved["files"], tmp_path)
    model = nn.Sequential(nn.ConvTranspose1d(4, 4, 3), nn.Linear(4, 6), nn.Linear(6, 9)).bfloat16()
    params = fusestep.muon_groups(model) if name == "Muon" else model.parameters()
    optimizer = getattr(fusestep, name)(params)
    dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path)
    optimizer.load_distributed(model, tmp_path)
    assert_same(list(map(optimizer.full_precision_state, model.parameters())), saved["meaning"])
    test_muon.train(optimizer, [3])
    assert_near(map(optimizer.full_precision_state, model.parameters()), saved["next"], 1e-6)


def test_loss_modules_and_stats_of_0_1():
    saved = load("losses_9b6b733")
    found = {name: module(*saved["arguments"]) for name, module in saved["modules"].items()}
    torch.testing.assert_close(found, saved["results"])
    assert type(saved["modules"]["linear"]) is fusestep.LinearCrossEntropyLoss
    assert type(saved["results"]["linear"][1]) is fusestep.LossStats


@pytest.mark.parametrize("release", RELEASES)
def test_loss_modules_and_results(release):
    saved = load(f"losses_{release}")
    (x, y), results, values = saved["arguments"], saved["results"], saved["values"]
    assert_same(results, values)
    assert type(results["plain"][1]) is fusestep.LossStats
    assert type(results["scores"]) is fusestep.Scores
    assert type(results["adam"]) is fusestep.ort.AdamOutputs
    for name, module in saved["modules"].items():
        torch.testing.assert_close(module(x, y), values[name])
    ids = y[:, None].clamp(min=-1)
    scores = fusestep.linear_log_probs(x, saved["head"], y, ids=ids, moments=True)
    torch.testing.assert_close(scores, values["scores"])


def test_the_records_of_0_3_keep_each_value_under_its_name():
    """A named tuple is pickled by position, so a field that moved would take another's value."""
    saved = load("losses_097a349")
    results = saved["results"]
    records = {"stats": results["plain"][1], "head": saved["head"], **results}
    for name, fields in saved["fields"].items():
        assert_same({field: getattr(records[name], field) for field in fields}, fields)
    assert type(saved["head"]) is fusestep.Head
    assert type(results["top k"]) is fusestep.TopK
    x, y = saved["arguments"]
    found = fusestep.divergence(x, results["top k"], beta=0.5, mask=y >= 0)
    torch.testing.assert_close(found, saved["divergence"])


def test_a_patched_model_of_0_1_is_still_patched():
    from tests.hf.models import batch, transformers

    if not hasattr(transformers.models.gemma2.modeling_gemma2, "Gemma2TextScaledWordEmbedding"):
        pytest.skip("the pickle names a class that this transformers does not have yet")
    saved = load("patched_model_9b6b733")
    outputs = saved["model"](**batch())
    assert outputs.logits is None
    torch.testing.assert_close(outputs.loss, saved["loss"])
    assert fusestep.hf.unpatch(saved["model"])(**batch()).logits is not None


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *((release, name) for release in RELEASES for name in ("new", "options")),
        ("097a349", "trained"),  # which our Trainer patched
    ],
)
def test_patched_models_keep_their_options(release, name):
    from tests.hf.models import batch, loss_and_grads

    pytest.importorskip("kernels", reason="the transformers that saved it named this package")
    saved = load(f"patched_models_{release}")[name]
    model = saved["model"]
    loss, grads = loss_and_grads(model, batch())
    torch.testing.assert_close((loss, grads["lm_head.weight"]), (saved["loss"], saved["head_grad"]))
    assert model(**batch()).logits is None
    if name == "options":
        assert saved["status"] == fusestep.hf.status(model)
        assert saved["counts"].total == saved["total"]
        with pytest.raises(RuntimeError, match="fusestep"):  # it is strict
            model(batch()["input_ids"])
    assert fusestep.hf.unpatch(model)(batch()["input_ids"]).logits is not None
    assert not model.base_model._forward_pre_hooks


def test_a_status_and_token_counts_of_0_3():
    pytest.importorskip("transformers")
    saved = load("hf_results_097a349")
    status, counts = saved["status"], saved["counts"]
    assert not status
    assert {**vars(status), **vars(counts), "accuracy": counts.accuracy} == saved["values"]


def test_a_parity_log_of_0_3_resumes_with_every_verdict(tmp_path, monkeypatch, capsys):
    if not importlib.util.find_spec("paddle"):
        pytest.skip("needs Paddle")
    saved = json.loads((RELEASED / "parity_log_097a349.json").read_text())
    monkeypatch.chdir(tmp_path)
    log = Path("log")
    log.mkdir()
    unpack({name: text.encode() for name, text in saved["files"].items()}, log)
    Path("configs.txt").write_text("\n".join(saved["configs"]))
    assert main(["parity", "configs.txt", "--log-dir", "log", *saved["options"], "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == saved["report"]
    # A line that ran again would have been added to the checkpoint.
    assert {path.name: path.read_text() for path in log.iterdir()} == saved["files"]
