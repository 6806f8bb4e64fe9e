"""Checks that ONNX Runtime 1.19.2 resumes our checkpoints, and times a step beside it.

In the environment of record.py, with fusestep installed too:

    python -m tests.ort.recording.compare
"""

import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import torch
from onnxruntime.training import api

from fusestep.ort import training
from fusestep.ort.training import checkpoint_file
from tests.ort.recording.loop import assert_same_run, load, train
from tests.ort.recording.models import CASES, LARGE
from tests.ort.recording.record import record

ROUNDS, STEPS_A_ROUND = 7, 5


def resume_ours(folder):
    for most_inline in (checkpoint_file.MOST_INLINE_BYTES, 0):
        with mock.patch.object(checkpoint_file, "MOST_INLINE_BYTES", most_inline):
            train(training, folder, folder / "ours")
        assert_same_run(train(api, folder, resume_from="ours"), np.load(folder / "results.npz"))


def milliseconds_a_step(folder):
    batches = np.load(folder / "batches.npz")
    inputs = batches["inputs"][0], batches["targets"][0]
    runs, times = [load(each, folder) for each in (api, training)], ([], [])
    for _ in range(ROUNDS):
        for (_, module, optimizer), taken in zip(runs, times, strict=True):
            time.sleep(0.2)  # until the other's threads have stopped spinning
            for _ in range(STEPS_A_ROUND):
                start = time.perf_counter()
                module(*inputs)
                optimizer.step()
                module.lazy_reset_grad()
                taken.append(1000 * (time.perf_counter() - start))
    return map(statistics.median, times)


def main():
    onnxruntime.set_default_logger_severity(3)
    with tempfile.TemporaryDirectory() as folder:
        for name, case in CASES.items():
            if "dropout" not in name:
                record(case, Path(folder) / name)
                resume_ours(Path(folder) / name)
                print(f"{name}: ONNX Runtime resumes our checkpoint")
        for name, case in LARGE.items():
            record(case, Path(folder) / f"large {name}")
            theirs, ours = milliseconds_a_step(Path(folder) / f"large {name}")
            threads = torch.get_num_threads()
            print(
                f"{name}, {threads} threads: ONNX Runtime {theirs:.0f} ms, fusestep {ours:.0f} ms"
            )


if __name__ == "__main__":
    main()
