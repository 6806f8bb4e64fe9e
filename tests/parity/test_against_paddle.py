"""Real Paddle against the converter and the dialect, and the tester against planted faults."""

import functools
import importlib.util
import itertools
import json
import shlex
from collections import Counter

import pytest

from fusestep.cli import main
from fusestep.parity.command import judge_line
from fusestep.parity.verdicts import Settings
from fusestep.parity.worker import Worker
from tests.helpers import SHARED

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle")


@pytest.fixture(scope="module")
def judge():
    with Worker() as worker:
        yield lambda text, **settings: judge_line(text, Settings(**settings), worker)


def line(x, label, weight=None, api="cross_entropy", **options):
    tensors = [
        f'Tensor({list(shape)}, "{dtype}")' for shape, dtype in filter(None, (x, label, weight))
    ]
    arguments = [*tensors, *(f"{name}={value!r}" for name, value in options.items())]
    return f"paddle.nn.functional.{api}({', '.join(arguments)})"


def labels_for(shape, axis, dtype):
    axis %= len(shape)
    other = "float64" if dtype == "float32" else "float32"
    yield shape[:axis] + shape[axis + 1 :], "int64"
    yield (*shape[:axis], 1, *shape[axis + 1 :]), "int32"
    yield shape, dtype
    yield shape, other


