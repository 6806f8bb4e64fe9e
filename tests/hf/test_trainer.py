import pytest
import torch

import fusestep
from tests.hf.models import batch, tiny, transformers
from tests.hf.test_patch import with_lora

pytest.importorskip("accelerate")
DATA = [
    dict(zip(("input_ids", "labels"), row, strict=True))
    for row in zip(*batch(24).values(), strict=True)
]


def trainer(kind, model, folder, metrics=None, **changes):
    arguments = {
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "learning_rate": 0.02,
        "weight_decay": 0.3,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-4,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    arguments = transformers.TrainingArguments(str(folder), **arguments | changes)
    return kind(
        model, arguments, train_dataset=DATA, eval_dataset=DATA[:8], compute_metrics=metrics
    )


def results(trainer):
    keys = ("loss", "grad_norm", "eval_loss", "learning_rate")
    logs = [{k: float(log[k]) for k in keys if k in log} for log in trainer.state.log_history]
    return logs, trainer.model.state_dict()


@pytest.mark.parametrize(("lora", "max_grad_norm"), [(False, 0.5), (True, 0.5), (False, 0.0)])
def test_training_and_resuming_match_stock(tmp_path, lora, max_grad_norm):
    def run(kind, name, resume=None):
        model = with_lora(tiny(), "q_proj", "down_proj") if lora else tiny()
        instance = trainer(kind, model, tmp_path / name, max_grad_norm=max_grad_norm)
        instance.train(resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-3"))
        return instance

    stock, ours = run(transformers.Trainer, "stock"), run(fusestep.hf.Trainer, "ours")
    assert isinstance(ours.optimizer.optimizer, fusestep.AdamW)
    assert ours.model.train()(**batch()).logits is None
    assert sum("grad_norm" in log for log in results(ours)[0]) == 6
    close = {"atol": 2e-5, "rtol": 1e-4}
    torch.testing.assert_close(results(ours), results(stock), **close)
    torch.testing.assert_close(
        results(run(fusestep.hf.Trainer, "again", "ours")), results(ours), atol=0, rtol=0
    )
    torch.testing.assert_close(
        results(run(fusestep.hf.Trainer, "moved", "stock")), results(stock), **close
    )


def test_logits_are_built_only_when_they_are_wanted(tmp_path):
    shapes, model = [], tiny()
    model.register_forward_hook(
        lambda m, args, out: shapes.append(getattr(out.logits, "shape", None))
    )
    plain = trainer(fusestep.hf.Trainer, model, tmp_path)
    measured = trainer(
        fusestep.hf.Trainer, model, tmp_path, lambda p: {"width": p.predictions.shape[-1]}
    )
    loss, metrics = plain.evaluate()["eval_loss"], measured.evaluate()
    assert shapes == [None, (8, 9, 101)]
    assert (metrics["eval_width"], metrics["eval_loss"]) == (101, pytest.approx(loss))
    assert plain.predict(DATA[:2]).predictions.shape == (2, 9, 101)


def test_another_optimizer_is_kept_and_clipped_as_usual(tmp_path):
    runs = [
        trainer(k, tiny(), tmp_path, optim="sgd")
        for k in (fusestep.hf.Trainer, transformers.Trainer)
    ]
    for run in runs:
        run.train()
    assert isinstance(runs[0].optimizer.optimizer, torch.optim.SGD)
    torch.testing.assert_close(*map(results, runs), atol=2e-5, rtol=1e-4)
