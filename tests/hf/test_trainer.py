import pytest
import torch

import fusestep
from tests.hf.models import batch, patched, tiny, transformers, with_lora

pytest.importorskip("accelerate")
DATA = [
    dict(zip(("input_ids", "labels"), row, strict=True))
    for row in zip(*batch(24).values(), strict=True)
]


def trainer(kind, model, folder, metrics=None, extras=None, **changes):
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
    given = {"train_dataset": DATA, "eval_dataset": DATA[:8], "compute_metrics": metrics}
    if issubclass(kind, transformers.Seq2SeqTrainer):
        arguments = transformers.Seq2SeqTrainingArguments(str(folder), **arguments | changes)
        rows = [row | {"decoder_input_ids": row["input_ids"].flip(0)} for row in DATA]
        given |= {"train_dataset": rows, "eval_dataset": rows[:8]}
    else:
        arguments = transformers.TrainingArguments(str(folder), **arguments | changes)
    return kind(model, arguments, **given, **extras or {})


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
    assert fusestep.hf.status(ours.model)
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
    shapes, model = [], patched(tiny())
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


def watch_logits(model):
    built = []
    fusestep.hf.patch(model)  # or else the trainer would take this hook for a reader of logits
    model.register_forward_hook(lambda m, args, out: built.append(out.logits is not None))
    return built


@pytest.mark.filterwarnings("error:fusestep")
@pytest.mark.parametrize(
    ("family", "smoothing"), [("gemma2", 0.2), ("bert", 0.2), ("bert", 0), ("t5", 0.2), ("bart", 0)]
)
def test_every_kind_of_model_and_smoothing_match_stock_without_logits(tmp_path, family, smoothing):
    name = "Seq2SeqTrainer" if family in ("t5", "bart") else "Trainer"
    stock, ours = (
        trainer(getattr(library, name), tiny(family), tmp_path, label_smoothing_factor=smoothing)
        for library in (transformers, fusestep.hf)
    )
    built = watch_logits(ours.model)
    for run in (stock, ours):
        run.train()
    assert len(built) == 20 and not any(built)
    assert isinstance(ours.optimizer.optimizer, fusestep.AdamW)
    torch.testing.assert_close(results(ours), results(stock), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("error:fusestep")
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_evaluating_by_generation(tmp_path, smoothing):
    options = {"predict_with_generate": True, "label_smoothing_factor": smoothing}
    stock, ours = (
        trainer(kind, tiny("t5"), tmp_path, lambda p: {"sum": p.predictions.sum()}, **options)
        for kind in (transformers.Seq2SeqTrainer, fusestep.hf.Seq2SeqTrainer)
    )
    expected, found = (run.evaluate(max_new_tokens=3) for run in (stock, ours))
    assert found["eval_sum"] == expected["eval_sum"]
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("metrics", [None, lambda predictions: {}])
def test_the_plain_loss_is_reported_beside_a_changed_one(tmp_path, family, metrics):
    def evaluate(kind, model, **changes):
        run = trainer(kind, model, tmp_path, metrics, per_device_eval_batch_size=3, **changes)
        return run.evaluate()

    plain = pytest.approx(evaluate(transformers.Trainer, tiny(family))["eval_loss"], rel=1e-5)
    assert "eval_plain_loss" not in evaluate(fusestep.hf.Trainer, tiny(family))
    for found in (
        evaluate(fusestep.hf.Trainer, patched(tiny(family), z_loss=0.1, label_smoothing=0.2)),
        evaluate(fusestep.hf.Trainer, tiny(family), label_smoothing_factor=0.2),
    ):
        assert found["eval_plain_loss"] == plain != found["eval_loss"]


def test_token_accuracy_is_logged_without_logits(tmp_path):
    changes = {"max_steps": 12, "gradient_accumulation_steps": 1, "per_device_train_batch_size": 24}
    run = trainer(fusestep.hf.Trainer, tiny(), tmp_path, None, {"token_accuracy": True}, **changes)
    built = watch_logits(run.model)
    run.train()
    assert not any(built)

    def accuracy(model, rows):
        inputs = {key: value[:rows] for key, value in batch(24).items()}
        guesses, labels = model(inputs["input_ids"]).logits.argmax(-1), inputs["labels"][:, 1:]
        return pytest.approx((guesses[:, :-1] == labels).sum().item() / (labels >= 0).sum().item())

    logs = run.state.log_history
    assert [log["eval_token_accuracy"] for log in logs if "eval_loss" in log][-1] == accuracy(
        run.model, 8
    )
    steps = [log["token_accuracy"] for log in logs if "loss" in log]
    after_nine = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-9")
    assert steps[9] == accuracy(after_nine, 24) and steps[9] > steps[0]


def test_what_keeps_the_logits_says_so(tmp_path):
    def own(outputs, labels, num_items_in_batch):
        return outputs.logits.square().mean()

    short = {"max_steps": 1, "eval_strategy": "no"}
    with pytest.warns(UserWarning, match="compute_loss_func needs the logits"):
        trainer(
            fusestep.hf.Trainer, tiny(), tmp_path, None, {"compute_loss_func": own}, **short
        ).train()
    with pytest.raises(ValueError, match="compute_loss_func needs the logits"):
        trainer(
            fusestep.hf.Trainer,
            patched(tiny(), strict=True),
            tmp_path,
            None,
            {"compute_loss_func": own},
        )
    with pytest.raises(ValueError, match="expected only one of them"):
        trainer(
            fusestep.hf.Trainer,
            patched(tiny(), label_smoothing=0.1),
            tmp_path,
            label_smoothing_factor=0.2,
        )
