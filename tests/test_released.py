"""Objects that release 9b6b733 pickled. The files in released/ must never be written again."""

from pathlib import Path

import pytest
import torch

import fusestep
from tests.optim.test_checkpoints import MODES, assert_same, build, contents, train


def load(name):
    return torch.load(Path(__file__).parent / "released" / f"{name}_9b6b733.pt", weights_only=False)


@pytest.mark.parametrize("mode", [*MODES, "Adam"])
def test_optimizers_resume(mode):
    """Each was pickled after three steps."""
    loaded = load("optimizers")[mode]
    assert type(loaded) is (fusestep.Adam if mode == "Adam" else fusestep.AdamW)
    assert not loaded.step_skipped
    if mode == "master":
        squares = sum(((torch.arange(n) * 7 % 11 - 6.0) ** 2).sum() for n in (6, 35))
        torch.testing.assert_close(loaded.grad_norm, squares.sqrt())
    params = [group["params"][0] for group in loaded.param_groups]
    rebuilt = build(params[0].dtype, type(loaded))
    rebuilt.load_state_dict(loaded.state_dict())
    for param, group in zip(params, rebuilt.param_groups, strict=True):
        group["params"][0].data.copy_(param)
    assert_same(contents(train(loaded, [3, 4])), contents(train(rebuilt, [3, 4])))
    assert all(state["step"] == 5 for state in loaded.state.values())


def test_loss_modules_and_their_stats():
    saved = load("losses")
    found = {name: module(*saved["arguments"]) for name, module in saved["modules"].items()}
    torch.testing.assert_close(found, saved["results"])
    assert type(saved["modules"]["linear"]) is fusestep.LinearCrossEntropyLoss
    assert type(saved["results"]["linear"][1]) is fusestep.LossStats


def test_a_patched_model_is_still_patched():
    from tests.hf.models import batch, transformers

    if not hasattr(transformers.models.gemma2.modeling_gemma2, "Gemma2TextScaledWordEmbedding"):
        pytest.skip("the pickle names a class that this transformers does not have yet")
    saved = load("patched_model")
    outputs = saved["model"](**batch())
    assert outputs.logits is None
    torch.testing.assert_close(outputs.loss, saved["loss"])
    assert fusestep.hf.unpatch(saved["model"])(**batch()).logits is not None
