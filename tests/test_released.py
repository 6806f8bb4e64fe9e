"""What releases pickled and saved: 9b6b733 is 0.1, and e4715bf is 0.2.

The files in released/ must never be written again. Each optimizer there has taken three steps.
"""

from pathlib import Path

import pytest
import torch

import fusestep
from tests.optim.test_checkpoints import MODES, assert_same, build, params_of, train


def load(name, weights_only=False):
    return torch.load(Path(__file__).parent / "released" / f"{name}.pt", weights_only=weights_only)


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


STORED = load("optimizer_values_e4715bf", weights_only=True)


@pytest.mark.parametrize("mode", STORED)
@pytest.mark.parametrize("route", ["pickle", "checkpoint"])
def test_optimizers_of_0_2_hold_the_values_stored_beside_them(route, mode):
    stored, kind = STORED[mode], fusestep.Adam if mode == "Adam" else fusestep.AdamW
    if route == "pickle":
        optimizer = load("optimizers_e4715bf")[mode]
        assert type(optimizer) is kind
        assert_same(optimizer.grad_norm, stored["grad_norm"])
    else:
        optimizer = kind([{"params": [param.clone()]} for param in stored["params"]])
        optimizer.load_state_dict(stored["checkpoint"])
    assert_same(params_of(optimizer), stored["params"])
    assert_same(meaning(optimizer), stored["meaning"])
    assert_same(optimizer.state_dict()["state"], stored["checkpoint"]["state"])
    assert optimizer.state_dict()["param_groups"] == stored["checkpoint"]["param_groups"]
    # Other noise may round each value the other way.
    rounds = "bfloat16" in mode or "stochastic" in mode
    share = 0.08 if "8bit" in mode else 0.01 if rounds else 1e-6
    assert_near(meaning(train(optimizer, [3])), stored["next"], share)


def test_loss_modules_and_stats_of_0_1():
    saved = load("losses_9b6b733")
    found = {name: module(*saved["arguments"]) for name, module in saved["modules"].items()}
    torch.testing.assert_close(found, saved["results"])
    assert type(saved["modules"]["linear"]) is fusestep.LinearCrossEntropyLoss
    assert type(saved["results"]["linear"][1]) is fusestep.LossStats


def test_loss_modules_and_results_of_0_2():
    saved = load("losses_e4715bf")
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


def test_a_patched_model_of_0_1_is_still_patched():
    from tests.hf.models import batch, transformers

    if not hasattr(transformers.models.gemma2.modeling_gemma2, "Gemma2TextScaledWordEmbedding"):
        pytest.skip("the pickle names a class that this transformers does not have yet")
    saved = load("patched_model_9b6b733")
    outputs = saved["model"](**batch())
    assert outputs.logits is None
    torch.testing.assert_close(outputs.loss, saved["loss"])
    assert fusestep.hf.unpatch(saved["model"])(**batch()).logits is not None


@pytest.mark.parametrize("name", ["new", "options"])
def test_patched_models_of_0_2_keep_their_options(name):
    from tests.hf.models import batch, loss_and_grads

    pytest.importorskip("kernels", reason="the transformers that saved it named this package")
    saved = load("patched_models_e4715bf")[name]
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
