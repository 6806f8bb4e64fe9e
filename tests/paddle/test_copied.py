"""`fusestep convert` on calls as programs hold them, and the layer. Both meet real Paddle."""

import importlib.util
import io
import random

import pytest
import torch

from fusestep._kernels import use_backend
from fusestep.cli import main
from fusestep.paddle import cross_entropy, softmax_with_cross_entropy, to_torch
from fusestep.paddle.copied import convert_call
from tests.helpers import run_python

CALL = "F.cross_entropy(x, y, soft_label=True, reduction='sum')"
SOFT = to_torch(soft_label=True, reduction="sum")


@pytest.mark.parametrize(
    "text",
    [
        'F.cross_entropy(logits, label, soft_label=True, axis=-1, reduction="sum")',
        "paddle.nn.functional.cross_entropy(x[:, :-1], y.astype('f'), None, -100, 'sum', True)",
        "\t  loss += cross_entropy(input=f(x), target=y, reduction='sum', soft_label=1)  # (a, b",
        "    return F.cross_entropy(x, y, self.w, soft_label=True, reduction='sum', name=n) / 2",
        "  a = F.cross_entropy(\r\n x,  # é\r\n y,\r\n soft_label=True, reduction='sum',\r\n)\r\n",
        ">>> x = net(a)\n>>> F.cross_entropy(x, y,\n...     soft_label=True, reduction='sum')",
        "\ufeffloss=F.cross_entropy(x, y, \\\n    soft_label = True, reduction = 'sum'),",
        f"class Net:\n  @once\n  def cross_entropy(self, x, y):\n    return {CALL}\n",
        f"    with paddle.amp.auto_cast():\n        loss = {CALL}\n  else:\n    log(loss,",
        f'"""Not F.cross_entropy(a, b)."""\n{CALL}  # nor F.cross_entropy(a, b)',
        "\xa0\xa0loss\xa0=\xa0" + CALL.replace(" ", "\xa0"),
        "F.cross_entropy(x, y, soft_label=True, reduction=\u201csum\u201d, axis=\u22121)",
    ],
)
def test_a_call_as_it_is_typed(text, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert main(["convert", text]) == main(["convert"]) == 0
    assert capsys.readouterr().out == 2 * SOFT


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "gbk", "shift_jis"])
def test_a_call_as_it_is_saved(encoding, capsys, monkeypatch):
    data = f"# \u8a08\u7b97\r\nloss = {CALL}  # \u8868\r\n".encode(encoding)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert main(["convert"]) == 0
    assert capsys.readouterr().out == SOFT


def converted(text):
    exec(convert_call([text]), namespace := {})
    return namespace


def outcome(function, x, *tensors, **options):
    x = x.clone().requires_grad_()
    try:
        results = function(x, *tensors, **options)
    except (ValueError, RuntimeError, IndexError):
        return "refused"
    results = results if isinstance(results, tuple) else (results,)
    return [*results, *torch.autograd.grad(results[0].square().sum(), x)]


VALUES = {
    cross_entropy: {
        "ignore_index": [-100, 0, 1, 2**31],
        "reduction": ["mean", "sum", "none", "avg"],
        "soft_label": [False, True],
        "axis": [-1, 1],
        "use_softmax": [True, False],
        "label_smoothing": [0.0, 0.1, -0.1, 2.0],
    },
    softmax_with_cross_entropy: {
        "ignore_index": [-100, 1],
        "soft_label": [False, True],
        "axis": [-1, 1, 2],
        "numeric_stable_mode": [True, False],
        "return_softmax": [False, True],
    },
}


@pytest.mark.parametrize("api", VALUES, ids=lambda api: api.__name__)
def test_a_variable_is_right_for_any_value(api):
    """Whichever options are variables. tests/parity holds the dialect to Paddle."""
    draw, accepted = random.Random(0), 0
    for _ in range(1500):
        options = {name: draw.choice(values) for name, values in VALUES[api].items()}
        variables = {name: value for name, value in options.items() if draw.random() < 0.5}
        written = (f"{n}=self.a" if n in variables else f"{n}={v!r}" for n, v in options.items())
        x = torch.rand(draw.choice([0, 3, 3, 3]), 4, 4, dtype=torch.float64) + 0.1
        label = torch.randint(4, x.shape[:2])
        if options["soft_label"]:
            label = torch.rand_like(x) * (x > 0.4)
        elif api is softmax_with_cross_entropy:
            label = label.unsqueeze(options["axis"])
        weight = [torch.rand(4).double()] * (api is cross_entropy and draw.random() < 0.5)
        with use_backend("reference"):
            expected = outcome(api, x, label, *weight, **options)
        try:
            function = converted(f"F.{api.__name__}(x, y, {', '.join(written)})")[api.__name__]
        except ValueError:
            assert expected == "refused", options
            continue
        found = outcome(function, x, label, *weight, **variables)
        if expected == "refused":
            assert found == "refused", (options, variables)
        else:
            torch.testing.assert_close(found, expected, equal_nan=True, msg=str(options))
            accepted += 1
    assert accepted > 400


