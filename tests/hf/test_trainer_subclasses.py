"""Our trainers keep the decisions that a subclass, or the model, has made."""

import pytest
import torch

import fusestep
from tests.helpers import torch_loss
from tests.hf.architectures import build
from tests.hf.models import batch, patched, tiny, transformers
from tests.hf.test_trainer import results, trainer

ONE_STEP = {"max_steps": 1, "eval_strategy": "no", "save_strategy": "no"}
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("option", ["ignore_index", "weight"])
def test_options_that_change_the_divisor_give_the_mean_of_the_accumulated_batch(
    tmp_path, family, option
):
    inputs = batch(24)
    inputs["labels"][::2, 4:7] = 0
    options = {option: {"ignore_index": 0, "weight": torch.rand(101) * 9}[option]}
    logits, labels = tiny(family)(inputs["input_ids"]).logits, inputs["labels"]
    if family == "llama":
        logits, labels = logits[:, :-1], labels[:, 1:]
    labels = labels.clamp(min=0) if option == "ignore_index" else labels
    # Smoothing is what makes transformers give BERT the accumulated count.
    smoothing = 0.1 if family == "bert" else 0.0
    expected = torch_loss(logits, labels, dim=-1, label_smoothing=smoothing, **options).item()
    if smoothing and not fusestep.hf.trainer.trainers._SMOOTHS_BY_BATCH:
        pytest.skip("this transformers smooths each micro-batch alone")

    def first_loss(kind):
        changes = {"per_device_train_batch_size": 8, "label_smoothing_factor": smoothing}
        run = trainer(kind, patched(tiny(family), **options), tmp_path, **changes, **ONE_STEP)
        rows = zip(*inputs.values(), strict=True)
        run.train_dataset = [dict(zip(inputs, row, strict=True)) for row in rows]
        return run.train().training_loss

    assert first_loss(fusestep.hf.Trainer) == pytest.approx(expected, rel=1e-5)
    if family == "llama":
        with pytest.raises(ValueError, match=r"num_items_in_batch.*fusestep\.hf\.Trainer"):
            first_loss(transformers.Trainer)


class Renamed(transformers.LlamaForCausalLM):
    pass


@pytest.mark.parametrize("name", ["a subclass", "llava"])
def test_smoothed_labels_are_shifted_when_the_models_own_loss_shifts(tmp_path, name):
    model, inputs = Renamed(tiny().config), batch()
    if name == "llava":
        model, inputs, _ = build("llava", "LlavaForConditionalGeneration")
    logits = model.eval()(**inputs).logits
    expected = torch_loss(logits[:, :-1], inputs["labels"][:, 1:], dim=-1, label_smoothing=0.2)
    run = trainer(fusestep.hf.Trainer, model, tmp_path, label_smoothing_factor=0.2)
    torch.testing.assert_close(run.compute_loss(model, dict(inputs)), expected)


def with_own_optimizer(base, kind=torch.optim.AdamW):
    class Own(base):
        def create_optimizer(self, *args):
            head, body = self.model.lm_head.parameters(), self.model.model.parameters()
            self.optimizer = kind([{"params": head, "lr": 0.1}, {"params": body}], 0.003, eps=1e-3)
            return self.optimizer

    return Own


@pytest.mark.parametrize("base", ["transformers", "ours"])
def test_use_adamw_takes_over_the_groups_of_a_trainers_own_optimizer(tmp_path, base):
    base = fusestep.hf.Trainer if base == "ours" else transformers.Trainer
    changes = {**ONE_STEP, "max_steps": 3}
    stock = trainer(with_own_optimizer(transformers.Trainer), tiny(), tmp_path, **changes)
    ours = fusestep.hf.use_adamw(trainer(with_own_optimizer(base), tiny(), tmp_path, **changes))
    for run in (stock, ours):
        run.train()
    assert isinstance(ours.optimizer.optimizer, fusestep.AdamW)
    assert ours.optimizer.optimizer.grad_norm > 0
    torch.testing.assert_close(results(ours), results(stock), **CLOSE)


def test_another_optimizer_of_its_own_is_never_kept_in_silence(tmp_path):
    run = trainer(with_own_optimizer(transformers.Trainer, torch.optim.RMSprop), tiny(), tmp_path)
    with pytest.raises(ValueError, match="it builds a RMSprop"):
        fusestep.hf.use_adamw(run).train()
    with pytest.warns(UserWarning, match="builds its own optimizer"):
        trainer(with_own_optimizer(fusestep.hf.Trainer), tiny(), tmp_path, **ONE_STEP).train()


def test_sentence_transformers_keeps_its_classifier_and_its_rates(tmp_path):
    library, datasets = map(pytest.importorskip, ("sentence_transformers", "datasets"))
    from sentence_transformers.sentence_transformer import losses, modules

    from tests.hf.test_trl_trainers import tokenizer

    words = sorted(tokenizer().get_vocab())[:12]
    pairs = {"first": words, "second": words[::-1], "label": [0, 1, 2] * 4}

    def train(change):
        torch.manual_seed(0)
        layers = [modules.StaticEmbedding(tokenizer(), embedding_dim=8), modules.Dense(8, 8)]
        model = library.SentenceTransformer(modules=layers, device="cpu")
        loss = losses.SoftmaxLoss(model, 8, 3)
        arguments = library.SentenceTransformerTrainingArguments(
            str(tmp_path),
            learning_rate=0.01,
            learning_rate_mapping={"classifier": 0.1},
            adam_epsilon=1e-3,
            max_grad_norm=0.05,
            max_steps=3,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
        )
        data = datasets.Dataset.from_dict(pairs)
        run = change(library.SentenceTransformerTrainer(model, arguments, data, loss=loss))
        run.train()
        return run.optimizer.optimizer, loss.state_dict()

    optimizer, weights = train(fusestep.hf.use_adamw)
    assert isinstance(optimizer, fusestep.AdamW)
    torch.testing.assert_close(weights, train(lambda run: run)[1], **CLOSE)
