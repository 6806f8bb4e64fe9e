"""Models that do more around their heads than the usual ones. Each must act as unpatched."""

import copy
import pickle
import pickletools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep.bench.timing import Contender, peak_bytes
from tests.hf.models import assert_same, batch, patched, tiny, transformers
from tests.hf.test_deferred import flat, standard

pytestmark = pytest.mark.filterwarnings("ignore:fusestep")


class Scripted(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        hidden = self.model(input_ids).last_hidden_state
        loss, logits = self.script(self, hidden * 1, labels)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def usual(model, hidden, labels):
    logits = model.lm_head(hidden)
    return flat(logits, labels), logits


def scripted(script=usual):
    torch.manual_seed(0)
    model = Scripted(tiny().config).train()
    model.lm_head.weight.data.normal_(0, 0.7)
    model.offsets = torch.nn.Parameter(torch.randn(101))
    model.script = script
    return model


def pair(script, foreseen=False, **options):
    """Unless it is foreseen, the script changes after the rehearsal, so the real call must cope."""
    model = patched(scripted(script if foreseen else usual), **options)
    model.script = script
    return model, scripted(script)


def changes_its_operands(model, hidden, labels):
    model.lm_head.weight.requires_grad_(False)  # or torch would need the hidden state for backward
    bias = model.offsets * 1
    logits = model.lm_head(hidden) + bias
    hidden.mul_(3)
    bias.zero_()
    return flat(logits, labels), logits


def asks_for_types(model, hidden, labels):
    head = model.lm_head
    is_plain = isinstance(head, torch.nn.Linear) and type(head) is torch.nn.Linear
    logits = head(hidden) * (
        1 if is_plain and head is dict(model.named_children())["lm_head"] else 2
    )
    return flat(logits, labels) * (1 if torch.is_tensor(logits) else 2), logits


def adds_an_integer_mask(model, hidden, labels):
    logits = model.lm_head(hidden)
    logits += torch.arange(101) > 50
    logits = logits + torch.arange(101) % 3 * -4
    return flat(logits, labels), logits


def calls_our_loss(model, hidden, labels):
    logits = model.lm_head(hidden)
    return fusestep.cross_entropy(logits, labels, dim=-1, z_loss=0.1), logits


def checkpoints(loss, with_head, reentrant):
    def script(model, hidden, labels):
        def region(x):
            return loss(model, model.lm_head(x) if with_head else x, labels)

        x = hidden if with_head else model.lm_head(hidden)
        return checkpoint(region, x, use_reentrant=reentrant), None

    return script


def own_loss(model, logits, labels):
    return flat(logits, labels)


FUSED = [changes_its_operands, asks_for_types, adds_an_integer_mask]
UNFUSED = {
    "our loss": calls_our_loss,
    "checkpoint": checkpoints(own_loss, with_head=True, reentrant=False),
    "checkpoint of loss_function": checkpoints(standard, with_head=True, reentrant=False),
    "checkpoint of the loss alone": checkpoints(standard, with_head=False, reentrant=False),
    "reentrant checkpoint": checkpoints(standard, with_head=True, reentrant=True),
}


@pytest.mark.parametrize(
    "script", [*FUSED, *UNFUSED.values()], ids=[*(script.__name__ for script in FUSED), *UNFUSED]
)
@pytest.mark.parametrize("foreseen", [False, True])
def test_it_gives_stocks_numbers_and_says_whether_it_fused(script, foreseen):
    model, stock = pair(script, foreseen)
    assert_same(model, stock, batch())
    assert fusestep.hf.status(model).fused == (script in FUSED)


@pytest.mark.parametrize("name", [name for name in UNFUSED if "checkpoint" in name])
def test_options_cannot_reach_a_loss_that_backward_computes_again(name):
    with pytest.raises(RuntimeError, match="in a checkpoint"):
        pair(UNFUSED[name], z_loss=0.1)[0](**batch())


def test_compiled_a_model_that_asks_for_the_type_gets_real_logits():
    def script(model, hidden, labels):
        logits = model.lm_head(hidden)
        return standard(model, logits, labels) * (1 if torch.is_tensor(logits) else 2), logits

    torch.compiler.reset()
    model, stock = pair(script, foreseen=True)
    model.compile(backend="eager")
    assert_same(model, stock, batch())


def test_logits_that_the_model_keeps_have_the_forwards_values():
    def script(model, hidden, labels):
        loss, model.last_logits = usual(model, hidden, labels)
        return loss, None

    models = pair(script)
    for model in models:
        model(**batch())
        model.lm_head.weight.data.mul_(2)
    torch.testing.assert_close(*(model.last_logits.clone() for model in models))
    assert "keeps its logits" in fusestep.hf.status(models[0]).reason


@pytest.mark.filterwarnings("error:fusestep")
def test_an_exception_that_a_layer_caught_does_not_pass_for_keeping_the_logits():
    def optional_import():
        try:
            raise ImportError
        except ImportError as error:
            failure = error  # This cycle holds every caller's frame, until it is collected.
        return failure is None

    def script(model, hidden, labels):
        optional_import()
        logits = model.lm_head(hidden)
        return standard(model, logits, labels), logits

    for foreseen in (True, False):
        model, stock = pair(script, foreseen=foreseen)
        assert_same(model, stock, batch())
        assert fusestep.hf.status(model).fused


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: logits)
    backward = staticmethod(lambda ctx, grad: -grad)


