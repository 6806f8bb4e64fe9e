import contextlib
import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep.optim import in_backward as stepping
from tests.optim.test_checkpoints import assert_same


@pytest.fixture(autouse=True)
def _no_bucket(monkeypatch):
    """These models are so small that one bucket would take all their gradients."""
    monkeypatch.setattr(stepping, "BUCKET_BYTES", 0)


class Tied(nn.Module):
    """Its head is its embedding, one layer runs twice, and one runs only on request."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.embedding = nn.Embedding(70, 64)
        self.layer, self.rare = nn.Linear(64, 64), nn.Linear(64, 64)
        self.frozen = nn.Parameter(torch.ones(64), requires_grad=False)
        self.reentrant = reentrant

    def block(self, x):
        return x + self.layer(x).tanh()

    def forward(self, tokens, rare=False):
        x = self.embedding(tokens) * self.frozen
        for _ in range(2):
            if self.reentrant is None:
                x = self.block(x)
            else:
                x = checkpoint(self.block, x, use_reentrant=self.reentrant)
        x = self.rare(x) if rare else x
        return fusestep.linear_cross_entropy(x, self.embedding.weight, tokens.roll(1))


def everything(model, optimizer):
    return copy.deepcopy(
        (model.state_dict(), dict(sorted(optimizer.state_dict()["state"].items())))
    )


def train(model, in_backward, **options):
    model, hooks = copy.deepcopy(model), []
    groups = [{"params": [p], "weight_decay": 0.1 * i} for i, p in enumerate(model.parameters())]
    optimizer = fusestep.AdamW(groups, 0.01, **options)
    optimizer.register_step_pre_hook(lambda *_: hooks.append("before"))
    optimizer.register_step_post_hook(lambda *_: hooks.append("after"))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 5)
    for early, last in torch.randint(70, (3, 2, 9), generator=torch.manual_seed(0)):
        model(early, rare=True).backward()
        if in_backward:
            with optimizer.step_in_backward():
                model(last).backward()
            assert all(param.grad is None for param in model.parameters())
        else:
            model(last).backward()
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
    assert hooks == ["before", "after"] * 3
    return everything(model, optimizer)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"amsgrad": True}),
        (torch.bfloat16, {"weight_update": "split", "fused": True}),
        (torch.bfloat16, {"weight_update": "stochastic", "state_dtype": "8bit"}),
    ],
    ids=["float32", "split", "8bit"],
)
def test_it_equals_backward_and_step(dtype, options, reentrant):
    model = Tied(reentrant).to(dtype)
    assert_same(train(model, True, **options), train(model, False, **options))


def test_on_each_back_end(backend, kernel_calls):
    results = []
    for in_backward in (True, False):
        params = [torch.ones(size, dtype=torch.bfloat16, requires_grad=True) for size in (9, 4100)]
        optimizer = fusestep.AdamW(params, weight_update="stochastic", state_dtype="8bit")
        with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
            sum(param.sin().sum() for param in params).backward()
        optimizer.step()
        results.append(params)
    assert_same(*results)
    assert [name for _, name in kernel_calls] == ["adam"] * 4


def test_reentrant_checkpointing_is_right_and_says_that_it_saves_nothing():
    model = Tied(reentrant=True)
    with pytest.warns(UserWarning, match="use_reentrant=False"):
        assert_same(train(model, True), train(model, False))


def test_a_compiled_model():
    model = Tied()
    model.block = torch.compile(nn.Tanh(), backend="aot_eager", fullgraph=True)
    assert_same(train(model, True), train(model, False))


@pytest.mark.parametrize("compiled", ["the block", "what is inside it"])
def test_under_torch_compile_each_method_is_still_itself(compiled):
    def loss_and_backward():
        total = weight.sum()
        for method in (torch.Tensor.abs, torch.Tensor.neg):
            torch._dynamo.graph_break()  # in a loop, so this frame runs eagerly
            total = method(total)
        total.backward()
        return total

    def step(inside):
        with optimizer.step_in_backward():
            direct = weight.sum().abs().neg()
            return direct, inside()

    torch.compiler.reset()
    weight = torch.ones(2, requires_grad=True)
    optimizer = fusestep.Adam([weight], 0.5)
    for expected in (-2, -3):
        if compiled == "the block":
            losses = torch.compile(step, backend="aot_eager")(loss_and_backward)
        else:
            losses = step(torch.compile(loss_and_backward, backend="aot_eager"))
        assert [loss.item() for loss in losses] == pytest.approx([expected] * 2)
    assert weight.tolist() == pytest.approx([2, 2])


def test_a_gradient_is_freed_before_the_next_layers_is_made():
    model, held = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(5))), []
    for param in model.parameters():
        param.register_hook(lambda _: held.append(sum(m.weight.grad is not None for m in model)))
    optimizer = fusestep.AdamW(model.parameters())
    with optimizer.step_in_backward():
        model(torch.ones(4)).sum().backward()
    model(torch.ones(4)).sum().backward()  # the hooks have gone
    assert held == [0] * 5 + [0, 1, 2, 3, 4]
    assert all(state["step"] == 1 for state in optimizer.state.values())
    assert len(pickle.loads(pickle.dumps(optimizer)).state) == 5


def test_small_gradients_wait_for_one_bucket_at_most(monkeypatch, kernel_calls):
    monkeypatch.setattr(stepping, "BUCKET_BYTES", 3 * 4 * 4 * 4)
    model, held = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(7))), []
    plain = copy.deepcopy(model)
    for param in model.parameters():
        param.register_hook(lambda _: held.append(sum(m.weight.grad is not None for m in model)))
    with fusestep.AdamW(model.parameters()).step_in_backward():
        model(torch.ones(4)).sum().backward()
    assert held == [0, 1, 2, 0, 1, 2, 0]
    assert len(kernel_calls) == 3
    plain(torch.ones(4)).sum().backward()
    fusestep.AdamW(plain.parameters()).step()
    assert_same(model.state_dict(), plain.state_dict())


class KeepsItsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weights):
        (ctx.weight,) = weights
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight.T, None


EARLY_READS = {
    "data": lambda x, w: x @ w.data,
    "a view of data": lambda x, w: x * w.data[1],
    "detach": lambda x, w: x @ w.detach(),
    "a second leaf": lambda x, w: x @ w.data.requires_grad_().T,
    "an attribute": lambda x, w: KeepsItsWeight.apply(x, [w]),
    "checkpointed data": lambda x, w: checkpoint(lambda x: x @ w.data, x, use_reentrant=False),
    "checkpointed": lambda x, w: checkpoint(lambda x: x @ w.T.detach(), x, use_reentrant=False),
}


@pytest.mark.parametrize("read", EARLY_READS)
def test_an_earlier_layer_that_reads_a_weight_outside_autograd_sees_its_old_value(read):
    results, freed = [], []
    for in_backward in (True, False):
        torch.manual_seed(0)
        first, shared, last = params = [torch.randn(4, 4, requires_grad=True) for _ in range(3)]
        first.register_hook(lambda _, last=last: freed.append(last.grad is None))
        optimizer = fusestep.Adam(params, 0.5)
        with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
            (EARLY_READS[read](first.sin(), shared) @ shared @ last).square().sum().backward()
        optimizer.step()
        results.append([optimizer.state[param] for param in params])
    assert_same(*results)
    assert freed == [True, False]  # the other weights do not wait


def test_a_compiled_layers_own_weights_do_not_wait():
    layers, freed = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
    layers[0].weight.register_hook(lambda _: freed.append(layers[1].weight.grad is None))
    layers[1].compile(backend="aot_eager")
    with fusestep.Adam(layers.parameters()).step_in_backward():
        layers(torch.ones(2, 4)).sum().backward()
    assert freed == [True]


def test_two_optimizers_share_a_backward():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    with fusestep.Adam([a], 0.5).step_in_backward(), fusestep.Adam([b], 0.25).step_in_backward():
        (a * b).sum().backward()
    assert (a.tolist(), b.tolist()) == ([0.5] * 2, [0.75] * 2)


def scaled(loss):
    return torch.amp.GradScaler("cpu").scale(loss)


def scaled_under_hooks(loss):
    with torch.autograd.graph.save_on_cpu():
        return scaled(loss)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"max_grad_norm": 1.0}, None, "max_grad_norm"),
        ({"max_grad_norm": float("inf")}, None, "max_grad_norm"),
        ({}, scaled, "loss scaler"),
        ({}, scaled_under_hooks, "loss scaler"),
        ({}, lambda loss: torch.stack([scaled(loss), loss]).double().mean(), "loss scaler"),
        ({"fused": True}, lambda loss: scaled(loss) / 4, "loss scaler"),
    ],
)
def test_what_cannot_be_right_raises_before_anything_moves(options, change, message):
    model = Tied()
    optimizer = fusestep.AdamW(model.parameters(), **options)
    before, loss = everything(model, optimizer), model(torch.arange(9))
    loss = change(loss) if change else loss
    with pytest.raises(RuntimeError, match=message), optimizer.step_in_backward():
        loss.backward()
    assert_same(everything(model, optimizer), before)


def test_a_tensor_that_could_be_a_loss_scale_needs_the_callers_word():
    weight = torch.ones(2, requires_grad=True)
    optimizer = fusestep.Adam([weight], 0.25)
    with pytest.raises(RuntimeError, match="gradients_are_final"), optimizer.step_in_backward():
        (weight.sum() * torch.tensor(3.0)).backward()
    with optimizer.step_in_backward(gradients_are_final=True):
        (weight.sum() * torch.tensor(3.0)).backward()
    with optimizer.step_in_backward():
        ((weight * torch.ones(2)).sum() * 6 / torch.tensor(2.0)).backward()
    assert weight.tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch hides this call from modes")
def test_backward_on_several_losses():
    weight = torch.ones(2, requires_grad=True)
    with fusestep.Adam([weight], 0.5).step_in_backward():
        torch.autograd.backward([weight[0].exp(), weight[1].neg()])
    assert weight.tolist() == pytest.approx([0.5, 1.5])


def test_a_backward_that_the_block_did_not_see_may_have_been_scaled():
    weight = torch.ones(2, requires_grad=True)
    optimizer = fusestep.Adam([weight], 0.5)
    weight.sum().backward()
    with pytest.raises(RuntimeError, match="did not see backward"), optimizer.step_in_backward():
        pass
    with optimizer.step_in_backward(gradients_are_final=True):
        pass
    assert weight.tolist() == [0.5, 0.5]


def test_parameters_that_share_memory_are_refused():
    memory = torch.ones(6)
    optimizer = fusestep.Adam([nn.Parameter(memory[:4]), nn.Parameter(memory[2:])])
    with pytest.raises(ValueError, match="parameter 0 and parameter 1"):
        optimizer.step_in_backward().__enter__()


def test_a_parameter_is_never_stepped_twice():
    weight = torch.ones(2, requires_grad=True)
    optimizer = fusestep.Adam([weight], 0.25)
    with optimizer.step_in_backward():
        with pytest.raises(RuntimeError, match="open already"), optimizer.step_in_backward():
            pass
        weight.sum().backward()
        with pytest.raises(RuntimeError, match="its second"):
            weight.sum().backward()
        optimizer.step()
    assert weight.tolist() == [0.75, 0.75]

    def backward_inside(_):
        with torch.enable_grad():
            weight.sum().backward()

    loss = weight.sum()
    loss.register_hook(backward_inside)
    with pytest.raises(RuntimeError, match="second gradient"), optimizer.step_in_backward():
        loss.backward()
    assert optimizer.state[weight]["step"] == 2


def test_an_exception_midway_leaves_whole_steps_and_a_usable_optimizer():
    first, second = (nn.Linear(4, 4, bias=False) for _ in range(2))
    optimizer = fusestep.AdamW([first.weight, second.weight])
    hidden, before = first(torch.ones(4)), first.weight.clone()
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), optimizer.step_in_backward():
        second(hidden).sum().backward()
    assert torch.equal(first.weight, before)
    with warnings.catch_warnings(action="error"), optimizer.step_in_backward():
        second(first(torch.ones(4))).sum().backward()
    assert [optimizer.state[layer.weight]["step"] for layer in (first, second)] == [1, 2]


def test_a_detached_weight_that_a_hook_has_packed_is_seen():
    def first_moment(in_backward):
        torch.manual_seed(0)
        x, weight = (torch.nn.Parameter(torch.randn(rows, 1024) / 32) for rows in (4, 1024))
        optimizer = fusestep.Adam([x, weight])
        with torch.autograd.graph.save_on_cpu():
            loss = ((x @ weight.data).tanh() @ weight).square().mean()
        if in_backward:
            with optimizer.step_in_backward():
                loss.backward()
        else:
            loss.backward()
            optimizer.step()
        return optimizer.state[x]["exp_avg"]

    assert torch.equal(first_moment(True), first_moment(False))
