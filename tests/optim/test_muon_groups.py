"""`muon_groups`, against the output layers that autograd finds."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep.optim.muon.structure import flow
from tests.optim.architectures import output_matrices, predictions, tiny, used_matrices


def for_muon(model, **options):
    """The name of each parameter that Muon gets, and how it is seen."""
    groups = fusestep.muon_groups(model, **options)
    taken = [id(param) for group in groups for param in group["params"]]
    assert sorted(taken) == sorted(map(id, model.parameters()))
    fusestep.Muon(groups)
    return {
        name: (group["flatten"], group.get("transposed", False))
        for group in groups
        if group["algorithm"] == "muon"
        for name in group["param_names"]
    }


def hidden_and_heads(model, outputs):
    heads = output_matrices(outputs)
    names = {
        name for name, param in model.named_parameters(remove_duplicate=False) if param in heads
    }
    assert heads
    return used_matrices(model, outputs) - names, names


# In these, widths are equal wherever they could mislead, and heads are declared first.
class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Linear(8, 8), nn.Linear(8, 1)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def features(self, x):
        return self.second(self.first(x).tanh()).tanh()

    def forward(self, x):
        x = self.features(x)
        return self.actor(x), self.critic(x)


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x) if index == len(self.layers) - 1 else F.relu(layer(x))
        return x


class ListOfHeads(nn.Module):
    def __init__(self):
        super().__init__()
        deep = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8))
        self.heads = nn.ModuleList([nn.Linear(8, 8), deep, Chain()])
        self.body = nn.Linear(8, 8)

    def forward(self, x):
        x = checkpoint(self.body, x, use_reentrant=False) if self.training else self.body(x)
        return [head(x) for head in self.heads]


class AuxiliaryHeads(nn.Module):
    """As GoogLeNet has. One is kept on the module, and one is fed back."""

    def __init__(self):
        super().__init__()
        self.kept, self.fed_back, self.last = (nn.Linear(8, 8) for _ in range(3))
        self.early, self.late = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        outputs = []
        x = self.early(x)
        self.scores = self.kept(x)
        guess = self.fed_back(x)
        outputs.append(guess)
        outputs += [self.last(self.late(x + guess + self.scores))]
        return outputs


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder, self.encoder = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return F.linear(self.encoder(x), self.decoder.weight)


class Wrapped(Autoencoder):
    def forward(self, x):
        return super().forward(x).sigmoid()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mix = nn.Linear(8, 24), nn.Linear(8, 8)
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)
        self.norm = nn.RMSNorm(8)

    def forward(self, x):
        x = x + self.mix(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))
        return x + self.down(self.up(self.norm(x)).relu())


class GPT(nn.Module):
    """It has as many positions as its feed-forward layers are wide."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 16)
        self.tokens, self.positions = nn.Embedding(16, 8), nn.Embedding(32, 8)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.head(self.blocks(self.tokens(x.argmax(-1)) + self.positions.weight[:8]))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv1d(inputs, 4, 1), nn.BatchNorm1d(4), nn.Conv1d(4, outputs, 1)
        )
        self.shortcut = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x):
        out = self.convs(x)
        if self.shortcut is not None:
            x = self.shortcut(x)
        out += x
        return out


def resnet():
    stage = nn.Sequential(Residual(6, 12), Residual(12, 12))
    return nn.Sequential(nn.Conv1d(8, 6, 3), stage, nn.Flatten(), nn.Linear(72, 6))


def torchs_transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(8, 8))


OWN = [ActorCritic, Chain, ListOfHeads, AuxiliaryHeads, Autoencoder, Wrapped, GPT, resnet]


@pytest.mark.parametrize("build", [*OWN, torchs_transformer])
def test_muon_gets_every_hidden_matrix_and_no_head(build):
    model = build()
    outputs = model(torch.randn(2, 8, 8))
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    hidden, _ = hidden_and_heads(model, [*outputs, vars(model).get("scores", outputs[0])])
    hidden |= {name for name, _ in model.named_parameters() if name.endswith("in_proj_weight")}
    assert for_muon(model).keys() == hidden


@pytest.mark.parametrize("build", OWN)
def test_without_source_no_head_goes_to_muon_and_a_gpt_keeps_its_blocks(build, monkeypatch):
    expected = for_muon(build())
    monkeypatch.setattr(flow, "_parsed", lambda _: None)
    found = for_muon(build())
    assert found == expected if build in (GPT, resnet) else found.keys() <= expected.keys()


