import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch

import fusestep
from tests.helpers import torch_loss
from tests.hf.models import (
    FAMILIES,
    assert_same,
    batch,
    loss_and_grads,
    patched,
    tiny,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("error:fusestep")


@pytest.mark.parametrize("family", FAMILIES)
def test_families_match_without_logits(family, kernel_calls):
    stock = tiny(family)
    model = patched(stock, strict=True)
    assert fusestep.hf.status(model)
    assert_same(model, stock, batch())
    assert kernel_calls == [("cpu", "loss_forward"), ("cpu", "loss_backward")]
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


@pytest.mark.parametrize("family", ["granite", "bart", "bert"])
@pytest.mark.parametrize("training", [True, False])
def test_loss_options_apply_after_the_models_own_transform(family, training):
    stock, inputs = tiny(family).train(training), batch()
    options = {
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "logit_scale": 2.0,
        "softcap": 3.0,
        "weight": torch.rand(101),
    }
    logits, labels = stock(**inputs).logits, inputs["labels"]
    if family == "granite":
        logits, labels = logits[:, :-1], labels[:, 1:]
    expected = torch_loss(logits, labels, dim=-1, **options)
    torch.testing.assert_close(
        patched(stock, max_scratch_bytes=5000, **options)(**inputs).loss, expected
    )


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_another_ignore_index(family):
    stock, inputs = tiny(family), batch()
    other = inputs | {"labels": inputs["labels"].clamp(min=0)}
    torch.testing.assert_close(patched(stock, ignore_index=0)(**other).loss, stock(**inputs).loss)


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


def test_patching_on_the_meta_device_and_checkpointing():
    stock = tiny("gemma2")
    with torch.device("meta"):
        model = fusestep.hf.patch(type(stock)(stock.config))
    model.model, model.lm_head = copy.deepcopy((stock.model, stock.lm_head))
    model.gradient_checkpointing_enable()
    assert_same(model, stock, batch())


@pytest.mark.parametrize(
    ("family", "training"), [("gemma2", True), ("gemma2", False), ("bert", True)]
)
def test_compiles(family, training):
    """The graph breaks at `nn.CrossEntropyLoss`, which the compiler will not let us override."""
    torch.compiler.reset()
    model, eager = (patched(tiny(family).train(training), z_loss=0.1) for _ in range(2))
    is_whole = family == "gemma2" and torch.__version__ >= "2.13"
    options = {"backend": "aot_eager", "fullgraph": is_whole}
    if training:
        model.compile(**options)
    else:
        model.forward = torch.compile(model.forward, **options)
    assert_same(model, eager, batch())
    assert (model(**batch()).logits is None) == training


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_tokens_are_counted_without_logits(family, kernel_calls):
    stock, inputs = tiny(family), batch()
    guesses = stock(**inputs).logits.argmax(-1).roll(int(family == "llama"), 1)
    inputs["labels"][:, -2:] = guesses[:, -2:]
    live = inputs["labels"] != -100
    right = (guesses == inputs["labels"]).sum()
    model = patched(stock)
    with fusestep.hf.count_tokens(model) as counts:
        assert_same(model, stock, inputs)
        with fusestep.hf.count_tokens(model) as inner:
            assert model(**inputs).logits is None
            model.eval()(**inputs)
    model(**inputs)
    assert (counts.correct, counts.total, inner.total) == (
        3 * right,
        3 * live.sum(),
        2 * live.sum(),
    )
    assert counts.accuracy == pytest.approx(right / live.sum()) and right >= 6
    with pytest.raises(ValueError, match="not patched"), fusestep.hf.count_tokens(stock):
        pass


def test_the_forward_is_a_bound_method():
    stock, model = tiny(), patched(tiny())
    assert model.forward.__self__ is model
    assert model.forward.__name__ == model.forward.__func__.__name__ == "forward"
    assert inspect.signature(model.forward.__func__) == inspect.signature(type(stock).forward)
    other = patched(tiny(), z_loss=1.0)
    assert model.forward.__func__(other, **batch()).loss == other(**batch()).loss


@pytest.mark.parametrize("order", ["patch first", "prepare first", "both sides"])
def test_a_copy_of_a_prepared_model_has_its_own_weights(order):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare(tiny() if order == "prepare first" else patched(tiny()))
        if order != "patch first":
            fusestep.hf.patch(model)
        reference, inputs = copy.deepcopy(model), batch()
        before = reference(inputs["input_ids"]).logits, reference(**inputs).loss
        model.lm_head.weight.data.mul_(2)
        after = reference(inputs["input_ids"]).logits, reference(**inputs).loss
        torch.testing.assert_close(after, before, atol=0, rtol=0)
        assert model(**inputs).loss != before[1]
        assert reference(**inputs).logits is None
        if order == "patch first":
            assert accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**inputs).logits is None
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def test_a_call_keeps_nothing_alive():
    model, seen = patched(tiny("bert")), []
    model.cls.predictions.transform.register_forward_hook(
        lambda module, args, hidden: seen.append(weakref.ref(hidden))
    )
    gc.disable()
    try:
        model(**batch()).loss.backward()
        assert seen[0]() is None
    finally:
        gc.enable()
