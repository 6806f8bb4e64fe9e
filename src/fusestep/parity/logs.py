"""The log directory: a checkpoint for resuming, and a file of lines for each verdict."""

import json
from dataclasses import asdict
from pathlib import Path

from .verdicts import Outcome, Settings, Verdict


class Log:
    """The checkpoint is the record. The verdict files are rebuilt from it on opening."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._checkpoint = folder / "checkpoint.jsonl"
        self.done: dict[str, Outcome] = {}
        folder.mkdir(parents=True, exist_ok=True)
        contents = self._checkpoint.read_bytes() if self._checkpoint.exists() else b""
        *rows, unfinished = contents.split(b"\n")
        if not rows:
            self._checkpoint.write_text(json.dumps(settings.deciding()) + "\n")
            return
        try:
            earlier, *records = map(json.loads, rows)
            for record in records:
                verdict = Verdict(record["verdict"])
                self.done[record["line"]] = Outcome(verdict, record["detail"], record["errors"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{self._checkpoint} is damaged: remove it to start again") from None
        if earlier != settings.deciding():
            raise ValueError(
                f"{folder} holds a run with {earlier}, not {settings.deciding()}: "
                "give the same options to resume it, or another --log-dir"
            )
        with self._checkpoint.open("r+b") as file:
            file.truncate(len(contents) - len(unfinished))
        self.done = {
            line: outcome
            for line, outcome in self.done.items()
            if not outcome.may_finish_in(settings.timeout)
        }
        for verdict in Verdict:
            lines = [line for line, outcome in self.done.items() if outcome.verdict is verdict]
            self._file_for(verdict).unlink(missing_ok=True)
            if lines:
                self._file_for(verdict).write_text("\n".join([*lines, ""]), "utf-8", "replace")

    def _file_for(self, verdict: Verdict) -> Path:
        return self._folder / f"api_config_{verdict}.txt"

    def record(self, line: str, outcome: Outcome) -> None:
        with self._checkpoint.open("a") as file:
            file.write(json.dumps({"line": line, **asdict(outcome)}) + "\n")
        with self._file_for(outcome.verdict).open("a", encoding="utf-8", errors="replace") as file:
            file.write(line + "\n")
