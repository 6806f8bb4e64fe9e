"""Explicit vectors for numba.

A kernel is an ordinary numba function that holds the loops. The straight-line vector code inside
them is written in `@inlined` functions: plain Python that runs once, at compile time, on `Vec`
values, each operator emitting one LLVM instruction. LLVM splits a `Vec` into as many registers
as the target needs, so one body serves SSE2, AVX2, AVX-512 and NEON.
"""
