"""Config lines and files, with no need for Paddle."""

import io
import json
import math

import pytest

from fusestep.cli import main
from fusestep.paddle.reading import ReadError
from fusestep.parity.configs import TensorSpec, config_lines, read_config
from fusestep.parity.logs import Log
from fusestep.parity.verdicts import Outcome, Settings

LINE = "paddle.nn.functional.cross_entropy("
LINE += 'Tensor([2, 3],"float32"), label=Tensor([2],"int64"), axis=-1, )'
AXIS = LINE.index("-1") + 1  # its value's column


@pytest.mark.parametrize(
    ("text", "value"),
    [("-3", -3), ("+1e-2", 0.01), ("-math.inf", -math.inf), ("None", None), ("'a, #b)'", "a, #b)")],
)
def test_options(text, value):
    assert read_config(LINE.replace("-1", text)).options == {"axis": value}


@pytest.mark.parametrize(
    ("text", "tensor"),
    [
        ('Tensor([],"int64")', TensorSpec((), "int64")),
        ('Tensor(list[],"int64")', TensorSpec((), "int64")),
        ('Tensor(list[4,],"int64")', TensorSpec((4,), "int64")),
        ('Tensor(tuple(4,5,),"int64")', TensorSpec((4, 5), "int64")),
        ('Tensor(paddle.Size([2, 0]),"bool",place=Place(gpu:0))', TensorSpec((2, 0), "bool")),
        (
            'Tensor(size=[2],dtype="int8",is_contiguous=False,strides=[3])',
            TensorSpec((2,), "int8", False),
        ),
    ],
)
def test_tensors(text, tensor):
    assert read_config(LINE.replace('Tensor([2],"int64")', text)).tensors["label"] == tensor


def test_any_value_of_another_api_is_read():
    values = (
        "list[1,tuple(True,2.,),list[],], slice(None,1,None), Place(gpu:0), type(numpy.float32)"
    )
    assert read_config(f"paddle.Tensor.__getitem__({values}, key=Dtype(float32), )") is None


@pytest.mark.parametrize(
    ("text", "column", "problem"),
    [
        ("  f(1 2)", 5, "comma"),
        ("f(1", 2, "never closed"),
        ("f(1) x", 6, "invalid syntax"),
        ("f(1), f(2)", 1, "expected one call"),
        ('f("abc)', 3, "unterminated string"),
        (LINE.replace("-1", "none"), AXIS, "text in quotes"),
        (LINE.replace("-1", "__import__('os').system('true')"), AXIS, "must be a number"),
        (LINE.replace("-1", "1, axis=2"), AXIS + 3, "given twice"),
        (LINE.replace("[2, 3]", "[-1]"), 36, "at least 0"),
        (LINE.replace(',"float32"', ""), 36, "expected Tensor"),
        ("f(" + "list[" * 50 + "1" + "]" * 50 + ")", 158, "nested more than 32"),
        ("f(" + "list[" * 5000, 1002, "too many nested"),
        ("f(" + "1," * 10**6, 1, "longer than"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_errors_give_their_column(text, column, problem):
    with pytest.raises(ReadError, match=f"column {column}: .*{problem}"):
        read_config(text)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(encoding, newline):
    spaced = " \t" + LINE.replace('"', "'").replace("(", " ( ").replace(", ", ",\xa0") + "  # note"
    text = newline.join(["# caf\xe9", LINE, "", "   ", spaced])
    lines = list(config_lines("file", text.encode(encoding)))
    assert [line.number for line in lines] == [2, 5]
    if encoding != "cp1252":  # its no-break space is not UTF-8, and spoils that line alone
        assert read_config(lines[1].text) == read_config(LINE)
    assert read_config(lines[0].text) == read_config(LINE)


def test_arguments_bind_by_position_name_or_alias():
    other = "paddle.nn.functional.cross_entropy("
    other += 'target=Tensor([2],"int64"), input=Tensor([2,3],"float32"), axis=-1)'
    assert read_config(other) == read_config(LINE)
    for extra in ("shape=1", "emulate='cpu'", "weight=3"):
        with pytest.raises(ValueError, match=extra.partition("=")[0]):
            read_config(LINE.replace("axis=-1", extra))


def test_skips_are_never_passes(capsys, monkeypatch):
    lines = [
        "paddle.abs(1)",
        LINE.replace("float32", "float16"),
        LINE.replace("[2, 3]", "[9999999999, 0]"),
    ]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    assert main(["parity", "--json"]) == 1
    output = capsys.readouterr()
    assert "Nothing ran" in output.err
    assert json.loads(output.out)["skipped"] == {
        "another API": 1,
        "Paddle cannot run float16 on a CPU": 1,
        "over --max-elements": 1,
    }


def test_convert_command(capsys):
    assert main(["convert", LINE]) == 0
    assert "def cross_entropy(input, label, weight=None):" in capsys.readouterr().out
    for bad, message in [
        ("paddle.abs(1)", "no call that is supported"),
        (LINE[:-1], "column"),
        (LINE.replace("-1", "'x'"), "axis"),
    ]:
        assert main(["convert", bad]) == 2
        assert message in capsys.readouterr().err
    assert main(["parity", "no such file"]) == 2


def test_a_longer_timeout_runs_a_line_again(tmp_path):
    Log(tmp_path, Settings(timeout=5)).record(LINE, Outcome.timed_out(5))
    assert LINE in Log(tmp_path, Settings(timeout=5)).done
    assert not Log(tmp_path, Settings(timeout=6)).done
    assert not (tmp_path / "api_config_timeout.txt").exists()


def test_long_lines_are_refused_by_their_cause(capsys):
    sizes = ",".join(["nan"] * 24_000)
    with pytest.raises(ReadError, match="sizes must be integers"):
        read_config(f'paddle.nn.functional.cross_entropy(Tensor([{sizes}], "float32"), x)')
    assert main(["convert", 'F.cross_entropy(x, y, "' + '\\"' * 45_000]) == 2
    assert "line 1, column" in capsys.readouterr().err


def test_a_log_of_0_2_resumes(tmp_path, capsys):
    rows = [
        {"seed": 0, "atol": None, "rtol": None, "max_elements": 10000000},
        {"line": LINE, "verdict": "pass", "detail": "", "errors": {}},
    ]
    (tmp_path / "checkpoint.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert main(["parity", "--config", LINE, "--log-dir", str(tmp_path)]) == 0
    assert "1 of these verdicts come from the checkpoint" in capsys.readouterr().out
