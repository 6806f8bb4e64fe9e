"""Two gloo processes on loopback, started once, that run whatever function a test sends."""

import datetime
import multiprocessing
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

RANKS = 2


def _serve(rank, rendezvous, connection):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, RANKS, rank)
    while True:
        function, arguments = connection.recv()
        torch.manual_seed(0)
        try:
            function(*arguments)
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")


@pytest.fixture(scope="session")
def on_two_ranks(tmp_path_factory):
    context, workers = multiprocessing.get_context("spawn"), []

    def stop():
        while workers:
            workers.pop()[0].kill()

    def run(function, *arguments):
        rendezvous = tmp_path_factory.mktemp("ranks") / "store"
        for rank in range(len(workers), RANKS):
            ours, theirs = context.Pipe()
            workers.append(
                (context.Process(target=_serve, args=(rank, rendezvous, theirs), daemon=True), ours)
            )
            workers[-1][0].start()
        for _, connection in workers:
            connection.send((function, arguments))
        failures = [c.recv() if c.poll(180) else "no answer" for _, c in workers]
        if any(failures):
            stop()  # they may be out of step now
            pytest.fail("\n".join(filter(None, failures)), pytrace=False)

    yield run
    stop()