def changes_the_weight(model, hidden, labels):
    logits = model.lm_head(hidden)
    model.lm_head.weight.detach().mul_(2)
    return flat(logits, labels), logits


def hooks_after_the_loss(model, hidden, labels):
    loss, logits = usual(model, hidden, labels)
    logits.register_hook(lambda grad: 2 * grad)
    return loss, logits


def passes_through_a_function(model, hidden, labels):
    return flat(Identity.apply(model.lm_head(hidden)), labels), None


@pytest.mark.parametrize(
    "script", [changes_the_weight, hooks_after_the_loss, passes_through_a_function]
)
def test_what_is_past_mending_stops(script):
    with pytest.raises(RuntimeError, match="fusestep"):
        pair(script)[0](**batch())


def test_a_global_hook_sees_the_head():
    def doubled(module, arguments, output):
        return output * 2 if getattr(module, "out_features", None) == 101 else None

    model, stock = pair(usual)
    with torch.nn.modules.module.register_module_forward_hook(doubled):
        assert_same(model, stock, batch())
    assert "global module hook" in fusestep.hf.status(model).reason


# Each step takes the model, the tensors that the program holds so far, and a source of choices.
STEPS = [
    lambda m, held, pick: held.append(pick(held).view(-1, 101).view(3, 9, 101)),
    lambda m, held, pick: held.append(pick(held).transpose(0, 1).transpose(1, 0)),
    lambda m, held, pick: held.append(pick(held)[:, :, :]),
    lambda m, held, pick: held.append(pick(held)[torch.tensor([2, 0, 1])]),
    lambda m, held, pick: held.append(pick(held).contiguous()),
    lambda m, held, pick: held.append(pick(held).clone()),
    lambda m, held, pick: held.append(pick(held).double().float()),
    lambda m, held, pick: held.append(pick(held) * pick([-0.5, 2])),
    lambda m, held, pick: held.append(pick(held) / 3 + m.offsets),
    lambda m, held, pick: held.append(pick(held) + pick(held) * 0.5),
    lambda m, held, pick: held.append(pick(held).tanh() * 3),
    lambda m, held, pick: held.append(pick(held) + m.scratch),
    lambda m, held, pick: pick(held).__iadd__(m.offsets),
    lambda m, held, pick: pick(held).__iadd__(m.scratch),
    lambda m, held, pick: m.scratch.add_(torch.linspace(-1, 1, 101)),
]
UNFUSED_STEPS = [
    lambda m, held, pick: pick(held).mul_(0.5),
    lambda m, held, pick: pick(held).__setitem__((..., 5), -9.0),
    lambda m, held, pick: pick(held).data.add_(torch.linspace(0, 1, 101)),
    lambda m, held, pick: pick(held).register_hook(lambda grad: grad * 1.5),
    lambda m, held, pick: held.append(pick(held).detach() + pick(held)),
    lambda m, held, pick: held.append(pick(held).log_softmax(-1) * 1),
]


def random_program(seed):
    def script(model, hidden, labels):
        choices, model.scratch = random.Random(seed), torch.zeros(101)
        held, loss = [model.lm_head(hidden)], 0
        for _ in range(choices.randrange(1, 7)):
            steps = choices.choices([STEPS, UNFUSED_STEPS, None], [8, 1, 1])[0]
            if steps is None:  # a second use
                loss = loss + flat(choices.choice(held), labels)
            else:
                choices.choice(steps)(model, held, choices.choice)
        return loss + flat(choices.choice(held[-2:]), labels), held[0]

    return script


