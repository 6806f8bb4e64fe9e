"""What the optimizer notices between steps, and what it refuses before it writes."""

import copy

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor

import fusestep
from tests.optim.test_interface import with_grad


def swap_data(param, optimizer):
    param.data = param.data + 1


def transpose_in_place(param, optimizer):
    param.data = param.data.t()


def replace_moment(param, optimizer):
    optimizer.state[param]["exp_avg"] = torch.ones_like(param)


def swap_moment_data(param, optimizer):
    optimizer.state[param]["exp_avg_sq"].data = torch.ones_like(param)


def transpose_moment_in_place(param, optimizer):
    moment = optimizer.state[param]["exp_avg"]
    moment.data = moment.data.t()


def swap_moment_object(param, optimizer):
    torch.utils.swap_tensors(optimizer.state[param]["exp_avg"], torch.ones_like(param))


def share_memory(param, optimizer):
    for tensor in (param, *optimizer.state[param].values()):
        tensor.share_memory_()


def replace_step_with_its_equal(param, optimizer):
    optimizer.state[param]["step"] = optimizer.state[param]["step"].clone()


def replace_state_with_its_copy(param, optimizer):
    optimizer.state[param] = copy.deepcopy(optimizer.state[param])


def move_gradient_into_a_bucket(param, optimizer):
    param.grad = torch.randn(20)[7:16].view(3, 3)


def negate_gradient_lazily(param, optimizer):
    param.grad = torch._neg_view(param.grad)


def zero_gradient_lazily(param, optimizer):
    param.grad = torch._efficientzerotensor(param.shape)


def reset_state(param, optimizer):
    optimizer.state.clear()


def grow(param, optimizer):
    param.data, param.grad = torch.ones(9, 3), None
    param.grad = torch.ones(9, 3)
    del optimizer.state[param]


@pytest.mark.parametrize(
    "change",
    [
        swap_data,
        transpose_in_place,
        replace_moment,
        swap_moment_data,
        transpose_moment_in_place,
        swap_moment_object,
        share_memory,
        replace_step_with_its_equal,
        replace_state_with_its_copy,
        move_gradient_into_a_bucket,
        negate_gradient_lazily,
        zero_gradient_lazily,
        reset_state,
        grow,
    ],
)
def test_changes_between_steps_are_noticed(change):
    results = []
    for kind in (fusestep.Adam, torch.optim.Adam):
        torch.manual_seed(0)
        param = with_grad(3, 3)
        optimizer = kind([param], lr=0.1)
        optimizer.step()
        change(param, optimizer)
        optimizer.step()
        results.append((param, optimizer.state[param]))
    torch.testing.assert_close(*results)


def free(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p, state: free(p), "parameter 1 needs 16 bytes"),
        (lambda p, state: free(p.grad), "the gradient of parameter 1 needs"),
        (lambda p, state: p.grad.untyped_storage().resize_(12), "needs 16 bytes .* has 12"),
        (lambda p, state: free(state["step"]), "step of parameter 1 needs"),
        (lambda p, state: free(state["exp_avg"]), "exp_avg of parameter 1 needs"),
        (lambda p, state: setattr(p, "grad", p.grad.to_sparse()), "parameter 1 is sparse"),
        (lambda p, state: setattr(p.grad, "data", p.grad[:2]), r"has shape \[2\]: expected \[4\]"),
        (lambda p, state: setattr(p, "data", p.data[:2]), "exp_avg of parameter 1 has shape"),
        (lambda p, state: setattr(p, "data", p.data[:1].expand(4)), "elements that share memory"),
        (lambda p, state: state.update(exp_avg=state["exp_avg_sq"]), "overlap in memory"),
        (lambda p, state: state.pop("exp_avg"), "lacks 'exp_avg'"),
    ],
)
def test_a_refused_step_changes_nothing(damage, message):
    good, bad, new = with_grad(4), with_grad(4), with_grad(4)
    optimizer = fusestep.Adam([{"params": [good]}, {"params": [bad]}])
    optimizer.step()
    optimizer.param_groups.insert(0, {**optimizer.param_groups[0], "params": []})
    optimizer.step()
    optimizer.add_param_group({"params": [new]})
    before = copy.deepcopy((good, new, optimizer.state[good]))
    damage(bad, optimizer.state[bad])
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.step()
    torch.testing.assert_close((good, new, optimizer.state[good]), before, atol=0, rtol=0)
    assert new not in optimizer.state


