"""`patch_trl` itself, and its stand-ins against TRL's own functions."""

import copy
import math
import pickle
import warnings

import pytest
import torch

import fusestep
from tests.hf.models import batch, tiny

trl = pytest.importorskip("trl")
trl_losses = pytest.importorskip("fusestep.hf.trl.losses")
utils = pytest.importorskip("trl.trainer.utils")
distillation_trainer = pytest.importorskip("trl.trainer.distillation_trainer")

STOCK = utils._ChunkedLogProbFunction, distillation_trainer.ChunkedDivergenceFunction


@pytest.fixture(autouse=True)
def _unpatched_afterwards():
    yield
    fusestep.hf.unpatch_trl()


def in_use():
    return utils._ChunkedLogProbFunction, distillation_trainer.ChunkedDivergenceFunction


def test_calling_either_twice_is_harmless():
    before = [dict(vars(module)) for module in (utils, distillation_trainer)]
    fusestep.hf.patch_trl()
    patched = in_use()
    fusestep.hf.patch_trl()
    assert in_use() == patched and not set(patched) & set(STOCK)
    for _ in range(2):
        fusestep.hf.unpatch_trl()
        assert [vars(module) for module in (utils, distillation_trainer)] == before


class OtherArguments(torch.autograd.Function):
    @staticmethod
    def forward(ctx, student, teacher):
        raise AssertionError("it is refused before it is run")


class OtherResults(STOCK[1]):
    @classmethod
    def apply(cls, *arguments):
        divergence, entropy = STOCK[1].apply(*arguments)
        return divergence * arguments[7] ** 2, entropy


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (trl, "__version__", "0.29.1", "TRL 0.29.1, .* only 1.17 to 1.20"),
        (trl, "__version__", "1.21.0.dev0", "allow_untested"),
        (distillation_trainer, "ChunkedDivergenceFunction", OtherArguments, "takes .'student'"),
        (distillation_trainer, "ChunkedDivergenceFunction", OtherResults, "gives other results"),
        (distillation_trainer, "ChunkedDivergenceFunction", None, "is not as expected"),
    ],
)
def test_an_unknown_trl_is_refused_and_left_alone(monkeypatch, owner, name, value, message):
    monkeypatch.setattr(owner, name, value)
    before = in_use()
    with pytest.raises(RuntimeError, match=message):
        fusestep.hf.patch_trl()
    assert in_use() == before


