"""`fusestep estimate`."""

import argparse
import json
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

from ..bench.timing import OURS
from .anatomy import Anatomy, anatomy_of
from .savings import Run, head_share, optimizer_bytes, our_loss_bytes, stock_loss_bytes
from .trial import measured

_LITTLE = 0.05  # of a step's arithmetic, or of its memory


def _run_for(options: argparse.Namespace, model: Anatomy) -> Run:
    if not 0 <= options.ignored < 1:
        raise ValueError(f"--ignored is {options.ignored}: expected a share, from 0 to under 1")
    dtype = torch.float32 if options.autocast else model.dtype
    if options.dtype is not None:
        dtype = getattr(torch, options.dtype)
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    return Run(options.tokens, options.ignored, dtype, options.autocast, options.lora, device)


def _advice(model: Anatomy, run: Run, record: dict[str, Any]) -> list[str]:
    loss = record["loss_bytes"]
    optimizer = record["optimizer_bytes"]
    whole = loss["stock"] + optimizer["torch"]
    saves_memory = loss["stock"] - loss[OURS] >= _LITTLE * whole
    advice = []
    if model.obstacle is not None:
        advice.append(f"The head does not fuse, so the loss gains nothing: {model.obstacle}.")
    elif not saves_memory and record["skipped_share"] < _LITTLE:
        advice.append(
            f"There is little to gain in the loss: under {_LITTLE:.0%} of this memory and of the "
            "arithmetic. The gain grows with the tokens in a call."
        )
    if optimizer["torch"] - min(optimizer.values()) < _LITTLE * whole:
        advice.append("There is little to gain in the optimizer, since few weights learn.")
    elif run.dtype.itemsize == 2 and run.lora is None:
        advice.append(
            "torch's AdamW loses small updates to 16-bit weights. Ours keeps them in every mode, "
            "which is why some take more memory."
        )
    return advice


def estimate(model: Anatomy, run: Run) -> dict[str, Any]:
    share = head_share(model, run)
    skipped = 0.0 if model.obstacle else share * (1 - run.labelled / run.tokens)
    record = {
        "architecture": model.architecture,
        "parameters": sum(shape.numel() for shape in model.shapes),
        "classes": model.classes,
        "width": model.width,
        **run._asdict(),
        "dtype": str(run.dtype).removeprefix("torch."),
        "head_share": share,
        "skipped_share": skipped,
        "loss_bytes": {"stock": stock_loss_bytes(model, run), OURS: our_loss_bytes(model, run)},
        "optimizer_bytes": optimizer_bytes(model, run),
        "lines": [
            "trainer = fusestep.hf.Trainer(model, arguments, ...)  # with transformers' trainer",
            "fusestep.hf.patch_trl()  # with TRL's, and then fusestep.hf.use_adamw(trainer)",
            "fusestep.hf.patch(model)  # in a loop of your own, beside fusestep.AdamW",
        ],
    }
    return record | {"advice": _advice(model, run, record)}


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 10 << 30 else f"{count / 2**20:.0f} MiB"


def _table(title: str, *others: str) -> Table:
    return Table(title, *(Column(name, justify="right") for name in others), box=None)


def _print(record: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    precision = record["dtype"] + (" under autocast" if record["autocast"] else "")
    trained = f"LoRA of rank {record['lora']}" if record["lora"] else "every weight learns"
    console.print(
        f"{record['architecture']}: {record['parameters'] / 1e6:,.0f} million parameters, and a "
        f"head of {record['classes']} x {record['width']}.\n"
        f"{record['tokens']} tokens a call, {record['ignored']:.0%} of them ignored; {precision} "
        f"on {record['device']}; {trained}.\n\n"
        f"The head is {record['head_share']:.1%} of the arithmetic on weights. Ignored tokens skip "
        f"it, which saves {record['skipped_share']:.1%}.\n"
    )
    trial = record.get("measured", {})
    loss = _table("The head and its loss", "at peak", *(["measured", "ms"] if trial else []))
    for name, size in record["loss_bytes"].items():
        found = trial.get(name, {})
        cells = [found["error"]] if "error" in found else []
        if "seconds" in found:
            cells = [_size(found["bytes"]), f"{found['seconds'] * 1e3:.1f}"]
        loss.add_row(name, _size(size), *cells)
    optimizer = _table("Weights, gradients and AdamW's state, by optim_args", "")
    names = {"torch": "torch's AdamW", "default": "fusestep's default"}
    for name, size in record["optimizer_bytes"].items():
        optimizer.add_row(names.get(name, name), _size(size))
    for table in (loss, optimizer):
        console.print(table, "")
    console.print(
        "The other layers' activations come on top, and do not change.", *record["advice"]
    )
    console.print("\nWrite one of these:", *record["lines"], sep="\n  ", soft_wrap=True)


def run_estimate(options: argparse.Namespace) -> int:
    model = anatomy_of(options.model)
    run = _run_for(options, model)
    record = estimate(model, run)
    if options.measure:
        record["measured"] = measured(model, run)
    if options.json:
        print(json.dumps(record, indent=1))
    else:
        _print(record)
    return 0
