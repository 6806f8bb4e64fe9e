"""Prints what each public call would ask of an H100. Counts are exact; times are a model."""

import argparse
import collections
import gc

from .costs import cost, count
from .installation import install

COLUMNS = ("Triton", "torch", "GEMMs", "uploads", "waits", "GB", "TFLOP", "peak GB")
COLUMNS += ("launch", "device", "total", "x ideal", "host")
LEGEND = """Times are in ms, and are modelled: launch is the host's launches alone, device is the
device's work alone, and total runs the two as a queue. x ideal is the total over the best that
torch.compile could do, by formula. host is this machine's own CPU time, and is noisy."""


def _row(label, cells):
    print(f"{label:30}" + "".join(f"{cell:>8}" for cell in cells), flush=True)


def _print_count(name, found, ideal):
    kinds = found.kinds
    total = found.total
    cells = [kinds["triton"], kinds["torch"], found.gemms.total(), kinds["upload"], kinds["wait"]]
    amounts = [total.nbytes / 1e9, total.flops / 1e12, found.peak_bytes / 1e9]
    amounts += [1e3 * seconds for seconds in (found.launch_seconds, total.seconds, found.seconds)]
    cells += [f"{amount:.2f}" for amount in amounts]
    cells.append(f"{found.seconds / ideal:.2f}" if ideal else "")
    _row(f"  {name}", [*cells, f"{1e3 * found.host_seconds:.1f}"])


def _print_details(found):
    for (a, b, out), times in found.gemms.most_common(8):
        print(f"      {times} x {a.shape} @ {b.shape} -> {out.dtype}")
    seconds = collections.Counter()
    for event in found.log:
        seconds[event.name] += cost(event).seconds
    calls = collections.Counter(event.name for event in found.log)
    parts = (f"{name} x{calls[name]} {1e3 * time:.2f}" for name, time in seconds.most_common(12))
    print("      " + ", ".join(parts))


def main():
    parser = argparse.ArgumentParser("python -m tests.mockcuda", description=__doc__)
    parser.add_argument("filters", nargs="*", help="parts of the cases' names")
    parser.add_argument("-v", action="store_true", help="also list the GEMMs and costliest work")
    options = parser.parse_args()
    card = install()
    card.is_dry = True
    from .cases import CASES, count_foreach_as_one_launch

    count_foreach_as_one_launch(card)
    gc.freeze()  # The collector would add noise to the host's time.
    _row("", COLUMNS)
    for title, case in CASES.items():
        if any(text in title for text in options.filters or [""]):
            print(title)
            for name, call in case().items():
                found = count(card, call.run, repeats=3)
                _print_count(name, found, call.ideal)
                if options.v:
                    _print_details(found)
    print(LEGEND)
    gc.unfreeze()


if __name__ == "__main__":
    main()
