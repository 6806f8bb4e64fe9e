"""Stands in for Triton's driver. Triton binds and specialises each launch, but compiles nothing."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from .card import Operand
from .costs import kernel_work
from .operators import tensors_in

_LAUNCHERS_OWN_ARGUMENTS = 6  # The stream, the function, its metadata and hooks come first.


def replace_triton_driver(card):
    def compile_nothing(kernel, key, signature, device, *rest):
        _ = kernel.cache_key  # This finds the globals that each launch checks.
        name = kernel.__name__
        card.variants.add((name, key))

        def run(x, y, z, *arguments):
            with card.own_work():
                arguments = arguments[_LAUNCHERS_OWN_ARGUMENTS:]
                tensors = tensors_in(arguments)
                _require_on(torch.device("cuda", device), name, tensors)
                if card.log is not None:
                    named = dict(zip(kernel.arg_names, arguments, strict=False))
                    work = kernel_work(name, named, programs=x * y * z)
                    card.note("triton", name, list(map(Operand.of, tensors)), work)

        compiled = SimpleNamespace(
            run=run, function=0, packed_metadata=0, launch_metadata=lambda *args: None
        )
        kernel.device_caches[device][0][key] = compiled
        return compiled

    triton.runtime.jit.JITFunction._do_compile = compile_nothing
    driver = SimpleNamespace(
        get_current_device=torch.cuda.current_device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_active_torch_device=lambda: torch.device("cuda", 0),
    )
    triton.runtime.driver.set_active(driver)


def _require_on(device, name, tensors):
    for tensor in tensors:
        if tensor.numel() and tensor.device != device:
            raise ValueError(f"mock CUDA: {name} on {device} got a pointer on {tensor.device}")


def take_values_from_the_reference(card):
    """The GPU back end still prepares and logs each launch. The reference one gives its values."""
    from fusestep._kernels import gpu, reference

    def both(launches, computes):
        def call(*args, **kwargs):
            if card.is_dry:
                return launches(*args, **kwargs)
            with card.dry():
                launches(*args, **kwargs)
            with card.own_work():
                return computes(*args, **kwargs)

        return call

    for name in gpu.__all__:
        setattr(gpu, name, both(getattr(gpu, name), getattr(reference, name)))
