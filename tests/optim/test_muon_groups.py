import pytest
import torch
from torch import nn

import fusestep


def for_muon(model, **options):
    """The name and "flatten" of each parameter that Muon gets."""
    groups = fusestep.muon_groups(model, **options)
    taken = [id(param) for group in groups for param in group["params"]]
    assert sorted(taken) == sorted(map(id, model.parameters()))
    fusestep.Muon(groups)
    muon = [group for group in groups if group["algorithm"] == "muon"]
    return {name: group["flatten"] for group in muon for name in group["param_names"]}


class Misnamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 50)
        self.dense = nn.Embedding(50, 8)
        self.positions = nn.Parameter(torch.zeros(16, 8))
        self.token = nn.Parameter(torch.zeros(1, 4, 8))
        self.experts = nn.Parameter(torch.zeros(3, 8, 16))
        self.norm = nn.LayerNorm((2, 4, 8))
        self.embed = nn.Conv1d(8, 8, 3)
        self.attention = nn.MultiheadAttention(8, 2)
        self.lm_head = nn.Linear(8, 8)
        self.tied = nn.ModuleList([nn.Linear(8, 50), nn.Linear(8, 1)])
        self.tied[0].weight = self.dense.weight


def test_it_goes_by_what_a_module_is():
    model = Misnamed()
    expected = {"experts": False, "embed.weight": True, "lm_head.weight": None}
    attention = dict.fromkeys(["attention.in_proj_weight", "attention.out_proj.weight"])
    assert for_muon(model) == expected | attention
    assert for_muon(model, adamw=[model.attention]) == expected
    assert "experts" not in for_muon(model, adamw=model.experts)
    printed = str(fusestep.muon_groups(model))
    assert "Muon, flattened: 192 elements\n  embed.weight [8, 8, 3]\n" in printed


def test_a_classifiers_last_layer_is_its_head():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(4, 9), nn.Linear(9, 2))
    assert for_muon(model) == {"0.weight": True, "1.weight": None}


@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "MixtralForCausalLM", "LlamaForTokenClassification"]
)
def test_transformers_models(name):
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 8}
    with torch.device("meta"):
        model = kind(kind.config_class(**sizes))
    expected = {
        key: None if param.ndim == 2 else False
        for key, param in model.named_parameters()
        if param.ndim > 1 and ".0." in key and "mlp.gate." not in key  # a router is no `Linear`
    }
    assert for_muon(model) == expected


def test_bad_arguments():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="model is a generator"):
        fusestep.muon_groups(model.parameters())
    with pytest.raises(TypeError, match="adamw holds a str"):
        fusestep.muon_groups(model, ["weight"])
    with pytest.raises(ValueError, match="not the model's"):
        fusestep.muon_groups(model, [nn.Linear(2, 2)])
