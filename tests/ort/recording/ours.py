"""fusestep's side of `compare`, in a process of its own. It answers one request a line."""

import functools
import json
import sys
from pathlib import Path
from unittest import mock

from fusestep.ort import training
from fusestep.ort.training import checkpoint_file
from tests.ort.recording.loop import timer, train


def save(folder, is_inline):
    most = checkpoint_file.MOST_INLINE_BYTES if is_inline else 0
    with mock.patch.object(checkpoint_file, "MOST_INLINE_BYTES", most):
        train(training, folder, folder / "ours")


def main():
    timer_for = functools.cache(functools.partial(timer, training))
    for line in sys.stdin:
        action, folder, *others = json.loads(line)
        answer = save(Path(folder), *others) if action == "save" else timer_for(Path(folder))()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
