"""Runs cases in another process, so that a crash or a hang costs one line and not the run."""

import multiprocessing
import os
import signal
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .._extras import require_extra
from .configs import Call
from .verdicts import Outcome, Settings, Verdict

START_SECONDS = 300


def _serve(connection: Connection, console: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    with open(console, "wb") as file:  # Paddle writes to the console from C++
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    from .case import run_case

    connection.send("ready")
    while True:
        call, settings = connection.recv()
        try:
            connection.send(run_case(call, settings))
        except MemoryError as error:
            connection.send(Outcome(Verdict.OUT_OF_MEMORY, str(error)))


class Worker:
    """Starts on first use, and again after each crash."""

    def __init__(self) -> None:
        self._process: Any = None
        self._folder = tempfile.TemporaryDirectory()
        self._console = Path(self._folder.name) / "console"

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._folder.cleanup()

    def run(self, call: Call, settings: Settings) -> Outcome:
        if self._process is None:
            self._start()
        try:
            self._connection.send((call, settings))
            if self._connection.poll(settings.timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            return Outcome(Verdict.CRASH, self._stop_after_crash())
        self._stop()
        return Outcome.timed_out(settings.timeout)

    def _start(self) -> None:
        require_extra("parity", "fusestep parity", "paddle")
        context = multiprocessing.get_context("spawn")
        self._console.write_bytes(b"")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, str(self._console)), daemon=True
        )
        self._process.start()
        theirs.close()
        try:
            if self._connection.poll(START_SECONDS) and self._connection.recv():
                return
        except EOFError:
            pass
        raise ChildProcessError(f"Paddle did not start: {self._stop_after_crash()}")

    def _stop_after_crash(self) -> str:
        self._process.join(5)
        status = self._process.exitcode
        self._stop()
        last_words = " ".join(self._console.read_text(errors="replace").split())[-300:]
        return f"the worker ended with status {status}. Its last output: {last_words}"

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
