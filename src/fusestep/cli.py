"""The `fusestep` command. Each subcommand imports what it needs only when it runs."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from . import __version__
from ._extras import MissingExtra, require_extra
from ._kernels import BACKENDS


def _check(options: argparse.Namespace) -> int:
    from .check import run_checks

    return run_checks(options.backend)


def _bench(options: argparse.Namespace) -> int:
    from .bench.command import run_benchmarks

    return run_benchmarks(options)


def _estimate(options: argparse.Namespace) -> int:
    require_extra("hf", "fusestep estimate", "transformers")
    from .estimate.command import run_estimate

    return run_estimate(options)


def _try(options: argparse.Namespace) -> int:
    from .tryout.command import run_stages

    return run_stages(options.save, options.scale)


def _parity(options: argparse.Namespace) -> int:
    from .parity.command import run_and_report
    from .parity.configs import config_lines
    from .parity.verdicts import Settings

    files = options.files or ([] if options.config else ["-"])
    if files == ["-"] and not options.files and sys.stdin.isatty():
        raise ValueError("no config lines: give files, --config LINE, or standard input")
    sources = [("--config", os.fsencode("\n".join(options.config)))]
    for name in files:
        if name == "-":
            sources.append(("stdin", sys.stdin.buffer.read()))
        else:
            sources.append((name, Path(name).read_bytes()))
    lines = [line for source in sources for line in config_lines(*source)]
    settings = Settings(
        options.seed, options.atol, options.rtol, int(options.max_elements), options.timeout
    )
    return run_and_report(lines, settings, options.log_dir, options.json)


def _convert(options: argparse.Namespace) -> int:
    from .paddle.copied import convert_call
    from .paddle.reading import lines_of

    if options.call is None and sys.stdin.isatty():
        raise ValueError("nothing to convert: give a call, in quotes or on standard input")
    data = sys.stdin.buffer.read() if options.call in (None, "-") else os.fsencode(options.call)
    try:
        print(convert_call(lines_of(data), options.emulate), end="")
    except TypeError as error:
        raise ValueError(error) from None
    return 0


def _at_least(lowest: float, kind: Callable[[str], float] = float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a finite number, at least {lowest}")
        return kind(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fusestep", description="Fused softmax losses, Adam and Muon, for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"fusestep {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., int], summary: str) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    add = command("check", _check, "Run each kernel against float64.")
    add("--backend", choices=BACKENDS, help="default: cpu, and gpu if there is one")

    add = command("estimate", _estimate, "Say what a Hugging Face model would save.")
    add("model", metavar="MODEL", help="a name on the Hub, a folder, or a config.json")
    add("--tokens", type=_at_least(1, int), required=True, help="in one call, on one device")
    add("--ignored", type=float, default=0.0, metavar="SHARE", help="of the labels, such as 0.5")
    add("--lora", type=_at_least(1, int), metavar="RANK", help="train only adapters of this rank")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the checkpoint's")
    add("--autocast", action="store_true", help="float32 weights under bf16=True")
    add(
        "--device", choices=("cpu", "cuda"), help="need not be here (default: cuda if there is one)"
    )
    add("--measure", action="store_true", help="also time that head here, stock beside ours")
    add("--json", action="store_true", help="print JSON instead of tables")

    add = command("bench", _bench, "Time fusestep beside its peers.")
    add(
        "filters",
        nargs="*",
        metavar="FILTER",
        help="run the cases whose names contain one of these",
    )
    add("--list", action="store_true", help="name the cases and stop")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    add("--repeats", type=_at_least(1, int), default=9, help="timed rounds (default: 9)")
    add("--threads", type=_at_least(1, int), help="default: torch's")
    add("--scale", type=_at_least(1e-6), default=1.0, help="multiply rows and parameters by this")
    add("--no-compile", action="store_true", help="leave out torch.compile, which needs a compiler")
    add("--paddle", metavar="PYTHON", help="an interpreter that has paddlepaddle")
    add("--onnxruntime", metavar="PYTHON", help="an interpreter that has onnxruntime-training-cpu")
    add("--plot", type=Path, metavar="FILE", help="also draw the ratios (.png, .svg, .pdf)")
    add("--save", type=Path, metavar="FILE", help="also write JSON here, after each case")
    add("--sweep", action="store_true", help="then time the GPU kernels' warps and tile sizes")
    add(
        "--time-limit",
        type=_at_least(0),
        default=math.inf,
        metavar="SECONDS",
        help="start no case after this long; the sweep still runs",
    )
    add("--json", action="store_true", help="print JSON instead of a table")

    add = command("try", _try, "Check, train and time on a GPU, in about five minutes.")
    add("--save", type=Path, default="fusestep-gpu.txt", metavar="FILE", help="gets all the output")
    add("--scale", type=_at_least(1e-6), default=1.0, help="shrink the timed cases by this")

    add = command("parity", _parity, "Compare Paddle with the converter and the fused dialect.")
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help="PaddleAPITest config lines (default: standard input)",
    )
    add("--config", action="append", default=[], metavar="LINE", help="a line; may be repeated")
    add("--atol", type=_at_least(0), help="absolute tolerance (default: by dtype)")
    add("--rtol", type=_at_least(0), help="relative tolerance (default: by dtype)")
    add("--max-elements", type=_at_least(0), default=1e7, help="skip larger lines (default: 1e7)")
    add("--seed", type=int, default=0)
    add("--timeout", type=_at_least(1e-3), default=120.0, help="seconds a line (default: 120)")
    add("--log-dir", type=Path, help="keep a file for each verdict here, and resume from it")
    add("--json", action="store_true", help="print JSON instead of a table")

    add = command("convert", _convert, "Print a Paddle call as plain PyTorch.")
    add(
        "call",
        nargs="?",
        metavar="CALL",
        help="copied from a program, or a PaddleAPITest config line (default: standard input)",
    )
    add("--emulate", choices=("cpu", "gpu"), help="default: follow the input's device")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 0 for success, 1 for a failed check and 2 for bad input."""
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, OSError, MissingExtra) as error:
        print(f"fusestep: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