def test_a_newer_trl_may_be_tried(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.21.0")
    fusestep.hf.patch_trl(allow_untested=True)
    assert in_use() != STOCK


def results(function, leaves, *others):
    leaves = [leaf.clone().requires_grad_() for leaf in leaves]
    outputs, generator = function.apply(*leaves, *others), torch.Generator()
    used = [o for o in outputs if o is not None and o.requires_grad]
    upstreams = [torch.randn(o.shape, generator=generator) for o in used]
    flags = [o is not None and o.requires_grad for o in outputs]
    return flags, outputs, torch.autograd.grad(used, leaves, upstreams)


def student():
    return torch.randn(9, 6), torch.randn(1031, 6), torch.randn(1031)


@pytest.mark.parametrize(
    "outputs", [("log_probs",), ("entropy", "is_top1"), trl_losses.OPTIONAL_OUTPUTS]
)
@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("scored", [False, True])
def test_every_argument_of_the_log_probs(outputs, truncated, scored, kernel_calls):
    leaves, support = student(), torch.randint(1031, (9, 8))
    support[:, 3], support[::2, 5:] = support[:, 2], -1
    support[:3, 0] = torch.nn.functional.linear(*leaves)[:3].argmax(1)
    ids = (support if truncated else None, support[:, [0, 2, 3, 7]] if scored else None)
    others = (support[:, 0], 0.7, 500, 25.0, 0.8, outputs, *ids)
    fusestep.hf.patch_trl()
    kernel_calls.clear()
    found, expected = (results(f, leaves, *others) for f in (in_use()[0], STOCK[0]))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert set(kernel_calls) == {("cpu", "loss_forward"), ("cpu", "loss_backward")}


def test_a_confident_sample_from_a_truncated_support():
    x, head = torch.ones(1, 1, requires_grad=True), torch.tensor([[20.0], [0.0], [40.0]])
    support, miss = torch.tensor([[0, 1]]), 1 / (1 + math.exp(20))
    fusestep.hf.patch_trl()
    outputs = in_use()[0].apply(
        x, head, None, support[:, 0], 1.0, 9, None, 1.0, (), support, support
    )
    for value in (outputs[0][0], outputs[5][0, 0]):
        (grad,) = torch.autograd.grad(value, x, retain_graph=True)
        assert [value.item(), grad.item()] == pytest.approx([-miss, 20 * miss], rel=1e-5, abs=0)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_every_argument_of_the_divergence(beta):
    others = (
        torch.randn(9, 4),
        torch.randn(1031, 4),
        torch.randn(1031),
        beta,
        1.7,
        0.8,
        5.0,
        1.3,
        7.0,
    )
    fusestep.hf.patch_trl()
    leaves = student()
    found, expected = (results(f, leaves, *others) for f in (in_use()[1], STOCK[1]))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("reduction", ["batchmean", "sum", "mean", "none"])
@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("count", [None, 7])
def test_every_argument_of_gkds_loss(reduction, labelled, count):
    trainer = pytest.importorskip("trl.experimental.gkd").GKDTrainer
    labels = torch.tensor([[-100, 1, 2], [-100, -100, 3]]) if labelled else None
    arguments = (*torch.randn(2, 2, 3, 1031), labels, 0.3, 1.7, reduction, count)
    expected = trainer.generalized_jsd_loss(*arguments)
    fusestep.hf.patch_trl()
    torch.testing.assert_close(trainer.generalized_jsd_loss(*arguments), expected)


def test_under_zero_3_trls_own_function_runs_and_says_so(kernel_calls):
    fusestep.hf.patch_trl()
    kernel_calls.clear()
    x, head, _ = student()
    head.ds_id = 0
    with pytest.warns(UserWarning, match="ZeRO-3"):
        log_prob = in_use()[0].apply(x, head, None, torch.zeros(9).long(), 1.0, 500)[0]
    torch.testing.assert_close(log_prob, (x @ head.T).log_softmax(1)[:, 0])
    assert not kernel_calls


def test_masked_rows_never_reach_the_gemms(monkeypatch):
    rows, function = [], trl_losses.linear_log_probs
    monkeypatch.setattr(
        trl_losses,
        "linear_log_probs",
        lambda x, *a, **k: rows.append(len(x)) or function(x, *a, **k),
    )
    model, inputs = tiny(), batch()
    utils.add_fused_lm_head(model)
    fusestep.hf.patch_trl()
    model(**inputs, fused_lm_head=True)
    assert rows[-1] == (inputs["labels"][:, 1:] != -100).sum()
    inputs["labels"].fill_(-100)
    loss = model(**inputs, fused_lm_head=True).loss
    loss.backward()
    assert loss == 0 and not model.lm_head.weight.grad.any()


@pytest.mark.parametrize("order", ["patch first", "TRL first", "copied", "pickled"])
def test_options_that_trl_bypasses_are_reported_once(order):
    model = tiny() if order == "TRL first" else fusestep.hf.patch(tiny(), z_loss=0.1)
    model = copy.deepcopy(model) if order == "copied" else model
    model = pickle.loads(pickle.dumps(model)) if order == "pickled" else model
    utils.add_fused_lm_head(model)
    if order == "TRL first":
        fusestep.hf.patch(model, z_loss=0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(**batch())
        model.generate(batch()["input_ids"], max_new_tokens=1)
        assert not [w for w in caught if "fusestep" in str(w.message)]
        for _ in range(2):
            model(**batch(), fused_lm_head=True)
    (message,) = [str(w.message) for w in caught if "fusestep" in str(w.message)]
    assert "['z_loss'] of hf.patch have no effect" in message


def test_unpatching_leaves_no_hook():
    model = fusestep.hf.patch(fusestep.hf.patch(tiny(), z_loss=0.1), z_loss=0.2)
    assert len(model.model._forward_pre_hooks) == 1
    assert not fusestep.hf.unpatch(model).model._forward_pre_hooks


def test_it_patches_once_zero_3_arguments_exist(monkeypatch):
    from transformers.integrations import deepspeed

    monkeypatch.setattr(deepspeed, "is_deepspeed_zero3_enabled", lambda: True)
    fusestep.hf.patch_trl()
    assert not set(in_use()) & set(STOCK) and deepspeed.is_deepspeed_zero3_enabled()
