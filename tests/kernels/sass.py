"""Reads a compiled GPU kernel: what a thread executes, and how wide its accesses are."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?\s*([^;]+);")


def disassemble(compiled, option):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, cubin], text=True
        )


def access_widths(instructions):
    """In bytes, of those that read or write global memory."""
    names = [text.split()[0] for text in instructions if text.startswith(("LDG", "STG"))]
    bits = [re.search(r"\.[US]?(8|16|64|128)\b", name) for name in names]
    return [int(found[1]) // 8 if found else 4 for found in bits]


def _cost(instructions):
    widths = access_widths(instructions)
    return sum(width < 8 for width in widths), -len(widths), len(instructions)


class Code:
    def __init__(self, compiled):
        found = INSTRUCTION.findall(disassemble(compiled, "-sass"))
        line_at = {int(address, 16): line for line, (address, _, _) in enumerate(found)}
        self.text = [text for _, _, text in found]
        self.following, self.loops = [], []
        for line, (_, guard, text) in enumerate(found):
            conditional = guard or re.search(r"U?P\d,", text) or ".DIV" in text
            targets = [line + 1]
            if text.startswith("BRA"):
                target = line_at[int(text.split()[-1], 16)]
                self.loops += [(target, line)] * (target < line)
                targets = [target] * (target > line) + targets * bool(conditional)
            elif text.startswith("EXIT") and not guard:
                targets = [len(found)]
            self.following.append(targets)

    def path(self, first, last):
        """The instructions from one line to another, with no trip round a loop.

        It takes the branches for aligned tensors and whole tiles, and otherwise the shortest way,
        which avoids the slow cases of division and square root.
        """
        best = {last: [self.text[last]] if last < len(self.text) else []}
        for line in range(last - 1, first - 1, -1):
            onward = [best[target] for target in self.following[line] if target in best]
            if onward:
                best[line] = [self.text[line], *min(onward, key=_cost)]
        return best.get(first)

    def _longest_loops(self):
        """Those with vector accesses first. Another may be for ragged rows."""

        def rank(loop):
            return 16 not in access_widths(self.text[loop[0] : loop[1]]), loop[0] - loop[1]

        # A shuffle's slow case is out of line, and jumps back, but is no loop.
        return sorted((loop for loop in self.loops if self.path(*loop)), key=rank) or [
            (0, len(self.text))
        ]

    def main_loop(self, passes=1):
        """One trip of the longest loop, or of several; if there is none, the whole kernel."""
        return [text for loop in self._longest_loops()[:passes] for text in self.path(*loop)]

    def outside_main_loop(self):
        """The number of instructions before and after it."""
        first, last = self._longest_loops()[0]
        falls_through = last < len(self.text) and self.following[last]  # or it exits from inside
        after = self.path(last + 1, len(self.text)) if falls_through else []
        return len(self.path(0, first)) + len(after)
