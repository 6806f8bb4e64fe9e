"""Code of the user's, or of other libraries, gets what it would get from stock transformers."""

import copy
import functools
import types

import pytest
import torch

import fusestep
from tests.hf.models import (
    assert_same,
    batch,
    loss_and_grads,
    patched,
    tiny,
    transformers,
    with_lora,
)
from tests.hf.test_trainer import results, trainer

accelerate = pytest.importorskip("accelerate")
SHORT = {"max_steps": 2, "eval_strategy": "no", "save_strategy": "no"}
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def trained(kind, model, folder, extras=None, **changes):
    run = trainer(kind, model, folder, None, extras, **SHORT | changes)
    run.train()
    return run


class Editing(transformers.TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))
        model.lm_head.weight.grad *= 5


def test_a_callback_sees_and_edits_the_clipped_gradients(tmp_path):
    callbacks = Editing(), Editing()
    stock, ours = (
        trained(library.Trainer, tiny(), tmp_path, {"callbacks": [callback]})
        for library, callback in zip((transformers, fusestep.hf), callbacks, strict=True)
    )
    assert callbacks[1].norms == pytest.approx([0.5, 0.5], rel=1e-4)
    torch.testing.assert_close(results(ours), results(stock), **CLOSE)


def test_a_step_that_is_not_finite_is_skipped(tmp_path):
    model = tiny()
    model.model.norm.weight.register_hook(lambda grad: grad * torch.inf)
    run = trained(fusestep.hf.Trainer, model, tmp_path)
    assert run.optimizer.optimizer.step_skipped
    torch.testing.assert_close(model.state_dict(), tiny().state_dict(), atol=0, rtol=0)


def reading(base):
    class Reading(base):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            loss, outputs = super().compute_loss(model, inputs, True, **kwargs)
            if isinstance(outputs.logits, torch.Tensor):
                loss = loss + outputs.logits[:, -1].square().mean()
            return loss

    return Reading


def test_a_compute_loss_that_may_read_the_logits_gets_real_ones_and_one_warning(tmp_path):
    with pytest.warns(UserWarning, match="may read the logits") as caught:
        ours = trained(reading(fusestep.hf.Trainer), tiny(), tmp_path)
    assert sum("fusestep" in str(warning.message) for warning in caught) == 1
    stock = trained(reading(transformers.Trainer), tiny(), tmp_path)
    torch.testing.assert_close(results(ours), results(stock), **CLOSE)


@pytest.mark.filterwarnings("error:fusestep")
def test_a_compute_loss_that_only_calls_its_base_stays_fused(tmp_path):
    class Scaling(fusestep.hf.Trainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    try:
        for model in (tiny(), with_lora(tiny(), "q_proj")):
            assert fusestep.hf.status(trained(Scaling, model, tmp_path, bf16=True).model)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_hook_on_the_model_gets_real_logits_from_a_trainer(tmp_path):
    model = tiny()
    shapes = []
    model.register_forward_hook(lambda module, inputs, outputs: shapes.append(outputs.logits.shape))
    with pytest.warns(UserWarning, match="a hook on the LlamaForCausalLM may read"):
        trained(fusestep.hf.Trainer, model, tmp_path, max_steps=1)
    assert shapes == [(2, 9, 101)] * 3


@pytest.mark.parametrize("place", ["the model", "the adapter", "a hook on the tuner"])
def test_a_wrapper_anywhere_around_the_model_gets_real_logits(tmp_path, place):
    model = tiny() if place == "the model" else with_lora(tiny(), "q_proj")
    run = trainer(fusestep.hf.Trainer, model, tmp_path, **SHORT)
    seen = []
    forward = model.forward

    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        seen.append(forward(*args, **kwargs))
        return seen[-1]

    if place == "a hook on the tuner":
        model.base_model.register_forward_hook(lambda module, inputs, outputs: seen.append(outputs))
    else:
        model.forward = wrapper
    with pytest.warns(UserWarning, match="may read the logits"):
        run.train()
    assert [outputs.logits.shape for outputs in seen] == [(2, 9, 101)] * 6


def test_a_trainers_own_patch_hides_no_logits_from_later_code(tmp_path):
    model = trained(fusestep.hf.Trainer, tiny(), tmp_path).model
    with pytest.warns(UserWarning, match="code outside the trainer"):
        assert model.train()(**batch()).logits.shape == (3, 9, 101)
    with fusestep.hf.loss_only(model):
        assert model(**batch()).logits is None


def test_context_aware_prompt_tuning_gets_real_logits(tmp_path):
    peft = pytest.importorskip("peft")

    def model():
        tokens = {"cpt_token_ids": [4, 5], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 4]}
        return peft.get_peft_model(tiny(), peft.CPTConfig(task_type="CAUSAL_LM", **tokens))

    with pytest.warns(UserWarning, match="CPT computes its loss from the logits"):
        ours = trained(fusestep.hf.Trainer, model(), tmp_path)
    stock = trained(transformers.Trainer, model(), tmp_path)
    torch.testing.assert_close(results(ours), results(stock), **CLOSE)