def test_wrappers_and_adapters_change_nothing():
    peft = pytest.importorskip("peft")
    model = ActorCritic()
    assert list(for_muon(torch.compile(model))) == [f"_orig_mod.{key}" for key in for_muon(model)]
    wrapped = GPT()
    apply_activation_checkpointing(wrapped, check_fn=lambda module: isinstance(module, Block))
    assert len(for_muon(wrapped)) == len(for_muon(GPT()))
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["actor", "first"]))
    names = {name.split(".")[2] for name in for_muon(adapted) if "lora" in name}
    assert names == {"first"}


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 8)
        self.tied = nn.Linear(8, 8)
        self.tied.weight = self.table.weight
        self.positions = nn.Parameter(torch.zeros(4, 4, 8))
        self.experts = nn.Parameter(torch.zeros(3, 8, 16))
        self.depthwise = nn.Conv1d(8, 8, 3, groups=8)
        self.normed = weight_norm(nn.Conv1d(8, 8, 3))
        self.upsample = nn.ConvTranspose1d(8, 4, 2, stride=2)
        self.recurrent = nn.GRUCell(4, 4)

    def forward(self, x):
        return self.recurrent(self.upsample(self.normed(self.depthwise(self.tied(x)))))


def test_how_each_kind_of_parameter_is_seen():
    model = nn.Sequential(Unusual(), nn.Linear(4, 2))
    expected = {
        "0.experts": (False, False),
        "0.normed.parametrizations.weight.original1": (True, False),
        "0.upsample.weight": (True, True),
        "0.recurrent.weight_ih": (None, False),
        "0.recurrent.weight_hh": (None, False),
    }
    assert for_muon(model) == expected
    printed = str(fusestep.muon_groups(model))
    assert "Muon, flattened, inputs first: 64 elements\n  0.upsample.weight [8, 4, 2]\n" in printed

    more = {"1.weight": (None, False), "0.positions": (False, False)}
    assert for_muon(model, muon=[model[1], model[0].positions]) == expected | more
    assert list(for_muon(model, adamw=model[0], muon=model[0].upsample)) == ["0.upsample.weight"]
    assert "1.weight" not in for_muon(model, adamw=model[1].weight, muon=model)


def test_groups_that_one_already_has_are_split():
    model = GPT()
    qkv = [block.qkv.weight for block in model.blocks]
    extra = torch.ones(3, 3, requires_grad=True)
    given = [
        {"params": iter(qkv), "parts": 3, "lr": 0.5},
        {"params": [model.blocks[0].up.weight, model.head.weight, extra], "lr_scale": 0.1},
        {"params": model.blocks[1].up.weight, "use_muon": False},
    ]
    given[1] |= {"betas": (0.8, 0.9), "eps": 0.01, "momentum": 0.5}
    optimizer = fusestep.Muon(fusestep.muon_groups(model, groups=given), 0.02)
    keys = ("algorithm", "lr", "lr_scale", "parts", "momentum", "betas", "eps")
    assert [(*map(group.get, keys), len(group["params"])) for group in optimizer.param_groups] == [
        ("muon", 0.5, None, 3, 0.95, None, 1e-7, 2),
        ("muon", 0.02, 0.1, None, 0.5, None, 1e-7, 1),
        ("adamw", 0.02, 0.1, None, None, (0.8, 0.9), 0.01, 2),
        ("adamw", 0.02, None, None, None, (0.9, 0.999), 1e-8, 1),
    ]
    assert optimizer.param_groups[1]["param_names"] == ["blocks.0.up.weight"]
    assert "algorithm" not in given[1]


def test_bad_arguments():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="model is a generator"):
        fusestep.muon_groups(model.parameters())
    with pytest.raises(TypeError, match="adamw holds a str"):
        fusestep.muon_groups(model, ["weight"])
    with pytest.raises(TypeError, match="groups holds a Parameter"):
        fusestep.muon_groups(model, groups=model.parameters())
    for options, message in [
        ({"adamw": [nn.Linear(2, 2)]}, "not the model's"),
        ({"muon": model.bias}, r"shape \[2\]: expected a real matrix"),
        ({"muon": model, "adamw": model}, "both have"),
        ({"groups": [{"params": [model.weight], "parts": 2}]}, "no hidden matrix"),
    ]:
        with pytest.raises(ValueError, match=message):
            fusestep.muon_groups(model, **options)


