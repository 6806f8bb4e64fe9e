"""Kernel bodies. Each kernel's module has `build(variant)`, which gives the function to compile.

A kernel takes one address, laid out by `threads.launch`.
"""