def assert_all_agree(judge, lines, least_passes):
    outcomes = {text: judge(text) for text in lines}
    failures = [(text, o.detail) for text, o in outcomes.items() if o.verdict.fails]
    assert not failures, (len(failures), failures[:: max(1, len(failures) // 6)])
    assert Counter(o.verdict for o in outcomes.values())["pass"] >= least_passes


LAYOUTS = [((9, 37), -1), ((5,), 0), ((2, 5, 3), 1), ((4, 3, 4), -3), ((3, 4, 4), 1), ((0, 3), 1)]


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "stride"),
    [
        ("float32", *LAYOUTS[0], 1),
        *(("float32", *layout, 5) for layout in LAYOUTS[1:]),
        ("float64", *LAYOUTS[0], 5),
        *(pytest.param("float64", *layout, 1, marks=pytest.mark.slow) for layout in LAYOUTS),
    ],
)
def test_every_combination_of_flags(judge, dtype, shape, axis, stride):
    flags = {
        "soft_label": [False, True],
        "use_softmax": [True, False],
        "label_smoothing": [0.0, 0.1],
        "ignore_index": [-100, 0, 1],
        "reduction": ["mean", "sum", "none"],
    }
    weights = [None, ((shape[axis],), "float32"), ((shape[axis],), "float64")]
    lines = [
        line((shape, dtype), label, weight, axis=axis, **dict(zip(flags, values, strict=True)))
        for values in itertools.product(*flags.values())
        for label in labels_for(shape, axis, dtype)
        for weight in weights
    ]
    # The stride shares no factor with the number of any flag's values, so it meets them all.
    assert_all_agree(judge, lines[::stride], least_passes=150 / stride)


def test_softmax_with_cross_entropy(judge):
    flags = {
        "soft_label": [False, True],
        "ignore_index": [-100, 1],
        "numeric_stable_mode": [True, False],
        "return_softmax": [False, True],
    }
    lines = [
        line(
            (shape, "float32"),
            label,
            api="softmax_with_cross_entropy",
            axis=axis,
            **dict(zip(flags, v, strict=True)),
        )
        for v in itertools.product(*flags.values())
        for shape, axis in [((6, 40), -1), ((2, 5, 3), 1), ((2, 3), 1), ((4, 1), -1)]
        for label in labels_for(shape, axis, "float32")
    ]
    assert_all_agree(judge, lines, least_passes=50)


@pytest.mark.parametrize(
    ("shape", "label", "weight"),
    [
        ((3, 2, 2, 5), ((3, 2, 2), "int64"), None),
        ((4, 3), ((4, 3), "float64"), None),
        ((4, 3), ((4, 3), "float64"), ((3,), "float64")),
        ((4, 3), ((4,), "int64"), ((3,), "float64")),
    ],
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_float64_smoothing_gaps_are_closed(judge, shape, label, weight, reduction):
    text = line(
        (shape, "float64"), label, weight, soft_label=True, label_smoothing=0.1, reduction=reduction
    )
    for seed in range(20):
        upstream_logits = judge(text, seed=seed, atol=1e-14, rtol=0, logit_ranges=(0.6,))
        assert upstream_logits.verdict == "pass", upstream_logits.detail
        # Sharp logits give losses past 64, where one ULP is already 1.4e-14.
        sharp_logits = judge(text, seed=seed, atol=1e-14, rtol=4.5e-16)
        assert sharp_logits.verdict == "pass", sharp_logits.detail


@pytest.mark.parametrize("name", ["paddle_configs.txt", "paddle_configs_empty.txt"])
def test_the_upstream_config_lists(name, capsys):
    if not (SHARED / name).exists():
        pytest.skip("the lists are not distributed with fusestep")
    assert main(["parity", str(SHARED / name), "--max-elements", "2e4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["counts"]["pass"] > 100


def planted(old, new, call):
    source = call.source()
    assert old in source
    return source.replace(old, new)


X, HARD, SOFT, WEIGHT = (
    ((16, 7), "float32"),
    ((16,), "int64"),
    ((16, 7), "float32"),
    ((7,), "float32"),
)
WIDE = ((16, 7), "float64")


@pytest.mark.parametrize(
    ("text", "old", "new", "verdict"),
    [
        (line(X, HARD), "divisor = loss.numel()", "divisor = (~ignored).sum()", "accuracy_error"),
        (line(X, HARD, reduction="none"), "min=-64", "min=-1000", "accuracy_error"),
        (line(X, HARD, WEIGHT), "divisor = row_weight.sum()", "pass", "accuracy_error"),
        (line(X, SOFT, soft_label=True), "(total - total.detach())", "0", "accuracy_error"),
        (
            line(X, SOFT, soft_label=True, ignore_index=0),
            "label != 0",
            "label != 9",
            "accuracy_error",
        ),
        (
            line(X, SOFT, soft_label=True, reduction="none"),
            "return loss ",
            "return loss[:, 0] ",
            "accuracy_error",
        ),
        (
            line(X, HARD, reduction="sum"),
            "return loss.sum()",
            "return loss.sum().double()",
            "accuracy_error",
        ),
        (line(WIDE, WIDE, label_smoothing=0.1), "torch.float32", "torch.float64", "accuracy_error"),
        (
            line(((10**5, 7), "float32"), ((10**5,), "int64")),
            "input - input.detach()",
            "input * 1.001 - input.detach() * 0.001 - input.detach()",
            "accuracy_error",
        ),
        (line(X, HARD), "gather", "scatter", "torch_error"),
        (line(X, HARD), "def ", "deff ", "paddle_to_torch_failed"),
        (line(X, ((8,), "int64")), "raise ValueError", "print", "paddle_error"),
    ],
)
def test_planted_faults_are_caught(judge, text, old, new, verdict):
    assert not judge(text).verdict.fails
    outcome = judge(text, convert=functools.partial(planted, old, new))
    assert outcome.verdict == verdict
    assert "fused loss differs" not in outcome.detail
    assert "differs" not in outcome.detail or "Paddle is nearer" in outcome.detail


def test_a_crash_or_a_hang_costs_one_line(judge):
    def saboteur(code):
        return functools.partial(planted, "import torch", code)

    text = line(X, HARD)
    assert judge(text, convert=saboteur("import os; os._exit(3)")).verdict == "crash"
    assert (
        judge(text, convert=saboteur("import time; time.sleep(60)"), timeout=1).verdict == "timeout"
    )
    assert judge(text).verdict == "pass"


def test_the_command_logs_resumes_and_reproduces(tmp_path, capsys):
    good = line(((64, 300), "float32"), ((64,), "int64"))
    configs = tmp_path / "configs.txt"
    configs.write_text("\n".join([good, "paddle.abs(x", line(X, HARD, reduction="max"), good]))
    arguments = [
        "parity",
        str(configs),
        "--log-dir",
        str(tmp_path / "log"),
        "--atol",
        "0",
        "--rtol",
        "0",
    ]
    assert main([*arguments, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["counts"] == {"accuracy_error": 1, "config_parse": 1, "all_rejected": 1}
    assert (tmp_path / "log" / "api_config_accuracy_error.txt").read_text() == good + "\n"

    with (tmp_path / "log" / "checkpoint.jsonl").open("a") as file:
        file.write('{"line": "cut off')
    assert main(arguments) == 1
    output = capsys.readouterr().out
    assert "3 of these verdicts come from the checkpoint" in output
    assert "configs.txt, line 2\n  column 11: '(' was never closed" in output
    assert main(arguments[:4]) == 2
    assert "another --log-dir" in capsys.readouterr().err

    first = report["results"][0]
    assert main([*shlex.split(first["reproduce"])[1:], "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["results"][0]["errors"] == first["errors"]
