"""A Triton driver that runs PTX on the CPU. The binder, specialiser and compiler are real."""

import dataclasses
import struct
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from . import machine
from .decode import decode
from .tensors import regions_of

SHARED_BYTES = {80: 166912, 90: 232448}
FORMATS = {"i1": "b", "u1": "B", "i32": "i", "u32": "I", "i64": "q", "u64": "Q"}
FORMATS |= {"fp32": "f", "fp64": "d"}
SCRATCH_POINTERS = 2  # that Triton adds to every kernel's parameters


@dataclasses.dataclass
class Settings:
    """All but `capability` may change between launches."""

    capability: int = 90
    approximation: str = "rounded"  # one of `machine.APPROXIMATIONS`
    contract: bool = False
    twice: bool = True  # which finds races, but keeps two copies of every tensor that is written


settings = Settings()


def _flatten(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _flatten(*pair)
    elif kind != "constexpr":
        yield kind, value


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.signature, self.metadata = tuple(source.signature.values()), metadata
        self.programs: dict[bool, Any] = {}

    def __call__(self, x: int, y: int, z: int, stream: int, ptx: str, *rest: Any) -> None:
        if settings.contract not in self.programs:
            find_opcode = machine.library().find_opcode
            self.programs[settings.contract] = decode(ptx, find_opcode, settings.contract)
        parameters, tensors = [], []
        for kind, value in _flatten(self.signature, rest[4:]):
            if kind.startswith("*"):
                tensors.append(value)
                parameters.append(struct.pack("Q", value.data_ptr()))
            else:
                parameters.append(struct.pack(FORMATS[kind], value))
        parameters += [bytes(8)] * SCRATCH_POINTERS
        machine.run(
            self.programs[settings.contract],
            (x, y, z),
            self.metadata.num_warps,
            self.metadata.shared,
            parameters,
            regions_of(tensors),
            settings.approximation,
            settings.twice,
        )


class Driver:
    launcher_cls = Launcher
    utils = SimpleNamespace(
        load_binary=lambda name, binary, shared, device: (name, binary.decode(), 0, 0, 1024),
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": SHARED_BYTES[settings.capability]},
    )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", settings.capability, 32)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")


def install() -> None:
    """For the rest of the process, Triton kernels take CPU tensors. Call it before defining any."""
    # Whatever TRITON_INTERPRET is set to later, as it is for the tests' child processes.
    vars(triton.knobs.runtime)["interpret"] = False
    # The "binary" is the PTX itself, under its own key in Triton's cache.
    backend_hash = CUDABackend.hash
    CUDABackend.hash = lambda self: backend_hash(self) + "-ptxsim"
    CUDABackend.make_cubin = lambda self, ptx, *_: ptx.encode()
    triton.runtime.driver.set_active(Driver())