@pytest.mark.parametrize("place", ["fixed_cross_entropy", "LOSS_MAPPING"])
def test_a_replacement_of_the_models_own_loss_runs(monkeypatch, place):
    module = transformers.loss.loss_utils
    plain = loss_and_grads(tiny(), batch())[0]

    def smoothed(logits, labels, *args, **kwargs):
        logits = logits.reshape(-1, logits.shape[-1])
        return torch.nn.functional.cross_entropy(logits, labels.flatten(), label_smoothing=0.4) / 2

    if place == "LOSS_MAPPING":
        monkeypatch.setitem(module.LOSS_MAPPING, "ForCausalLM", smoothed)
    else:
        monkeypatch.setattr(module, place, smoothed)
    ours = patched(tiny(), strict=True)
    assert_same(ours, tiny(), batch())
    assert loss_and_grads(ours, batch())[0] < 0.7 * plain


def test_a_forward_that_replaces_ours_is_noticed(tmp_path):
    model = tiny()
    run = trainer(fusestep.hf.Trainer, model, tmp_path, label_smoothing_factor=0.2, **SHORT)
    model.forward = types.MethodType(type(model).forward, model)
    assert "replaced the model's forward" in fusestep.hf.status(model).reason
    with pytest.raises(RuntimeError, match="replaced the model's forward"):
        run.train()
    with pytest.raises(ValueError, match="fused_linear_cross_entropy"):
        trainer(fusestep.hf.Trainer, tiny(), tmp_path, use_liger_kernel=True)


def test_a_shallow_copy_runs_itself():
    model = patched(tiny())
    twin = copy.copy(model)
    twin._modules = {**model._modules, "lm_head": torch.nn.Linear(16, 101)}
    stock = tiny()
    stock.lm_head = twin.lm_head
    torch.testing.assert_close(twin(**batch()).loss, stock(**batch()).loss)
    twin.training = False
    assert twin(**batch()).logits is not None and model(**batch()).logits is None


def test_a_head_that_is_frozen_for_one_of_two_calls():
    def gradient(model):
        model.lm_head.requires_grad_(False)
        first = model(**batch(2)).loss
        model.lm_head.requires_grad_(True)
        (first + model(**batch(3)).loss).backward()
        return model.lm_head.weight.grad

    torch.testing.assert_close(gradient(patched(tiny())), gradient(tiny()))


def test_the_trial_leaves_the_models_own_containers_alone():
    class Moving(torch.nn.Linear):
        def forward(self, input):
            self.held["rows"] = self.held["rows"].to(self.weight.device)
            return super().forward(input)

    model = tiny()
    model.lm_head = Moving(16, 101)
    model.lm_head.held = {"rows": torch.arange(3)}
    fusestep.hf.patch(model)
    assert model.lm_head.held["rows"].tolist() == [0, 1, 2]


def test_accelerates_autocast_comes_off_a_model_that_was_patched_after_it():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = fusestep.hf.patch(accelerator.prepare(tiny()))
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert model(**batch()).logits is None
    assert_same(model, tiny(), batch())


def test_the_true_reason_is_given_under_zero_3():
    model = tiny()
    weight = model.lm_head.weight
    weight.ds_id = 0
    weight.ds_shape = weight.shape
    weight.data = torch.empty(0)
    assert "ZeRO-3" in fusestep.hf.status(fusestep.hf.patch(model)).reason


def test_a_private_method_that_has_gone_is_noticed(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_get_num_items_in_batch")
    with pytest.raises(RuntimeError, match="has no _get_num_items_in_batch"):
        trainer(fusestep.hf.Trainer, tiny(), tmp_path)
    with pytest.raises(RuntimeError, match="has no _get_num_items_in_batch"):
        fusestep.hf.use_adamw(trainer(transformers.Trainer, tiny(), tmp_path))