def test_random_programs_between_the_head_and_the_loss():
    (model, stock), outcomes = pair(usual), []
    for seed in range(200):
        model.script = stock.script = random_program(seed)
        try:
            assert_same(model, stock, batch())
            outcomes.append(fusestep.hf.status(model).fused)
        except RuntimeError as error:
            assert "would miss their gradient" in str(error), seed
    assert outcomes.count(True) > 70 and outcomes.count(False) > 50 and len(outcomes) > 190


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_each_thread_has_its_own_call(family):
    model, inputs = patched(tiny(family), z_loss=0.1), batch()
    loss, logits = model(**inputs).loss, model(inputs["input_ids"]).logits
    # All the threads are inside the model at once, before its head and after it.
    together = threading.Barrier(3, timeout=60)
    model.base_model.register_forward_hook(lambda *_: [together.wait(), None][1])

    def labelled():
        with fusestep.hf.count_tokens(model) as counts:
            outputs = model(**inputs)
        assert outputs.logits is None and counts.total <= inputs["labels"].numel()
        torch.testing.assert_close(outputs.loss, loss)

    def unlabelled():
        torch.testing.assert_close(model(inputs["input_ids"]).logits, logits)

    with ThreadPoolExecutor(3) as pool:
        for _ in range(10):
            for job in [pool.submit(call) for call in (labelled, labelled, unlabelled)]:
                job.result()
    assert "_loss_function" not in vars(model)
    assert not any("forward" in vars(module) for module in list(model.modules())[1:])


def test_a_pickle_holds_the_options_and_no_findings():
    model = patched(tiny(), z_loss=0.1)
    with fusestep.hf.count_tokens(model):
        model(**batch())
        stream = pickle.dumps(model, protocol=2)
    names = {name for _, name, _ in pickletools.genops(stream) if str(name).startswith("fusestep.")}
    stored = {"Patch", "BoundForward", "patched_forward", "notice_copy", "require_our_forward"}
    assert {name.split()[1] for name in names} == stored
    assert_same(pickle.loads(stream), model, batch())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the graph has breaks before torch 2.13")
def test_a_copy_compiles_whole_at_its_first_call():
    torch.compiler.reset()
    model = copy.deepcopy(patched(tiny()))
    model.compile(backend="eager", fullgraph=True)
    assert model(**batch()).logits is None


def test_status_and_strict_name_the_true_cause():
    model, inputs = patched(tiny()), batch()
    model(inputs["input_ids"])
    assert "fusestep.hf.Trainer" in fusestep.hf.status(model).reason
    model(**inputs)
    loss = model.eval()(**inputs).loss
    assert fusestep.hf.status(model)  # that may have been an evaluation
    loss.backward()
    assert "model.train()" in fusestep.hf.status(model).reason

    strict = patched(tiny(), strict=True)
    with pytest.raises(RuntimeError, match=r"without labels.*label_smoothing_factor"):
        strict(inputs["input_ids"])
    with pytest.raises(RuntimeError, match="evaluation mode"):
        strict.eval()(**inputs).loss.backward()


def test_loss_only_measures_a_perplexity_without_logits(no_kept_buffers):
    stock, inputs = tiny(vocab_size=20_000).eval(), batch(8, 64)
    model, logits_bytes = patched(stock, max_scratch_bytes=1 << 20), 8 * 64 * 20_000 * 4
    with torch.no_grad():
        with fusestep.hf.loss_only(model):
            outputs = model(**inputs)
            assert peak_bytes(Contender(lambda: model(**inputs)), "cpu") < logits_bytes / 20
        assert outputs.logits is None and model(**inputs).logits is not None
        torch.testing.assert_close(outputs.loss, stock(**inputs).loss)
    with pytest.raises(ValueError, match="not patched"), fusestep.hf.loss_only(stock):
        pass


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_no_other_output_takes_the_position_of_the_logits(family):
    inputs = batch() | {"output_hidden_states": True}
    ours = fusestep.hf.patch(tiny(family))(**inputs)
    assert list(ours) == list(tiny(family)(**inputs))
    assert ours[1] is None and ours["logits"] is None
