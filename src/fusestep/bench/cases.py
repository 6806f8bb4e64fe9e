"""The benchmark's cases, by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import bfloat16

from .optimizers import (
    adamw,
    adamw_averaged,
    adamw_groups,
    adamw_in_backward,
    adamw_reported,
    adamw_sharded,
    muon,
)
from .post_training import (
    distillation,
    frozen_scores,
    labelled_distillation,
    linear_distillation,
    linear_scores,
    scores,
    top_k,
    top_k_distillation,
)
from .timing import Workload
from .workloads import Setup, adapted_loss, changing_loss, linear_loss, loss, onnxruntime_loss

Cases = dict[str, Callable[[Setup], Workload]]
_STOCHASTIC: dict[str, Any] = {
    "dtype": bfloat16,
    "weight_update": "stochastic",
    "state_dtype": bfloat16,
}
_SPLIT: dict[str, Any] = {"dtype": bfloat16, "weight_update": "split"}
_8BIT: dict[str, Any] = {**_STOCHASTIC, "state_dtype": "8bit"}
_MASTERS: dict[str, Any] = {"dtype": bfloat16, "max_grad_norm": 1.0}
_LARGE_HEAD: dict[str, Any] = {"width": 2048, "classes": 128256, "dtype": bfloat16}  # Llama 3.2 1B
_HOST_BOUND: Cases = {
    "adamw 448 groups": partial(adamw_groups, tensors=448, size=4096),
    "adamw 290 DTensors": partial(adamw_sharded, tensors=290, size=4096),
    "adamw 290 in backward": partial(adamw_in_backward, tensors=290, size=4096),
}

CPU_CASES: Cases = {
    "loss 2048x32000": partial(loss, shape=(2048, 32000)),
    "loss 2048x32000 bfloat16": partial(loss, shape=(2048, 32000), dtype=bfloat16),
    "loss 509x151936": partial(loss, shape=(509, 151936)),
    "loss 1024x33712 dense": partial(loss, shape=(1024, 33712), dense=True),
    "loss 2048x32000 changing length": partial(changing_loss, rows=2048, classes=32000),
    "loss 4096x1000": partial(loss, shape=(4096, 1000)),
    "loss 65536x50": partial(loss, shape=(65536, 50)),
    "loss 262144x17": partial(loss, shape=(262144, 17)),
    "loss 8x21x256x256": partial(loss, shape=(8, 21, 256, 256)),
    "loss 32x10": partial(loss, shape=(32, 10)),
    "ort 2048x32000": partial(onnxruntime_loss, rows=2048, classes=32000),
    "linear 1024x576x49152": partial(linear_loss, rows=1024, width=576, classes=49152),
    "linear 1024x576x49152 half ignored": partial(
        linear_loss, rows=1024, width=576, classes=49152, masked=True
    ),
    "linear 1024x576x49152 bfloat16": partial(
        linear_loss, rows=1024, width=576, classes=49152, dtype=bfloat16
    ),
    "linear 4096x576x49152 bfloat16": partial(
        linear_loss, rows=4096, width=576, classes=49152, dtype=bfloat16
    ),
    "linear 8192x128x49152": partial(linear_loss, rows=8192, width=128, classes=49152),
    "linear 1024x576x49152 LoRA": partial(
        adapted_loss, rows=1024, width=576, classes=49152, rank=16
    ),
    "scores 2048x32000": partial(scores, rows=2048, classes=32000),
    "divergence 2048x32000": partial(distillation, rows=2048, classes=32000),
    "linear scores 1024x576x49152": partial(linear_scores, rows=1024, width=576, classes=49152),
    "linear scores 1024x576x49152 frozen": partial(
        frozen_scores, rows=1024, width=576, classes=49152
    ),
    "linear scores 4096x32x49152": partial(linear_scores, rows=4096, width=32, classes=49152),
    "linear divergence 1024x576x49152": partial(
        linear_distillation, rows=1024, width=576, classes=49152
    ),
    "linear divergence 4096x32x49152": partial(
        linear_distillation, rows=4096, width=32, classes=49152
    ),
    "linear divergence 512x384x32000 with labels": partial(
        labelled_distillation, rows=512, width=384, classes=32000
    ),
    "top-k 1024x576x49152": partial(top_k, rows=1024, width=576, classes=49152, k=32),
    "top-k 4096x32x49152": partial(top_k, rows=4096, width=32, classes=49152, k=32),
    "top-k divergence 1024x576x49152": partial(
        top_k_distillation, rows=1024, width=576, classes=49152, k=32
    ),
    "top-k divergence 4096x32x49152": partial(
        top_k_distillation, rows=4096, width=32, classes=49152, k=32
    ),
    "adamw 64M": partial(adamw, tensors=16, size=4_000_000),
    "adamw 1000x768": partial(adamw, tensors=1000, size=768),
    "adamw 1000x768 new gradients": partial(adamw, tensors=1000, size=768, new_grads=True),
    "adamw 1000x768 changing gradients": partial(
        adamw, tensors=1000, size=768, new_grads=True, absent_share=0.1
    ),
    "adamw 4x768": partial(adamw, tensors=4, size=768),
    "adamw 64M bfloat16 stochastic": partial(adamw, tensors=16, size=4_000_000, **_STOCHASTIC),
    "adamw 64M bfloat16 split": partial(adamw, tensors=16, size=4_000_000, **_SPLIT),
    "adamw 64M bfloat16 8bit": partial(adamw, tensors=16, size=4_000_000, **_8BIT),
    "adamw 64M bfloat16 masters clipped": partial(adamw, tensors=16, size=4_000_000, **_MASTERS),
    "adamw 64M averaged": partial(adamw_averaged, tensors=16, size=4_000_000),
    "adamw 64M with norms": partial(adamw_reported, tensors=16, size=4_000_000),
    **_HOST_BOUND,
    "muon 4x384": partial(muon, layers=4, width=384),
    "muon 4x768": partial(muon, layers=4, width=768),
}
GPU_CASES: Cases = {  # those that matter most come first, in case time runs out
    "loss 16384x131072 bfloat16": partial(loss, shape=(16384, 131072), dtype=bfloat16),
    "adamw 1B": partial(adamw, tensors=250, size=4_000_000),
    "linear 4096x4096x128256 bfloat16": partial(
        linear_loss, rows=4096, width=4096, classes=128256, dtype=bfloat16
    ),
    "loss 8192x50257 bfloat16": partial(loss, shape=(8192, 50257), dtype=bfloat16),
    "scores 8192x131072 bfloat16": partial(scores, rows=8192, classes=131072, dtype=bfloat16),
    "divergence 4096x131072 bfloat16": partial(
        distillation, rows=4096, classes=131072, dtype=bfloat16
    ),
    "muon 12x768": partial(muon, layers=12, width=768),
    "muon 4x4096": partial(muon, layers=4, width=4096),
    "loss 8192x32000": partial(loss, shape=(8192, 32000)),
    "loss 4096x33712 dense": partial(loss, shape=(4096, 33712), dense=True),
    "loss 4194304x17": partial(loss, shape=(4194304, 17)),
    "loss 32x21x512x512": partial(loss, shape=(32, 21, 512, 512)),
    "loss 32x10": partial(loss, shape=(32, 10)),
    "linear 16384x768x50257 bfloat16": partial(
        linear_loss, rows=16384, width=768, classes=50257, dtype=bfloat16
    ),
    "linear 16384x2048x128256 bfloat16": partial(linear_loss, rows=16384, **_LARGE_HEAD),
    "linear scores 8192x2048x128256 bfloat16": partial(linear_scores, rows=8192, **_LARGE_HEAD),
    "linear divergence 4096x2048x128256 bfloat16": partial(
        linear_distillation, rows=4096, **_LARGE_HEAD
    ),
    "top-k 4096x2048x128256 bfloat16": partial(top_k, rows=4096, k=32, **_LARGE_HEAD),
    "top-k divergence 4096x2048x128256 bfloat16": partial(
        top_k_distillation, rows=4096, k=32, **_LARGE_HEAD
    ),
    "adamw 1000x768": partial(adamw, tensors=1000, size=768),
    "adamw 1B bfloat16 stochastic": partial(adamw, tensors=250, size=4_000_000, **_STOCHASTIC),
    "adamw 1B bfloat16 8bit": partial(adamw, tensors=250, size=4_000_000, **_8BIT),
    "adamw 1B bfloat16 split": partial(adamw, tensors=250, size=4_000_000, **_SPLIT),
    "adamw 1B bfloat16 masters clipped": partial(adamw, tensors=250, size=4_000_000, **_MASTERS),
    "adamw 1B averaged": partial(adamw_averaged, tensors=250, size=4_000_000),
    "adamw 1B with norms": partial(adamw_reported, tensors=250, size=4_000_000),
    **_HOST_BOUND,
}


def select(device: str, filters: list[str]) -> Cases:
    """A filter that is a case's whole name picks that case alone."""
    cases = GPU_CASES if device == "cuda" else CPU_CASES
    chosen = set() if filters else set(cases)
    for text in filters:
        matches = {text} if text in cases else {name for name in cases if text in name}
        if not matches:
            raise ValueError(f"no case matches {text!r}: `fusestep bench --list` names them")
        chosen |= matches
    return {name: case for name, case in cases.items() if name in chosen}
