from pathlib import Path

import pytest
import torch
from packaging.version import Version

import fusestep
from tests.hf.models import transformers
from tests.hf.test_trainer import results, trainer
from tests.test_released import load

LEAN = "state_dtype=8bit,weight_update=stochastic"


def model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=101, n_embd=48, n_layer=1, n_head=2, n_positions=16)
    return transformers.GPT2LMHeadModel(config).bfloat16()


def run(folder, optim_args, kind=fusestep.hf.Trainer, resume=None, build=model, **changes):
    changes = {"max_grad_norm": 0.0, "max_steps": 4, "eval_strategy": "no", **changes}
    instance = trainer(kind, build(), folder, optim_args=optim_args, **changes)
    fusestep.hf.use_adamw(instance).train(resume_from_checkpoint=resume and str(resume))
    return instance


def averages(instance):
    with instance.optimizer.optimizer.ema_weights():
        return [param.clone() for param in instance.model.parameters()]


def test_stepping_in_backward_and_resuming_change_no_bit(tmp_path, monkeypatch):
    monkeypatch.setattr("fusestep.optim.in_backward.BUCKET_BYTES", 0)
    plain, early = run(tmp_path / "a", f"{LEAN},ema_decay=0.5"), []
    assert not torch.equal(averages(plain)[0], next(plain.model.parameters()))
    optimizer = plain.optimizer.optimizer
    assert "exp_avg_codes" in optimizer.state[plain.model.lm_head.weight]
    assert optimizer.param_groups[1]["weight_update"] == "stochastic"
    step_one = fusestep.AdamW._step_alone
    monkeypatch.setattr(fusestep.AdamW, "_step_alone", lambda *a: early.append(step_one(*a)))
    typed = " state_dtype = 8bit, weight_update='stochastic', step_in_backward=True, ema_decay=.5,"
    for resume in (None, tmp_path / "a" / "checkpoint-3"):
        found = run(tmp_path / "b", typed, resume=resume)
        torch.testing.assert_close(results(found)[1], results(plain)[1], atol=0, rtol=0)
        torch.testing.assert_close(averages(found), averages(plain), atol=0, rtol=0)
    assert len(early) == 5 * len(list(plain.model.parameters()))


@pytest.mark.parametrize("kind", [fusestep.hf.Trainer, transformers.Trainer])
def test_muon_takes_the_hidden_matrices_and_keeps_the_decay_groups(tmp_path, kind):
    text, changes = f"algorithm=muon,amsgrad=true,{LEAN}", {"weight_decay": 0.3, "max_grad_norm": 1}
    first = run(tmp_path, text, kind, adam_beta2=0.9, **changes)
    optimizer, names = first.optimizer.optimizer, {p: n for n, p in first.model.named_parameters()}
    hidden, tables, vectors = optimizer.param_groups
    assert (hidden["algorithm"], hidden["adjust_lr_fn"]) == ("muon", "match_rms_adamw")
    assert [names[param].split(".")[-2] for param in tables["params"]] == ["wte", "wpe"]
    assert [group["weight_decay"] for group in (hidden, tables, vectors)] == [0.3, 0.3, 0]
    assert (tables["betas"][1], tables["amsgrad"], hidden["eps"]) == (0.9, True, 1e-7)
    assert [optimizer.state[param]["step"] for param in hidden["params"]] == [4] * 4
    assert optimizer.grad_norm > 0
    resumed = run(tmp_path / "b", text, kind, tmp_path / "checkpoint-3", adam_beta2=0.9, **changes)
    torch.testing.assert_close(results(resumed)[1], results(first)[1], atol=0, rtol=0)


def test_muons_momentum_and_lists_of_modules(tmp_path):
    text = "algorithm=muon,momentum=0.8,adamw_modules=mlp+attn.c_proj,muon_modules=mlp.c_fc"
    first = run(tmp_path, text, adam_beta1=0.7)
    hidden, *others = first.optimizer.optimizer.param_groups
    block = first.model.transformer.h[0]
    assert set(hidden["params"]) == {block.attn.c_attn.weight, block.mlp.c_fc.weight}
    assert (hidden["momentum"], hidden["transposed"]) == (0.8, True)
    assert [(group["betas"][0], group.get("momentum")) for group in others] == [(0.7, None)] * 2

    resumed = run(tmp_path / "b", "algorithm=muon", resume=tmp_path / "checkpoint-3")
    torch.testing.assert_close(results(resumed)[1], results(first)[1], atol=0, rtol=0)
    with pytest.raises(ValueError, match=r"c_attn\.weight to adamw, but the checkpoint"):
        run(tmp_path / "c", "algorithm=muon,adamw_modules=c_attn", resume=tmp_path / "checkpoint-3")
    with pytest.raises(ValueError, match="'proj' in adamw_modules, but no module"):
        run(tmp_path / "d", "algorithm=muon,adamw_modules=proj")


def mamba():
    """0.3 gave its depthwise filters a group of Muon's, so its scheduler had one more entry."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "state_size": 4, "num_hidden_layers": 1, "time_step_rank": 2}
    return transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=101, **sizes))


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="the run was recorded with 5.27"
)
def test_a_muon_run_of_0_3_resumes_in_its_own_groups(tmp_path):
    saved = load("muon_097a349")["trainer"]
    for name, contents in saved["files"].items():
        Path(tmp_path, name).write_bytes(contents)
    state = transformers.TrainerState.load_from_json(tmp_path / "trainer_state.json")
    state.save_steps = 4  # so that the resumed run saves in its turn
    state.save_to_json(tmp_path / "trainer_state.json")
    changes = {"build": mamba, "max_steps": 5, "save_steps": 4, "kind": transformers.Trainer}
    for resume in (tmp_path, tmp_path / "b" / "checkpoint-4"):
        resumed = run(tmp_path / "b", "algorithm=muon", resume=resume, **changes)
        assert len(resumed.optimizer.param_groups) == 4
        torch.testing.assert_close(results(resumed)[1], saved["end"], atol=1e-5, rtol=0)


def test_the_arguments_outrank_a_checkpoints_mode(tmp_path):
    run(tmp_path, None, transformers.Trainer)
    resumed = run(tmp_path, "state_dtype=8bit", transformers.Trainer, tmp_path / "checkpoint-3")
    state = resumed.optimizer.optimizer.state[resumed.model.lm_head.weight]
    assert (state["step"], "exp_avg_codes" in state, "master" in state) == (4, True, True)


@pytest.mark.parametrize(
    ("optim_args", "changes", "message"),
    [
        ("state_type=8bit", {}, "key 'state_type': expected one of algorithm, weight_update"),
        ("state_dtype=4bit", {}, "state_dtype='4bit': expected none or"),
        ("state_dtype", {}, "state_dtype=''"),
        ("seed=-1", {}, "a whole number"),
        ("momentum=0.9", {}, "needs algorithm=muon"),
        ("algorithm=muon,momentum=1", {}, r"a number in \[0, 1\)"),
        ("algorithm=muon,adamw_modules=", {}, "names of modules"),
        ("seed=1,seed=2", {}, "twice"),
        ("step_in_backward=true", {}, "max_grad_norm=0"),
        (LEAN, {"optim": "sgd"}, "cannot use"),
    ],
)
def test_what_cannot_apply_is_refused_at_once(tmp_path, optim_args, changes, message):
    with pytest.raises(ValueError, match=message):
        trainer(fusestep.hf.Trainer, model(), tmp_path, optim_args=optim_args, **changes)
