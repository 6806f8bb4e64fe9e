"""Checks that ONNX Runtime 1.19.2 resumes our checkpoints, and times a step beside it.

In the environment of record.py, given an interpreter that has fusestep and its onnx extra:

    python -m tests.ort.recording.compare .venv/bin/python [MODEL ...]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.training import api

from tests.ort.recording.loop import assert_same_run, timer, train
from tests.ort.recording.models import CASES, LARGE
from tests.ort.recording.record import record

ROUNDS = 15


def ask(ours, action, folder, *others):
    print(json.dumps([action, str(folder), *others]), file=ours.stdin, flush=True)
    return json.loads(ours.stdout.readline())


def resume_ours(ours, folder):
    for is_inline in (True, False):
        ask(ours, "save", folder, is_inline)
        assert_same_run(train(api, folder, resume_from="ours"), np.load(folder / "results.npz"))


def milliseconds_a_step(ours, folder):
    sides = {timer(api, folder): [], lambda: ask(ours, "time", folder): []}
    for _ in range(ROUNDS):
        for run, taken in sides.items():
            time.sleep(0.2)  # until the other's threads have stopped spinning
            taken += run()
    return map(statistics.median, sides.values())


def main(python, *only):
    onnxruntime.set_default_logger_severity(3)
    command = [python, "-m", "tests.ort.recording.ours"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as root, subprocess.Popen(command, **pipes) as ours:
        for name, case in () if only else CASES.items():
            if "dropout" not in name:
                record(case, Path(root) / name)
                resume_ours(ours, Path(root) / name)
                print(f"{name}: ONNX Runtime resumes our checkpoint")
        for name in only or LARGE:
            folder = Path(root) / f"large {name}"
            record(LARGE[name], folder)
            theirs, mine = milliseconds_a_step(ours, folder)
            print(f"{name}: ONNX Runtime {theirs:.3g} ms, fusestep {mine:.3g} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
