"""Real TRL trainers on tiny models: stock against patched."""

import warnings

import pytest
import torch

import fusestep
from fusestep.loss.linear import chunked, plan
from tests.hf.models import VOCABULARY, tiny, transformers

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    names = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
    words = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), names, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def dataset(*columns):
    def text(row, column):
        return "".join(
            f" w{3 + (17 * row + 7 * column + 5 * k) % 90}" for k in range(2 + (row + column) % 4)
        )

    return datasets.Dataset.from_dict(
        {name: [text(row, column) for row in range(8)] for column, name in enumerate(columns)}
    )


def sft(model, common, **options):
    data = dataset("prompt", "completion")
    return trl.SFTTrainer(model, trl.SFTConfig(**common), train_dataset=data, **options)


def dpo(model, common, **options):
    data = dataset("prompt", "chosen", "rejected")
    reference = None if options["peft_config"] else tiny("gemma2")
    return trl.DPOTrainer(model, reference, trl.DPOConfig(**common), train_dataset=data, **options)


def grpo(model, common, **options):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    config = trl.GRPOConfig(
        **common, num_generations=2, max_completion_length=5, temperature=0.7, entropy_coef=0.1
    )
    return trl.GRPOTrainer(model, reward, config, train_dataset=dataset("prompt"), **options)


def distillation(model, common, **options):
    config = trl.DistillationConfig(**common, max_completion_length=5, beta=0.3, temperature=1.5)
    teacher = tiny("cohere", hidden_size=24)
    return trl.DistillationTrainer(
        model, teacher_model=teacher, args=config, train_dataset=dataset("prompt"), **options
    )


def gkd(model, common, **options):
    module = pytest.importorskip("trl.experimental.gkd")
    options["processing_class"].chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    chats = [
        [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["answer"]},
        ]
        for row in dataset("prompt", "answer")
    ]
    config = module.GKDConfig(**common, max_new_tokens=4, beta=0.3)
    data = datasets.Dataset.from_dict({"messages": chats})
    return module.GKDTrainer(model, tiny("cohere"), config, train_dataset=data, **options)


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.seen.append([p.grad.clone() for p in model.parameters() if p.grad is not None])


def build(kind, folder, lora=False, **changes):
    common = {
        "output_dir": folder,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # or Adam would blow a gradient's rounding up into a whole step
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    options = {"processing_class": tokenizer(), "peft_config": adapter if lora else None}
    return kind(tiny("gemma2"), common | changes, **options)


def train(trainer):
    """The logged numbers, the gradients and the final weights."""
    trainer.add_callback(gradients := Gradients())
    trainer.train()
    timings = ("time", "second", "mfu", "flos", "memory")
    logs = [
        {
            name: float(value)
            for name, value in log.items()
            if not any(word in name for word in timings)
        }
        for log in trainer.state.log_history
    ]
    return logs, gradients.seen, list(trainer.model.parameters())


@pytest.fixture
def patch_trl():
    yield fusestep.hf.patch_trl
    fusestep.hf.unpatch_trl()


# The routes of a trained head and of a frozen one, where logits are too many to keep.
ROUTES = {
    sft: (plan.GRADIENTS, plan.ROW_GRADIENTS),
    dpo: (plan.NOTHING, plan.ROW_GRADIENTS),
    grpo: (plan.NOTHING, plan.NOTHING),  # It has an entropy bonus.
    distillation: (plan.GRADIENTS, plan.ROW_GRADIENTS),
}


@pytest.fixture
def passes(monkeypatch):
    """For each pass over a head's chunks that finds gradients: whether it was backward's."""
    seen, run_pass = [], chunked.run_pass

    def watched(loss, options, tensors, job):
        seen.extend([job.is_backward] * any(job.wanted))
        return run_pass(loss, options, tensors, job)

    monkeypatch.setattr(chunked, "run_pass", watched)
    monkeypatch.setattr(plan, "_keeps_logits", lambda *args, **kwargs: False)
    return seen


@pytest.mark.parametrize("kind", [sft, dpo, grpo, distillation, gkd])
@pytest.mark.parametrize("lora", [False, True])
def test_trainers_log_the_same_numbers(kind, lora, tmp_path, patch_trl, kernel_calls, passes):
    expected = train(build(kind, tmp_path, lora))
    patch_trl()
    kernel_calls.clear()
    found = train(build(kind, tmp_path, lora))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert len(found[1]) == 3 and any(grad.abs().max() > 1e-3 for grad in found[1][0])
    name = "divergence" if kind in (distillation, gkd) else "loss"
    assert set(kernel_calls) == {("cpu", f"{name}_forward"), ("cpu", f"{name}_backward")}
    if kind in ROUTES:  # Each of the six batches finds its gradients once.
        assert passes == [ROUTES[kind][lora] == plan.NOTHING] * 6


@pytest.mark.parametrize("kind", [sft, distillation])
def test_under_bfloat16_autocast(kind, tmp_path, patch_trl):
    def first_step(bf16):
        logs, gradients, *_ = train(build(kind, tmp_path, bf16=bf16, max_steps=1))
        return logs[0]["loss"], torch.cat([grad.flatten() for grad in gradients[0]])

    exact, stock = first_step(False), first_step(True)
    patch_trl()
    ours = first_step(True)
    assert ours[0] == pytest.approx(stock[0], rel=0.003)
    float32_rounding = 1e-5 * exact[1].norm()  # all there is where the trainer does not autocast
    assert (ours[1] - exact[1]).norm() <= 1.25 * (stock[1] - exact[1]).norm() + float32_rounding


@pytest.mark.parametrize("kind", [sft, grpo])
def test_our_optimizer_clips_and_logs_as_stock_does(kind, tmp_path, kernel_calls):
    expected = train(build(kind, tmp_path, max_grad_norm=0.1))
    trainer = build(kind, tmp_path, max_grad_norm=0.1)
    name = type(trainer).__name__
    assert fusestep.hf.use_adamw(fusestep.hf.use_adamw(trainer)) is trainer
    found = train(trainer)
    torch.testing.assert_close(found[::2], expected[::2], atol=2e-5, rtol=1e-4)
    assert found[0][1]["grad_norm"] > 0.1 and ("cpu", "adam") in kernel_calls
    assert type(trainer).__name__ == name


def test_an_optimizer_that_was_asked_for_is_not_replaced(tmp_path):
    with pytest.raises(ValueError, match="ask for another"):
        fusestep.hf.use_adamw(build(sft, tmp_path, optim="sgd"))
    trainer = build(sft, tmp_path)
    trainer.create_optimizer()
    with pytest.raises(ValueError, match="has an optimizer already"):
        fusestep.hf.use_adamw(trainer)


def test_a_trainer_that_bypasses_a_patchs_options_warns(tmp_path):
    trainer = build(sft, tmp_path, lora=True, max_steps=1)
    fusestep.hf.patch(trainer.model, label_smoothing=0.1)
    with pytest.warns(UserWarning, match="label_smoothing.* no effect"):
        trainer.train()


def test_a_trainer_that_patch_trl_does_not_reach_says_so(tmp_path, patch_trl):
    module = pytest.importorskip("trl.experimental.orpo")

    def orpo(model, common, **options):
        data = dataset("prompt", "chosen", "rejected")
        return module.ORPOTrainer(model, module.ORPOConfig(**common), train_dataset=data, **options)

    patch_trl()
    with pytest.warns(UserWarning, match="ORPOTrainer computes its loss from whole logits"):
        build(orpo, tmp_path, max_steps=1).train()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fusestep")
        build(sft, tmp_path, max_steps=1).train()
