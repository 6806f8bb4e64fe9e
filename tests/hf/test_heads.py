"""Adapted, wrapped and hooked heads: each fuses, or says why not."""

import pytest
import torch
import torch.nn.functional as F

import fusestep
from tests.helpers import torch_peak_bytes
from tests.hf.models import assert_same, batch, loss_and_grads, patched, tiny, with_lora

pytestmark = pytest.mark.filterwarnings("error:fusestep")


def with_two_adapters(model):
    model = with_lora(model, "lm_head")
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])
    return model


def with_device_hooks(model, **options):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(model, hooks.AlignDevicesHook("cpu", io_same_device=True))
    hooks.add_hook_to_module(model.lm_head, hooks.AlignDevicesHook("cpu", **options))
    return model


def with_weight_norm(model):
    torch.nn.utils.parametrizations.weight_norm(model.lm_head)
    return model


FUSED = {
    "LoRA elsewhere": lambda m: with_lora(m, "q_proj"),
    "LoRA": lambda m: with_lora(m, "lm_head", "q_proj", lora_alpha=5),
    "LoRA with a bias": lambda m: with_lora(m, "lm_head", lora_bias=True),
    "two adapters": with_two_adapters,
    "modules_to_save": lambda m: with_lora(m, "q_proj", modules_to_save=["lm_head"]),
    "tokens": lambda m: with_lora(m, "q_proj", trainable_token_indices={"lm_head": [3, 50]}),
    "device_map": with_device_hooks,
    "weight norm": with_weight_norm,
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("patch_first", [False, True])
def test_adapted_heads_fuse(name, patch_first):
    adapt = FUSED[name]
    model = adapt(patched(tiny("phi"))) if patch_first else fusestep.hf.patch(adapt(tiny("phi")))
    assert fusestep.hf.status(model)
    assert_same(model, adapt(tiny("phi")), batch())
    assert model(**batch()).logits is None


@pytest.mark.parametrize(
    ("dtype", "targets"), [(torch.float32, ["lm_head"]), (torch.bfloat16, [])], ids=str
)
def test_a_patched_model_takes_no_more_memory_than_stock(no_kept_buffers, dtype, targets):
    """With fewer tokens than features, a joined or widened head would outweigh stock's logits."""
    inputs = batch(4, 28)

    def peak(patches):
        model = tiny(hidden_size=256, vocab_size=32000, num_hidden_layers=1).to(dtype)
        model.get_input_embeddings().requires_grad_(False)
        model = with_lora(model, *targets) if targets else model
        model = (
            fusestep.hf.patch(model, strict=True, gemm_dtype=torch.float32) if patches else model
        )
        return torch_peak_bytes(lambda: model(**inputs).loss.backward())

    assert peak(patches=True) <= peak(patches=False)


def test_a_scaled_product_plus_another_keeps_both_scales():
    class TwoProducts(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * 0.3 + F.linear(x.flip(-1), self.weight, self.bias) * 1.7

    def build():
        model = tiny("phi")
        model.lm_head.__class__ = TwoProducts
        return model

    assert_same(fusestep.hf.patch(build(), strict=True), build(), batch())


def test_trainable_tokens_of_a_tied_head():
    def build():
        return with_lora(tiny("qwen3"), "q_proj", trainable_token_indices=[3, 50])

    assert_same(fusestep.hf.patch(build(), strict=True), build(), batch())


def test_lora_dropout_and_a_disabled_adapter():
    stock, model = (with_lora(tiny("gemma2"), "lm_head", lora_dropout=0.5) for _ in range(2))
    fusestep.hf.patch(model, strict=True)
    results = [(torch.manual_seed(0), loss_and_grads(m, batch()))[1] for m in (model, stock)]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    with model.disable_adapter():
        torch.testing.assert_close(model(**batch()).loss, tiny("gemma2")(**batch()).loss)


def test_float32_lora_on_a_bfloat16_head_is_as_accurate_as_stock():
    def grads(dtype, fused):
        model = with_lora(tiny().bfloat16(), "lm_head")
        model = model.double() if dtype is torch.float64 else model
        found = loss_and_grads(fusestep.hf.patch(model, strict=True) if fused else model, batch())
        return torch.cat([grad.flatten() for grad in found[1].values()])

    exact = grads(torch.float64, False)
    ours, stock = ((grads(torch.bfloat16, fused) - exact).norm() for fused in (True, False))
    assert ours < 1.25 * stock


def test_an_offloaded_head():
    stock, model = (with_device_hooks(tiny(), offload=True) for _ in range(2))
    assert model.lm_head.weight.is_meta
    assert_same(fusestep.hf.patch(model, strict=True), stock, batch())


def with_hook(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 2)
    return model


def with_wrapper(model):
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Softsign())
    return model


class Packed(torch.Tensor):
    pass


def with_packed_weight(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data.as_subclass(Packed))
    return model


UNFUSED = {
    "the head has a hook": with_hook,
    r"the head \(Sequential\) applies `softsign`": with_wrapper,
    r"the head \(Linear\) applies": lambda m: with_lora(m, "lm_head", use_dora=True),
    "the head's weight is a Packed": with_packed_weight,
}


@pytest.mark.parametrize("reason", UNFUSED)
@pytest.mark.parametrize("patch_first", [False, True])
def test_other_heads_fall_back_and_say_why_once(reason, patch_first):
    adapt = UNFUSED[reason]
    model = adapt(patched(tiny())) if patch_first else fusestep.hf.patch(adapt(tiny()))
    assert fusestep.hf.status(model).fused is False
    with pytest.warns(UserWarning, match=reason) as caught:
        for _ in range(2):
            assert_same(model, adapt(tiny()), batch())
    (message,) = [str(warning.message) for warning in caught if "fusestep" in str(warning.message)]
    assert fusestep.hf.status(model).reason in message
    assert model(**batch()).logits.shape == (3, 9, 101)

    with pytest.raises(RuntimeError, match=reason):
        if patch_first:
            adapt(patched(tiny(), strict=True))(**batch())
        fusestep.hf.patch(adapt(tiny()), strict=True)


def test_options_reach_a_models_own_loss_through_a_hooked_head():
    stock, model = tiny("bert"), patched(tiny("bert"), z_loss=0.1)
    expected, seen = model(**batch()).loss, []
    model.cls.register_forward_hook(lambda module, args, logits: seen.append(logits.shape))
    with pytest.warns(UserWarning, match="has a hook"):
        outputs = model(**batch())
    assert type(outputs.logits) is torch.Tensor and seen == [(3, 9, 101)]
    torch.testing.assert_close((outputs.loss, outputs.logits), (expected, stock(**batch()).logits))


def test_a_layer_of_the_head_may_be_as_wide_as_the_vocabulary():
    def build():
        model = tiny()
        layers = torch.nn.Linear(16, 101), torch.nn.GELU(), torch.nn.Linear(101, 101)
        model.lm_head = torch.nn.Sequential(*layers)
        return model

    assert_same(patched(build(), strict=True), build(), batch())


def test_a_new_float32_adapter_on_a_float16_head_keeps_its_small_gradient():
    def gradient(dtype, change):
        model = with_lora(tiny().half().to(dtype), "lm_head")
        head = model.base_model.model.lm_head
        head.lora_B.default.weight.data.mul_(1e-5)
        change(model)(**batch(24)).loss.backward()
        return head.lora_A.default.weight.grad.double()

    exact = gradient(torch.float64, lambda model: model)
    found = gradient(torch.float16, lambda model: fusestep.hf.patch(model, strict=True))
    assert (found - exact).norm() < 0.02 * exact.norm()
