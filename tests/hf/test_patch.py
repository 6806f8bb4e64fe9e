import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F

import fusestep
from tests.helpers import torch_loss
from tests.hf.models import FAMILIES, batch, loss_and_grads, tiny, transformers

pytestmark = pytest.mark.filterwarnings("error:fusestep")


def patched(model, **options):
    return fusestep.hf.patch(copy.deepcopy(model), **options)


def assert_same(a, b, inputs):
    torch.testing.assert_close(
        loss_and_grads(a, inputs), loss_and_grads(b, inputs), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_families_match_without_logits(family):
    stock = tiny(family)
    model = patched(stock)
    assert_same(model, stock, batch())
    assert model(**batch()).logits is None


def test_shift_labels_and_tuples():
    stock, inputs = tiny("cohere"), batch()
    model = patched(stock)
    assert_same(
        model, stock, inputs | {"shift_labels": inputs["labels"].flip(1), "num_items_in_batch": 7}
    )
    loss, logits, *_ = model(**inputs, return_dict=False)
    assert logits is None
    torch.testing.assert_close(loss, stock(**inputs).loss)


def test_micro_batches_with_a_token_count_equal_one_batch():
    model, inputs = patched(tiny()), batch(2, 10)
    inputs["labels"][0, :-1], inputs["labels"][1] = -100, inputs["input_ids"][1]  # 1 and 9 labels
    loss, grads = loss_and_grads(model, inputs)
    (a, a_grads), (b, b_grads) = (
        loss_and_grads(
            model,
            {k: v[[row]] for k, v in inputs.items()} | {"num_items_in_batch": torch.tensor(10)},
        )
        for row in range(2)
    )
    torch.testing.assert_close((a + b, {k: a_grads[k] + b_grads[k] for k in grads}), (loss, grads))


@pytest.mark.parametrize("training", [True, False])
def test_loss_options_apply_after_the_models_own_transform(training):
    stock, inputs = tiny("granite").train(training), batch()
    options = {
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "logit_scale": 2.0,
        "softcap": 3.0,
        "weight": torch.rand(101),
    }
    expected = torch_loss(
        stock(**inputs).logits[:, :-1], inputs["labels"][:, 1:], dim=-1, **options
    )
    torch.testing.assert_close(
        patched(stock, max_scratch_bytes=5000, **options)(**inputs).loss, expected
    )


def test_gemm_dtype_applies_in_training_and_is_harmless_in_evaluation():
    stock, inputs = tiny(), batch()
    model, expected = patched(stock, gemm_dtype=torch.float64), stock(**inputs).loss
    loss = model(**inputs).loss
    assert loss.dtype is torch.float64
    torch.testing.assert_close(loss.float(), expected)
    torch.testing.assert_close(model.eval()(**inputs).loss, expected)


def test_other_calls_get_real_logits():
    stock, inputs = tiny("gemma2"), batch()
    model, tokens = patched(stock), inputs["input_ids"]
    assert torch.equal(model(tokens).logits, stock(tokens).logits)
    a, b = model.eval()(**inputs), stock.eval()(**inputs)
    torch.testing.assert_close((a.loss, a.logits), (b.loss, b.logits))
    assert torch.equal(*(m.generate(tokens, max_new_tokens=4) for m in (model, stock)))


def test_copying_saving_and_unpatching(tmp_path):
    stock, inputs = tiny(), batch()
    model = fusestep.hf.patch(patched(stock, z_loss=1.0))  # the second patch drops the option
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(clone, stock, inputs)
        assert clone(**inputs).logits is None
    assert all(p.grad is None for p in model.parameters())
    model.save_pretrained(tmp_path)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), stock, inputs)
    assert fusestep.hf.unpatch(model)(**inputs).logits is not None
    assert not {"forward", "_loss_function"} & (vars(model).keys() | vars(model.lm_head).keys())


def test_a_failed_call_leaves_the_head_as_it_was():
    model, inputs = patched(tiny()), batch()
    with pytest.raises(IndexError, match="label 500"):
        model(inputs["input_ids"], labels=torch.full((3, 9), 500))
    assert model(inputs["input_ids"]).logits.shape == (3, 9, 101)


def with_lora(model, *targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, target_modules=list(targets), init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


def with_hook(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 2)
    return model


def with_wrapper(model):
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Softsign())
    return model


def test_lora_elsewhere_is_fused():
    model = fusestep.hf.patch(with_lora(tiny(), "q_proj"))
    assert_same(model, with_lora(tiny(), "q_proj"), batch())
    assert model(**batch()).logits is None


@pytest.mark.parametrize("adapt", [lambda m: with_lora(m, "lm_head"), with_hook, with_wrapper])
@pytest.mark.parametrize("patch_first", [False, True])
def test_an_adapted_head_falls_back_and_says_so_once(adapt, patch_first):
    model = adapt(patched(tiny())) if patch_first else fusestep.hf.patch(adapt(tiny()))
    with pytest.warns(UserWarning, match="real logits") as caught:
        for _ in range(2):
            assert_same(model, adapt(tiny()), batch())
    assert sum("fusestep" in str(warning.message) for warning in caught) == 1


class Custom(transformers.LlamaForCausalLM):
    after_head = staticmethod(lambda model, logits: logits)
    after_loss = staticmethod(lambda loss, logits: loss)

    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.after_head(self, self.lm_head(self.model(input_ids).last_hidden_state))
        loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return transformers.modeling_outputs.CausalLMOutput(self.after_loss(loss, logits), logits)


@pytest.mark.parametrize(
    "change",
    [
        {"after_head": lambda model, z: z.clamp(-3, 3)},
        {"after_head": lambda model, z: z.index_fill(-1, torch.tensor([2]), -1e9)},
        {"after_head": lambda model, z: z * model.temperature},
        {"after_head": lambda model, z: z.mul_(2)},
        {"after_loss": lambda loss, z: loss + z.logsumexp(-1).square().mean()},
    ],
)
def test_unknown_transforms_fall_back(change):
    stock = Custom(tiny().config)
    stock.temperature = torch.nn.Parameter(torch.ones(()))
    vars(stock).update(change)
    with pytest.warns(UserWarning, match="between its head and its loss"):
        assert_same(patched(stock), stock, batch())


def test_models_that_cannot_be_patched():
    class OwnLoss(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            return (F.cross_entropy(self.lm_head(self.model(input_ids)[0]).mT, labels),)

    with pytest.warns(UserWarning, match="in its own way"):
        patched(OwnLoss(tiny().config))
    with pytest.raises(ValueError, match="cannot be applied"):
        patched(OwnLoss(tiny().config), z_loss=0.1)
    with pytest.raises(TypeError, match="expected a transformers causal"):
        patched(transformers.LlamaForSequenceClassification(tiny().config))
    with pytest.raises(TypeError, match="reduction"):
        patched(tiny(), reduction="none")
    with pytest.raises(ValueError, match="z_loss is -1"):
        patched(tiny(), z_loss=-1)


def test_patching_on_the_meta_device_and_checkpointing():
    stock = tiny("gemma2")
    with torch.device("meta"):
        model = fusestep.hf.patch(type(stock)(stock.config))
    model.model, model.lm_head = copy.deepcopy((stock.model, stock.lm_head))
    model.gradient_checkpointing_enable()
    assert_same(model, stock, batch())


def test_under_torch_compile():
    stock = tiny("gemma2")
    model = patched(stock)
    model.compile(backend="aot_eager")
    assert_same(model, stock, batch())
    assert model(**batch()).logits is None
