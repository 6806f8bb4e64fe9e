"""Runs the PTX that Triton emits on the CPU, and checks what a GPU would not forgive.

Triton's own binder, specialiser and compiler run, on CPU tensors. Only the device is replaced.
docs/gpu_design.md says what that proves. The modules, in the order of a launch:

    plugin            the pytest plugin, and its options
    driver            stands in for Triton's CUDA driver and launcher
    tensors           finds the memory that a launch may touch
    decode            parses PTX into a table of instructions
    machine           builds machine.cpp, which schedules warps and checks their accesses
    instructions.cpp  what each instruction computes. Most take one line
"""

import os

# A worker or a child of the tests inherits it, and Triton reads it when it is first imported.
os.environ.pop("TRITON_INTERPRET", None)
