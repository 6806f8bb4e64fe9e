"""Config lines and files, with no need for Paddle."""

import io
import json
import math

import pytest

from fusestep.cli import main
from fusestep.parity.calls import bind
from fusestep.parity.parser import Opaque, ParseError, TensorSpec, parse
from fusestep.parity.sources import config_lines

LINE = "paddle.nn.functional.cross_entropy("
LINE += 'Tensor([2, 3],"float32"), label=Tensor([2],"int64"), axis=-1, )'


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-3", -3),
        ("+1e-2", 0.01),
        ("-math.inf", -math.inf),
        ("None", None),
        ("'a, #b)'", "a, #b)"),
        ("list[1,tuple(True,2.,),]", [1, [True, 2.0]]),
        ("slice(None,1,None)", Opaque("slice", (None, 1, None))),
        ("Place(gpu:0)", Opaque("Place", ("gpu:0",))),
        ("type(numpy.float32)", Opaque("type", ("numpy.float32",))),
        ('Tensor([],"int64")', TensorSpec((), "int64")),
        ('Tensor(paddle.Size([2, 0]),"bool",place=Place(cpu))', TensorSpec((2, 0), "bool")),
        (
            'Tensor(size=[2],dtype="int8",is_contiguous=False,strides=[3])',
            TensorSpec((2,), "int8", False),
        ),
    ],
)
def test_values(text, value):
    config = parse(f"a.b({text}, key={text})")
    assert (config.api, config.args, config.kwargs) == ("a.b", (value,), {"key": value})


@pytest.mark.parametrize(
    ("text", "column", "problem"),
    [
        ("f(1 2)", 5, "expected ','"),
        ("f(1", 4, "the end of the line"),
        ("f(a", 3, "text needs quotes"),
        ("f(1) x", 6, "expected the end"),
        ("f(a=1, a=2)", 8, "given twice"),
        ("f(a=1, 2)", 8, "positional argument follows"),
        ('f("abc)', 3, "never closed"),
        ("f(__import__('os').system('true'))", 3, "expected a value"),
        ('f(Tensor([-1], "int8"))', 3, "at least 0"),
        ("f(Tensor([1]))", 3, "expected Tensor"),
        ("f(" + "list[" * 5000, 162, "nested more than 32"),
        ("f(" + "9" * 5000 + ")", 3, "100 digits"),
        ("f(" + "1," * 10**6, 100_001, "longer than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_give_their_column(text, column, problem):
    with pytest.raises(ParseError, match=f"column {column}: .*{problem}"):
        parse(text)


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
        assert parse(lines[1].text) == parse(LINE)
    assert parse(lines[0].text) == parse(LINE)


def test_arguments_bind_by_position_name_or_alias():
    other = "paddle.nn.functional.cross_entropy("
    other += 'target=Tensor([2],"int64"), input=Tensor([2,3],"float32"), axis=-1)'
    assert bind(parse(other)) == bind(parse(LINE))
    for extra in ("shape=1", "emulate='cpu'", "weight=3"):
        with pytest.raises(ValueError, match=extra.partition("=")[0]):
            bind(parse(LINE.replace("axis=-1", extra)))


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
        ("paddle.abs(1)", "not supported"),
        (LINE[:-1], "column"),
        (LINE.replace("-1", "'x'"), "axis"),
    ]:
        assert main(["convert", bad]) == 2
        assert message in capsys.readouterr().err
    assert main(["parity", "no such file"]) == 2
