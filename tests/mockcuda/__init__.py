"""A CUDA device for a CPU build of torch, so that the host code that only a card reaches can run.

Its tensors are plain ones with `is_cuda` true, in host memory. Autograd's device thread, autocast,
pinned memory and Triton's binder are the real ones. docs/gpu_design.md says what that proves.

    plugin         the pytest plugin
    installation   puts the rest in place, before anything touches torch.cuda
    device.cpp     the allocators and hooks that torch asks of any device
    card           runs, queues or only logs each operation on a CUDA tensor
    operators      what an operation gives on a card, where that differs from a CPU
    runtime        stands in for torch.cuda: streams, events and graphs
    launcher       stands in for Triton's driver, and gives the kernels their values
    costs          counts a log, and models its time on an H100
    cases          the calls that are counted, at the sizes of real models
    __main__       prints those counts: python -m tests.mockcuda
"""

import os

# A worker or a child of the tests inherits it, and Triton reads it when it is first imported.
os.environ.pop("TRITON_INTERPRET", None)
