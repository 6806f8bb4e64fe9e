"""Train with TRL twice from one seed, stock and with fusestep, and compare the runs.

python examples/post_training.py sft|dpo|distillation [--lora] [--model NAME] [--steps N]
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from threading import Semaphore

import datasets
import peft
import torch
import transformers
import trl
from finetune import peak_bytes, positive, quiet_transformers

import fusestep

SIDES = ("stock", "fusestep")
BATCHES = {"sft": (4, 256), "dpo": (2, 256), "distillation": (16, 48)}  # and their lengths
AGREEMENT = 1e-3  # of the first loss


def questions(words: int) -> datasets.Dataset:
    """About Python. The right answer is from its documentation; the wrong one, off the subject."""
    answers = [" ".join(text.split()[:words]) for text in topics.values()]
    prompts = [f"Explain this part of Python: {name}.\n" for name in topics]
    return datasets.Dataset.from_dict(
        {"prompt": prompts, "chosen": answers, "rejected": answers[1:] + answers[:1]}
    )


def build_trainer(options: argparse.Namespace, folder: str) -> transformers.Trainer:
    def load(name: str) -> transformers.PreTrainedModel:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    common = {
        "output_dir": folder,
        "max_steps": options.steps,
        "per_device_train_batch_size": options.batch,
        "learning_rate": options.lr,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    data = questions(options.length)
    given = {"processing_class": transformers.AutoTokenizer.from_pretrained(options.model)}
    if options.lora:
        given["peft_config"] = peft.LoraConfig(r=16, task_type="CAUSAL_LM")
    transformers.set_seed(0)  # The adapters start at random.
    if options.method == "sft":
        config = trl.SFTConfig(**common, max_length=options.length)
        data = data.rename_column("chosen", "completion").remove_columns("rejected")
        return trl.SFTTrainer(load(options.model), config, train_dataset=data, **given)
    if options.method == "dpo":
        config = trl.DPOConfig(**common, max_length=options.length)
        reference = None if options.lora else load(options.model)
        return trl.DPOTrainer(load(options.model), reference, config, train_dataset=data, **given)
    return trl.DistillationTrainer(
        load(options.student),
        teacher_model=load(options.model),
        args=trl.DistillationConfig(**common, beta=0.5, max_completion_length=options.length),
        train_dataset=data.select_columns("prompt"),
        **given,
    )


class TakeTurns(transformers.TrainerCallback):
    """The sides alternate, a step at a time, so that the machine's drift falls on both alike."""

    def __init__(self, side: str, mine: Semaphore, theirs: Semaphore) -> None:
        self.side, self.mine, self.theirs = side, mine, theirs
        self.losses, self.seconds = [], []

    def on_step_begin(self, *args, **kwargs) -> None:
        self.theirs.release()
        self.mine.acquire()
        self.start = time.perf_counter()

    def on_log(self, *args, logs, **kwargs) -> None:
        if "loss" in logs:
            self.seconds.append(time.perf_counter() - self.start)
            self.losses.append(float(logs["loss"]))
            print(
                f"{self.side:>10}  step {len(self.losses)}  loss {self.losses[-1]:.6f}", flush=True
            )


def run(side: str, options: argparse.Namespace, mine: Semaphore, theirs: Semaphore) -> tuple:
    """In a process of its own, for its own peak memory."""
    quiet_transformers()
    datasets.disable_progress_bars()
    turns = TakeTurns(side, mine, theirs)
    mine.acquire()
    try:
        with tempfile.TemporaryDirectory() as folder:
            trainer = build_trainer(options, folder)
            if side == "fusestep":
                fusestep.hf.patch_trl()
                fusestep.hf.use_adamw(trainer)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(turns)
            trainer.train()
    finally:
        for _ in range(options.steps + 1):  # the other side must not wait for one that has ended
            theirs.release()
    return turns.losses, statistics.median(turns.seconds), peak_bytes(trainer.args.device.type)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("method", choices=BATCHES)
    parser.add_argument("--lora", action="store_true", help="train adapters, under a frozen head")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the policy, or the teacher"
    )
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=positive, default=3)
    parser.add_argument("--batch", type=positive, help="default: 4 texts, 2 pairs or 16 prompts")
    parser.add_argument("--length", type=positive, help="in tokens; default: 256, or 48 to distil")
    parser.add_argument("--lr", type=float, default=1e-6)
    options = parser.parse_args()
    batch, length = BATCHES[options.method]
    options.batch, options.length = options.batch or batch, options.length or length

    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
        turns = manager.Semaphore(1), manager.Semaphore(0)
        try:
            losses, seconds, peaks = zip(
                *pool.map(run, SIDES, [options] * 2, turns, turns[::-1]), strict=True
            )
        except (OSError, ValueError) as error:
            parser.exit(2, f"{parser.prog}: {error}\n")
    print(f"\n{'':12}", *(f"{side:>10}" for side in SIDES))
    print(f"{'median step':>12}", *(f"{value:9.2f}s" for value in seconds))
    print(f"{'peak MiB':>12}", *(f"{value / 2**20:10.0f}" for value in peaks), end="\n\n")
    difference = max(abs(a - b) for a, b in zip(*losses, strict=True)) / losses[0][0]
    agree = difference <= AGREEMENT
    print(f"The curves {'agree' if agree else 'DIFFER'}: by {difference:.1e} of the first loss.")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
