"""The lines of docs/switching.md, run as they stand there, beside the stock code.

CI lacks timm, litgpt and Liger-Kernel, which need other builds of torch or of the Hub's client.
Their tests run wherever they are installed. sentence-transformers' is with the trainers' tests.
"""

import inspect
import logging
import re
import textwrap

import pytest
import torch
import torch.nn.functional as F

import fusestep
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error:fusestep")
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def blocks(heading):
    page = (ROOT / "docs" / "switching.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^```py\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def run(code, **names):
    names["fusestep"] = fusestep
    exec(code, names)
    return names


def assert_same_steps(ours, stock, start):
    """Adam magnifies the rounding of a gradient near 0, so the steps are compared as wholes."""
    for name, before in start.items():
        step = stock[name] - before
        assert (ours[name] - stock[name]).norm() <= 0.01 * step.norm(), name


def test_a_loop_of_your_own():
    optimizer_line, loss_line = blocks("A training loop of your own")

    def train(switched):
        torch.manual_seed(0)
        model = torch.nn.ModuleDict(
            {"body": torch.nn.Embedding(101, 17), "head": torch.nn.Linear(17, 101)}
        )
        model.body.weight.data *= 9  # so that the gradients are clipped
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
        if switched:
            optimizer = run(optimizer_line, model=model)["optimizer"]
        for tokens, targets in torch.randint(101, (4, 2, 3, 7)):
            hidden = model.body(tokens)
            loss = F.cross_entropy(model.head(hidden).flatten(0, 1), targets.flatten())
            if switched:
                loss = run(loss_line, self=model, hidden=hidden, targets=targets)["loss"]
                assert loss.grad_fn.name() == "FusedLossBackward"
            loss.backward()
            if not switched:
                assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 2
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), optimizer.state[model.head.weight]["exp_avg"]

    torch.testing.assert_close(train(switched=True), train(switched=False))


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    from tests.hf.models import tiny
    from tests.hf.test_trainer import DATA

    class Stock(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny().eval()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=3e-4)

    class Switched(Stock):
        configure_optimizers = run(*blocks("Lightning"))["configure_optimizers"]

    def fit(module, epochs, resume=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            gradient_clip_val=0.5,
            accumulate_grad_batches=2,
            barebones=True,
        )
        trainer.fit(module, torch.utils.data.DataLoader(DATA, 4), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module

    fit(Switched(), 1)
    ours = fit(Switched(), 2, resume=tmp_path / "last.ckpt")
    assert fusestep.hf.status(ours.model)
    assert type(ours.trainer.optimizers[0]) is fusestep.AdamW
    assert_same_steps(ours.state_dict(), fit(Stock(), 2).state_dict(), Stock().state_dict())


def trainer_arguments(folder):
    return {
        "output_dir": str(folder),
        "max_steps": 3,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-4,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": [],
    }


def test_qlora(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    peft = pytest.importorskip("peft")
    from tests.hf.models import tiny, transformers, with_lora
    from tests.hf.test_trainer import DATA, results

    tiny(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    arguments = transformers.TrainingArguments(**trainer_arguments(tmp_path))

    def quantised():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path,
            device_map="cpu",
            quantization_config=transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4"
            ),
        )
        assert isinstance(model.model.layers[0].mlp.down_proj, bitsandbytes.nn.Linear4bit)
        return with_lora(peft.prepare_model_for_kbit_training(model), "q_proj", "down_proj")

    stock = transformers.Trainer(quantised(), arguments, train_dataset=DATA)
    stock.train()
    ours = run(*blocks("QLoRA"), model=quantised(), arguments=arguments, data=DATA)["trainer"]
    with torch.profiler.profile() as profile:
        ours.train()
    assert "FusedLoss" in {event.name for event in profile.events()}
    assert type(ours.optimizer.optimizer) is fusestep.AdamW
    torch.testing.assert_close(results(ours), results(stock), **CLOSE)


@pytest.mark.slow  # Liger changes transformers' classes for the whole process, so run it alone.
def test_beside_liger(tmp_path, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    from tests.hf.models import tiny, transformers
    from tests.hf.test_trainer import DATA, results

    class Scalar(float):
        def to(self, dtype):
            return self

    # Liger's kernels take two things from the compiler that Triton's interpreter lacks.
    language = pytest.importorskip("triton.language")
    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: language.rsqrt(x))
    monkeypatch.setattr("liger_kernel.ops.swiglu.float", Scalar, raising=False)
    # Pytest would keep a logged exception, whose frames hold the first call's logits.
    monkeypatch.setattr(logging.getLogger("liger_kernel"), "propagate", False)

    arguments = trainer_arguments(tmp_path)
    stock = transformers.Trainer(
        tiny(), transformers.TrainingArguments(**arguments), train_dataset=DATA
    )
    stock.train()
    names = {"transformers": transformers, "your_arguments": arguments, "data": DATA}
    ours = run(*blocks("Beside Liger-Kernel"), model=tiny(), **names)["trainer"]
    ours.train()
    assert fusestep.hf.status(ours.model)
    assert ours.model.model.norm.forward.__func__ is liger.LigerRMSNorm.forward
    torch.testing.assert_close(results(ours), results(stock), **CLOSE)


@pytest.mark.parametrize(("mixup", "layer_decay"), [(False, None), (True, 0.75)])
def test_timm(mixup, layer_decay):
    timm = pytest.importorskip("timm")
    from timm import data, loss, optim, scheduler

    (lines,) = blocks("timm")
    if layer_decay:
        lines = lines.replace("param_groups_weight_decay", "param_groups_layer_decay")

    def build():
        torch.manual_seed(0)
        sizes = {"img_size": 32, "embed_dim": 24, "depth": 2, "num_classes": 11}
        return timm.create_model("vit_tiny_patch16_224", qkv_bias=False, **sizes)

    def train(switched):
        model = build()
        names = run(lines, timm=timm, model=model)
        optimizer = names["optimizer"]
        if not switched:
            options = {"lr": 1e-3, "weight_decay": 0.05, "layer_decay": layer_decay}
            optimizer = optim.create_optimizer_v2(model, "adamw", **options)
        if mixup:
            loss_fn = fusestep.CrossEntropyLoss() if switched else loss.SoftTargetCrossEntropy()
        else:
            loss_fn = names["loss_fn"] if switched else loss.LabelSmoothingCrossEntropy(0.1)
        schedule = scheduler.CosineLRScheduler(optimizer, t_initial=5)
        for step in range(4):
            schedule.step(step)
            images, labels = torch.randn(6, 3, 32, 32), torch.randint(11, (6,))
            if mixup:
                labels = data.mixup.mixup_target(labels, 11, lam=0.3, smoothing=0.1)
            loss_fn(model(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        groups = [(g["lr"], g["weight_decay"], len(g["params"])) for g in optimizer.param_groups]
        return model.state_dict(), groups

    (ours, our_groups), (stock, stock_groups) = train(switched=True), train(switched=False)
    assert our_groups == stock_groups
    assert_same_steps(ours, stock, build().state_dict())


def test_litgpt():
    litgpt = pytest.importorskip("litgpt")

    last_norm = "    x = self.transformer.ln_f(x)\n"
    source = textwrap.dedent(inspect.getsource(litgpt.GPT.forward))
    source = source.replace("self,", "self, idx, *, targets=None,", 1)
    source = source.replace("idx: torch.Tensor,", "", 1)
    source = source.replace(last_norm, last_norm + textwrap.indent(*blocks("litgpt"), "    "))
    forward = run(source, **vars(litgpt.model))["forward"]

    def build():
        torch.manual_seed(0)
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 9, "vocab_size": 101}
        return litgpt.GPT(litgpt.Config(**sizes, bias=False, final_logit_softcapping=0.5))

    def train(name):
        model = build()
        optimizer = litgpt.utils.instantiate_torch_optimizer(name, model.parameters(), fused=False)
        for tokens in torch.randint(101, (3, 4, 9)):
            if name == "fusestep.AdamW":
                assert type(optimizer) is fusestep.AdamW
                loss = forward(model, tokens[:, :-1], targets=tokens[:, 1:])
            else:
                loss = litgpt.utils.chunked_cross_entropy(model(tokens)[:, :-1], tokens[:, 1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same_steps(train("fusestep.AdamW"), train("AdamW"), build().state_dict())
    assert forward(build(), torch.ones(1, 4).long(), targets=torch.full((1, 4), -100)) == 0