def test_a_variable_must_be_given_and_a_layer_holds_it():
    x, y = torch.randn(3, 5), torch.tensor([1, 4, 1])
    source = converted("nn.CrossEntropyLoss(w, cfg.pad + 1, axis=-1)")
    with pytest.raises(TypeError, match="ignore_index"):
        source["cross_entropy"](x, y)
    layer = source["CrossEntropyLoss"](ignore_index=1)
    torch.testing.assert_close(layer(x, y), -x[1].log_softmax(0)[4])


def test_nothing_in_it_is_run_or_written_out(tmp_path, capsys):
    marker = tmp_path / "marker"
    assert main(["convert", f"F.cross_entropy(open({str(marker)!r}, 'w'), y, name='\"\"\"')"]) == 0
    assert (capsys.readouterr().out, marker.exists()) == (to_torch(), False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("F.cross_entropy(x, y, **options)", "`**options` may hold options"),
        ("F.cross_entropy(*batch)", "`*batch` may hold options"),
        ("F.cross_entropy(x, y, axis=1, axis=2)", "line 1, column 31: axis is given twice"),
        ("F.cross_entropy(x, y, dim=1)", "'dim'"),
        ("F.cross_entropy(x, y, reduction='avg')", "avg"),
        ("nn.CrossEntropyLoss(None, False)", "ignore_index is False"),
        ("torch.nn.functional.cross_entropy(x, y)", "torch.nn.functional.cross_entropy is not"),
        ("fluid.layers.cross_entropy(x, y)", "not supported"),
        ("F.cross_entropy(x, y) + F.cross_entropy(a, b)", "more than one call"),
        (2 * 'paddle.nn.functional.cross_entropy(Tensor([2],"int8"), y) # a\n', "more than one"),
        ("def f():\n  é = F.cross_entropy(é, y, **k)", "line 2, column 29: `**k`"),
        (">>> F.cross_entropy(x,\n...   y, 1 2)", "line 2, column 10: invalid syntax"),
        ("F.cross_entropy(" + "[" * 40 + "]" * 40 + ")", "column 48: brackets are nested more"),
        ("F.cross_entropy(x, y", "never closed"),
        ("", "no call"),
        pytest.param("F.cross_entropy(x, " + "-" * 90_000 + "1)", "nested too deeply", id="deep"),
        pytest.param("x" * 100_001, "longer than", id="long"),
    ],
)
def test_what_cannot_be_converted_is_named(text, message, capsys):
    assert main(["convert", text]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle")
def test_the_layer_and_its_conversion_are_paddles_and_paddles_tensors_are_named():
    run_python("""
        import numpy as np, paddle, pytest, torch, fusestep
        from fusestep.paddle.copied import convert_call

        random = np.random.default_rng(0)
        x, w = random.normal(size=(6, 5, 5)) * 30, random.random(5)
        hard, soft = random.integers(5, size=(6, 5)), random.random(x.shape)

        def run(tensor, layer, label):
            logits = tensor(x)
            logits.requires_grad = True
            loss = layer(logits, label=tensor(label))
            loss.backward(tensor(np.random.default_rng(1).normal(size=tuple(loss.shape))))
            return loss.detach().numpy(), logits.grad.numpy()

        for label, arguments in [
            (hard, ""),
            (hard, "ignore_index=0"),
            (hard, "w, 1, 'sum', False, 1"),
            (hard, "weight=w, label_smoothing=0.1, name='a'"),
            (soft, "None, -100, 'none', True"),
            (soft, "w, soft_label=True, use_softmax=True, axis=1"),
        ]:
            call, converted = f"paddle.nn.CrossEntropyLoss({arguments})", {}
            exec(convert_call([call]), converted)
            weight = torch.tensor(w) if "w" in arguments else None
            ours = eval(call.replace("paddle.nn", "fusestep.paddle"), {**vars(), "w": weight})
            theirs = eval(call, {"paddle": paddle, "w": paddle.to_tensor(w)})
            expected = run(paddle.to_tensor, theirs, label)
            for layer in (ours, converted["CrossEntropyLoss"](weight)):
                assert not layer.state_dict()
                for a, b in zip(run(torch.tensor, layer, label), expected, strict=True):
                    assert np.shape(a) == np.shape(b), call
                    assert np.asarray(a).dtype == np.asarray(b).dtype, call
                    np.testing.assert_allclose(a, b, 1e-12, 1e-13, err_msg=call)

        theirs, mine = paddle.to_tensor(x), torch.tensor(x)
        for call in (
            lambda: fusestep.paddle.cross_entropy(theirs, torch.tensor(hard)),
            lambda: fusestep.paddle.softmax_with_cross_entropy(mine, theirs, True),
            lambda: fusestep.paddle.CrossEntropyLoss(paddle.nn.Linear(1, 5).bias),
            lambda: fusestep.paddle.CrossEntropyLoss()(mine, paddle.to_tensor(hard)),
            lambda: fusestep.cross_entropy(theirs, mine),
        ):
            with pytest.raises(TypeError, match=r"a Paddle tensor.*torch.from_dlpack"):
                call()
        theirs.stop_gradient = False
        assert torch.from_dlpack(theirs.detach()).equal(mine)
    """)
