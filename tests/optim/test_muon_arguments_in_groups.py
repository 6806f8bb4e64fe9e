"""`adamw_betas` and `adamw_eps` are arguments of Muon. In a group they would have no effect."""

import pickle

import pytest
import torch

import fusestep

ARGUMENTS = [("adamw_betas", "betas", (0.5, 0.6)), ("adamw_eps", "eps", 0.1)]


def build():
    """A Muon group and an AdamW group, whose parameters have gradients."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(5, 3)
    layer(torch.randn(7, 5)).square().sum().backward()
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "algorithm": "adamw"}]
    return layer, fusestep.Muon(groups, lr=0.1)


@pytest.mark.parametrize("index", [0, 1], ids=["muon", "adamw"])
@pytest.mark.parametrize(("name", "key", "value"), ARGUMENTS)
def test_one_written_into_a_live_group_is_refused(index, name, key, value):
    layer, optimizer = build()
    before = [param.clone() for param in layer.parameters()]
    optimizer.param_groups[index][name] = value
    message = f'{name} is an argument of Muon: an AdamW group takes "{key}"'
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    with pytest.raises(ValueError, match=message), optimizer.step_in_backward():
        layer(torch.ones(5)).sum().backward()
    assert not optimizer.state
    assert all(map(torch.equal, layer.parameters(), before))


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(("name", "key", "value"), ARGUMENTS)
def test_a_run_that_was_saved_with_one_resumes_without_it(pickled, name, key, value):
    """Release 0.3 kept any key that it did not know."""
    _, saved = build()
    for group in saved.param_groups:
        group[name] = value
    _, resumed = build()
    expected = resumed.param_groups[1][key]
    if pickled:
        resumed = pickle.loads(pickle.dumps(saved))
    else:
        resumed.load_state_dict(saved.state_dict())
    resumed.step()
    assert not any(name in group for group in resumed.param_groups)
    assert resumed.param_groups[1][key] == expected