@pytest.mark.parametrize(
    ("name", "inputs_first"),
    [
        ("GPT2LMHeadModel", True),
        ("LlamaForTokenClassification", False),
        ("MixtralForCausalLM", False),
        ("ViTForImageClassification", False),
        ("DeiTForImageClassificationWithTeacher", False),
        ("ResNetForImageClassification", False),
        ("T5ForConditionalGeneration", False),
        ("YolosForObjectDetection", False),
    ],
)
def test_ordinary_models_of_transformers(name, inputs_first):
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_sizes": [16, 32], "depths": [2, 1]} if "ResNet" in name else {}
    model = tiny(kind, **sizes)
    hidden, heads = hidden_and_heads(model, predictions(model))
    experts = {key for key, _ in model.named_parameters() if ".experts." in key}
    found = for_muon(model)
    assert found.keys() == {key for key in hidden if "patch_embeddings" not in key} | experts
    assert {transposed for _, transposed in found.values()} == {inputs_first}
    assert not heads & found.keys()


@pytest.mark.parametrize(
    ("name", "stacks"),
    [
        ("GptOssForCausalLM", {(False, True)}),
        ("Llama4ForCausalLM", {(False, True)}),
        ("XLNetLMHeadModel", set()),
    ],
)
def test_only_experts_are_stacks(name, stacks):
    model = tiny(getattr(pytest.importorskip("transformers"), name))
    assert {seen for seen in for_muon(model).values() if seen[0] is False} == stacks


@pytest.mark.parametrize(
    "name", ["DetrForObjectDetection", "RTDetrForObjectDetection", "Wav2Vec2ForCTC"]
)
def test_detectors_and_ctc_keep_their_heads_off_muon(name):
    model = tiny(getattr(pytest.importorskip("transformers"), name))
    hidden, heads = hidden_and_heads(model, predictions(model))
    found = for_muon(model)
    assert not heads & found.keys()
    assert {key for key in hidden if "attn" in key or "attention" in key} <= found.keys()


TASKS = ("LMHeadModel", "ForCausalLM", "ForMaskedLM", "ForPreTraining", "ForConditionalGeneration")
TASKS += ("Classification", "WithTeacher", "ForQuestionAnswering", "ForCTC", "ForXVector")
TASKS += ("ForObjectDetection", "Segmentation", "ForDepthEstimation")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_output_layer_of_any_task_model_is_on_muon():
    transformers = pytest.importorskip("transformers")
    checked, wrong = {}, {}
    for name in sorted(name for name in dir(transformers) if name.endswith(TASKS)):
        try:
            model = tiny(getattr(transformers, name))
            heads = output_matrices(predictions(model))
        except Exception:  # it needs other sizes, inputs or packages
            continue
        if heads:
            checked[name] = model.config.model_type
            params = dict(model.named_parameters())
            wrong[name] = [key for key in for_muon(model) if params[key] in heads]
    print(f"{len(checked)} models of {len(set(checked.values()))} architectures")
    assert {name: keys for name, keys in wrong.items() if keys} == {}
    assert len(checked) > 300


class Gaussian(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(16, 16)
        self.spread = nn.Linear(16, 16)

    def forward(self, x):
        return self.mean(x), self.spread(x)


class MixtureHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, 4)
        self.experts = nn.Parameter(torch.randn(4, 16, 10))

    def forward(self, x):
        return torch.einsum("be,bd,edc->bc", self.gate(x).softmax(-1), x, self.experts)


@pytest.mark.parametrize("head", [Gaussian, MixtureHead, lambda: nn.LSTM(16, 32, proj_size=5)])
def test_a_listed_module_that_returns_its_layers_outputs_is_a_head(head):
    groups = fusestep.muon_groups(nn.Sequential(nn.Linear(8, 16), head()))
    assert all(g["param_names"] == ["0.weight"] for g in groups if g["algorithm"] == "muon")


@pytest.mark.parametrize(("stride", "transposed"), [(1, False), (2, True)])
def test_overlapping_windows_are_no_outputs_of_a_transposed_convolution(stride, transposed):
    model = nn.Sequential(nn.ConvTranspose2d(8, 8, 2, stride), nn.Conv2d(8, 3, 1))
    assert bool(fusestep.muon_groups(model)[0].get("transposed")) == transposed


def test_an_option_that_no_piece_takes_is_refused():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))
    with pytest.raises(ValueError, match=r"\['amsgrad'\] would have no effect"):
        fusestep.muon_groups(model, groups=[{"params": [model[0].weight], "amsgrad": True}])
