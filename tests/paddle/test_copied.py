"""`fusestep convert` on calls as programs hold them, and the layer. Both meet real Paddle."""

import importlib.util
import io

import pytest

from fusestep.cli import main
from fusestep.paddle import to_torch
from tests.helpers import run_python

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
    ],
)
def test_a_call_as_it_is_typed(text, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(text))
    assert main(["convert", text]) == main(["convert"]) == 0
    assert capsys.readouterr().out == 2 * SOFT


def test_nothing_in_it_is_run_or_written_out(tmp_path, capsys):
    marker = tmp_path / "marker"
    assert main(["convert", f"F.cross_entropy(open({str(marker)!r}, 'w'), y, name='\"\"\"')"]) == 0
    assert (capsys.readouterr().out, marker.exists()) == (to_torch(), False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("F.cross_entropy(x, y, ignore_index=self.pad)", "ignore_index is the variable `self.pad`"),
        ("nn.CrossEntropyLoss(w, PAD)", "ignore_index is the variable `PAD`"),
        ("F.cross_entropy(x, y, axis=x.ndim - 1)", "axis is the expression `x.ndim - 1`"),
        ("F.cross_entropy(x, y, **options)", "`**options` may hold options"),
        ("F.cross_entropy(*batch)", "`*batch` may hold options"),
        ("F.cross_entropy(x, y, axis=1, axis=2)", "repeated"),
        ("F.cross_entropy(x, y, dim=1)", "'dim'"),
        ("F.cross_entropy(x, y, reduction='avg')", "avg"),
        ("nn.CrossEntropyLoss(None, False)", "ignore_index is False"),
        ("torch.nn.functional.cross_entropy(x, y)", "torch.nn.functional.cross_entropy is not"),
        ("fluid.layers.cross_entropy(x, y)", "not supported"),
        ("F.cross_entropy(x, y) + F.cross_entropy(a, b)", "found 2 calls"),
        ("F.cross_entropy(x, y", "never closed"),
        ("", "without a call"),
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
            exec(convert_call(call), converted)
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
