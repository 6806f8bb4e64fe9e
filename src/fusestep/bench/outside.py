"""Peers that run in another interpreter, taking their turns with the rest."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .timing import Contender, Workload


def add_outside_peer(workload: Workload, name: str, python: str, x: Tensor, target: Tensor) -> None:
    folder = tempfile.TemporaryDirectory()
    workload.cleanups.append(folder.cleanup)
    files = Path(folder.name)
    threads = str(torch.get_num_threads())
    np.savez(files / "inputs.npz", x=x.detach().numpy(), target=target.numpy())
    with (files / "log").open("w") as log:
        process = subprocess.Popen(
            [python, "-I", Path(__file__).with_name("outside_script.py"), name, files, threads],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": threads},
        )
    workload.cleanups += [process.wait, process.kill]

    def answer() -> float:
        assert process.stdout is not None
        for line in process.stdout:
            if line.startswith("seconds "):
                return float(line.split()[1])
        raise ChildProcessError(
            f"{name} failed in {python}:\n{(files / 'log').read_text()[-1000:]}"
        )

    def clock(calls: int) -> float:
        print(calls, file=process.stdin, flush=True)
        return answer()

    def results() -> list[Tensor]:
        with np.load(files / "results.npz") as saved:
            return [torch.from_numpy(saved[key]) for key in ("loss", "grad")]

    answer()
    workload.contenders[name] = Contender(results, clock=clock)