def test_tensors_without_data_never_reach_a_kernel(kernel_calls):
    with torch.device("meta"), pytest.raises(ValueError, match="meta device"):
        fusestep.Adam([with_grad(4)]).step()
    with torch._subclasses.FakeTensorMode():
        fusestep.Adam([with_grad(4)]).step()
    assert kernel_calls == [("reference", "adam")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wrapper_subclass_is_updated_as_its_contents_would_be(dtype):
    values, grads = torch.randn(2, 2, 4, 3).to(dtype)
    results = []
    for wrap in (lambda t: TwoTensor(t.clone(), t.clone()), torch.clone):
        params = [torch.nn.Parameter(wrap(values[0])), torch.nn.Parameter(values[1].clone())]
        optimizer = fusestep.AdamW(params, 0.1, eps=0.1, max_grad_norm=1.0)
        for _ in range(3):
            params[0].grad, params[1].grad = wrap(grads[0]), grads[1]
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        results.append([getattr(t, "a", t).detach() for t in (*params, optimizer.grad_norm)])
    torch.testing.assert_close(*results)
    assert not torch.equal(results[0][0], values[0])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"max_grad_norm": 0}, "max_grad_norm is 0"),
        ({"max_grad_norm": -1}, "max_grad_norm is -1"),
        ({"betas": (0.9, 1)}, r"betas\[1\] is 1"),
        ({"lr": torch.ones(2)}, r"lr has shape \[2\]"),
        ({"lr": float("nan")}, "lr is nan"),
        ({"eps": -1e-8}, "eps is -1e-08"),
        ({"weight_decay": None}, "weight_decay is None"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"weight_update": "kahan"}, "weight_update is 'kahan'"),
    ],
)
def test_an_option_set_between_steps_is_refused_before_any_write(option, message):
    params = [with_grad(4), with_grad(4)]
    optimizer = fusestep.AdamW([{"params": [p]} for p in params])
    optimizer.step()
    before = copy.deepcopy((params, list(optimizer.state.values())))
    for group in optimizer.param_groups[0 if "max_grad_norm" in option else 1 :]:
        group.update(option)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.step()
    torch.testing.assert_close((params, list(optimizer.state.values())), before, atol=0, rtol=0)


def offload(optimizer):
    for state in optimizer.state.values():
        state.update({key: tensor.clone() for key, tensor in state.items()})


def offload_data(optimizer):
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.data = tensor.clone()


@pytest.mark.parametrize("drop", [lambda optimizer: optimizer.state.clear(), offload, offload_data])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64], ids=str)
def test_dropped_state_is_freed_at_once(drop, dtype):
    param = with_grad(4, dtype=dtype)
    optimizer = fusestep.Adam([param])
    optimizer.step()
    optimizer.step()
    storages = [StorageWeakRef(t.untyped_storage()) for t in optimizer.state[param].values()]
    drop(optimizer)
    assert all(storage.expired() for storage in storages)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice():
    first, tied = with_grad(4), with_grad(4)
    with pytest.raises(ValueError, match=r"parameter \d is listed twice"):
        fusestep.Adam([first, tied, tied]).step()


def test_parameters_that_share_memory_are_refused_though_each_has_stepped_alone():
    memory = torch.ones(6)
    params = [memory[:4], memory[2:]]
    optimizer = fusestep.Adam(params)
    for param in params:
        optimizer.zero_grad()
        param.grad = torch.ones(4)
        optimizer.step()
    params[0].grad = torch.ones(4)
    with pytest.raises(ValueError, match="parameter 0 and parameter 1 overlap"):
        optimizer.step()
