"""Builds device.cpp on first use, and puts the mock in place for the rest of the process."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch
import triton

from .card import Card
from .launcher import replace_triton_driver, take_values_from_the_reference
from .runtime import replace_storage_copies, replace_torch_cuda

_registrations = []  # Each lasts only as long as its object.


def _library():
    source = Path(__file__).with_name("device.cpp")
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()
    built = Path(triton.knobs.cache.dir) / "mockcuda" / f"{digest[:16]}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        root = Path(torch.__file__).parent
        command = [os.environ.get("CXX", "g++"), "-std=c++20", "-w", "-shared", "-fPIC", source]
        command += [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, "-o", partial], check=True)
        partial.rename(built)
    return ctypes.CDLL(str(built))


@functools.cache
def install():
    """Gives the `Card`. Call it before anything touches torch.cuda."""
    if torch.version.cuda or torch.version.hip:
        raise RuntimeError(f"the mock needs a CPU build of torch, not {torch.__version__}")
    card = Card()
    library = _library()
    library.install()
    every_operator = torch.library.Library("_", "IMPL")
    every_operator.fallback(card.fallback, "CUDA")
    aten = torch.library.Library("aten", "IMPL")
    aten.impl("copy_", card.copy_, "CUDA")
    _registrations.extend([every_operator, aten])
    replace_torch_cuda(card, library, devices=2)
    replace_storage_copies()
    replace_triton_driver(card)
    take_values_from_the_reference(card)
    return card
