"""Whatever a model does after its head, the patched one gives its numbers and tells the truth."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusestep
from tests.hf.models import assert_same, batch, patched, tiny, transformers


class Custom(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        loss = self.tail(self, logits, labels)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def custom(tail):
    torch.manual_seed(0)
    model = Custom(tiny().config).train()
    model.lm_head.weight.data.normal_(0, 0.7)
    model.offsets = torch.nn.Parameter(torch.randn(1, 101))
    model.tail = tail
    return model


def flat(z, y, **options):
    return F.cross_entropy(z.reshape(-1, z.size(-1)), y.reshape(-1), **options)


def standard(model, z, y):
    return model.loss_function(z, y, 101)


def added_in_place(model, z, y):
    z += model.offsets
    return flat(z, y)


FUSED = {
    "shifted": lambda m, z, y: flat(z[..., :-1, :].contiguous(), y[:, 1:]),
    "one row": lambda m, z, y: F.cross_entropy(z[1], y[1]),
    "one token": lambda m, z, y: F.cross_entropy(z[1, -1], y[1, -1]),
    "masked": lambda m, z, y: F.cross_entropy(z[KEPT], y[KEPT]),
    "picked": lambda m, z, y: flat(z[:, PICKS, None], y[:, PICKS]),
    "classes on axis 1": lambda m, z, y: F.cross_entropy(z.transpose(1, 2), y),
    "permuted": lambda m, z, y: F.cross_entropy(z.permute(1, 2, 0), y.T),
    "flattened": lambda m, z, y: F.cross_entropy(z.float().flatten(end_dim=1), y.flatten()),
    "fewer classes": lambda m, z, y: flat((z + m.offsets)[..., 1:100], y.clamp(max=98)),
    "bias after a scale": lambda m, z, y: flat(m.offsets + z * -0.5, y),
    "bias in place": added_in_place,
    "softcap": lambda m, z, y: standard(m, -3 * (z / 2).tanh() * 0.5, y),
    "sum of two": lambda m, z, y: flat(z[:, 1:] + z[:, :-1] * 0.3, y[:, 1:]),
    "its own options": lambda m, z, y: flat(z, y, weight=WEIGHTS, label_smoothing=0.2),
    "summed": lambda m, z, y: flat(z, y.clamp(min=0), ignore_index=0, reduction="sum") / 7,
    "unreduced": lambda m, z, y: (F.cross_entropy(z.mT, y, reduction="none") * WEIGHTS[:9]).mean(),
    "log_softmax": lambda m, z, y: F.nll_loss(z.view(-1, 101).log_softmax(-1), y.flatten()),
    "two losses": lambda m, z, y: flat(z, y) + 0.5 * flat(z[:, :-1], y[:, 1:]),
}
KEPT, PICKS, WEIGHTS = (
    torch.arange(27).view(3, 9) % 4 > 0,
    torch.tensor([8, 2, 8]),
    torch.linspace(0.5, 2, 101),
)


@pytest.mark.filterwarnings("error:fusestep")
@pytest.mark.parametrize("name", FUSED)
def test_what_is_still_a_product_fuses(name):
    stock = custom(FUSED[name])
    model = patched(stock)
    assert_same(model, stock, batch())
    assert model(**batch()).logits is None
    assert fusestep.hf.status(model)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def changed_under_a_view(model, z, y):
    rows, halved = z.view(-1, 101), z / 2
    z += model.offsets
    return flat(rows, y) + flat(halved, y)


def assigned(model, z, y):
    z[..., 2] = -30.0
    return flat(z, y)


def read_without_grad(model, z, y):
    with torch.no_grad():
        model.guesses = z.argmax(-1)
    return flat(z, y)


UNFUSED = {
    "`clamp`": lambda m, z, y: standard(m, z.clamp(-3, 3), y),
    "`mul_`": lambda m, z, y: flat(z.mul_(2), y),
    "`mul`": lambda m, z, y: flat(z * m.offsets, y),
    "`add`": lambda m, z, y: flat(z.tanh() + m.offsets, y),
    "`tanh`": lambda m, z, y: flat(z.tanh().tanh(), y),
    "`rsub`": lambda m, z, y: flat(1 - z, y),
    "`add_`": changed_under_a_view,
    "`setitem`": assigned,
    "`argmax`": read_without_grad,
    "`cat`": lambda m, z, y: flat(torch.cat([z, z * 2], -1), y),
    "`view`": lambda m, z, y: flat(z.view(3, 3, 303), y[:, -3:]),
    "`getitem`": lambda m, z, y: flat(z[..., torch.arange(101).flip(0)], y),
    "`logsumexp`": lambda m, z, y: standard(m, z, y) + z.logsumexp(-1).square().mean(),
    "custom autograd function": lambda m, z, y: standard(m, Doubled.apply(z), y),
    "autograd function": lambda m, z, y: standard(
        m, checkpoint(torch.sin, z, use_reentrant=True), y
    ),
}


@pytest.mark.parametrize("reason", UNFUSED)
@pytest.mark.parametrize("foreseen", [True, False])
def test_anything_else_gets_real_logits(reason, foreseen):
    stock = custom(UNFUSED[reason])
    model = patched(stock if foreseen else custom(FUSED["shifted"]))
    model.tail = stock.tail
    if "autograd" in reason and not foreseen:  # its gradient would be lost
        with pytest.raises(RuntimeError, match="custom autograd function"):
            model(**batch())
        return
    with pytest.warns(UserWarning, match=reason):
        assert_same(model, stock, batch())
    logits = model(**batch()).logits
    assert type(logits) is torch.Tensor and torch.equal(logits, stock(**batch()).logits)
    assert reason in fusestep.hf.status(model).reason


@pytest.mark.filterwarnings("ignore:fusestep")
@pytest.mark.parametrize("foreseen", [True, False])
def test_options_apply_to_real_logits_too(foreseen):
    stock = custom(lambda m, z, y: flat(z.clamp(-3, 3).sin(), y, label_smoothing=0.3))
    model = patched(custom(FUSED["shifted"]), label_smoothing=0.3)
    model.tail = lambda m, z, y: flat(z.clamp(-3, 3).sin(), y)
    assert_same(
        fusestep.hf.patch(model, label_smoothing=0.3) if foreseen else model, stock, batch()
    )


def test_a_second_softcap_needs_real_logits():
    stock = custom(lambda m, z, y: flat(2 * (z.tanh() * 3 / 2).tanh(), y))
    with pytest.warns(UserWarning, match="`softcap`"):
        assert_same(
            patched(custom(lambda m, z, y: flat(z.tanh() * 3, y)), softcap=2.0), stock, batch()
        )


@pytest.mark.filterwarnings("ignore:fusestep")
def test_late_logits_are_computed_under_the_heads_autocast():
    def tail(model, z, y):
        with torch.autocast("cpu", enabled=False):
            assert z.dtype is torch.bfloat16
            return flat(z.float().sin(), y)

    stock, model = custom(tail), patched(custom(FUSED["shifted"]))
    model.tail = tail
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(**batch()).logits, stock(**batch()).logits)


def test_a_loss_that_is_no_cross_entropy_takes_no_options():
    stock = custom(lambda m, z, y: z.square().mean())
    with pytest.warns(UserWarning, match="in its own way"):
        model = patched(stock)
    assert_same(model, stock, batch())
    assert "`square`" in fusestep.hf.status(model).reason
    with pytest.raises(ValueError, match=r"\['z_loss'\] cannot be applied"):
        patched(stock, z_loss=0.1)
    model = patched(custom(FUSED["shifted"]), z_loss=0.1)
    model.tail = stock.tail
    with pytest.raises(RuntimeError, match="neither apply options"):
        model(**batch())


def test_a_failed_rehearsal_is_admitted():
    model = patched(custom(lambda m, z, y: flat(z, y) * float(m.offsets[0, 0])))
    status = fusestep.hf.status(model)
    assert status.fused is None and "meta tensors" in status.reason
    assert model(**batch()).logits is None
    assert fusestep.hf.status(model).fused is True


def test_what_cannot_be_patched():
    classifier = transformers.LlamaForSequenceClassification(tiny().config)
    with pytest.raises(TypeError, match="has a vocabulary head"):
        patched(classifier)
    with pytest.raises(TypeError, match="reduction"):
        patched(tiny(), reduction="none")
    with pytest.raises(ValueError, match="z_loss is -1"):
        patched(tiny(), z_loss=-1)
    assert "vocabulary head" in fusestep.hf.status(classifier).reason
    assert not (status := fusestep.hf.status(tiny())) and "not patched" in status.reason
