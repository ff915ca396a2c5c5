"""Estimates time and memory on an absent TPU, using the real TPU compiler.

`kernel` estimates how long one attention call takes. `step` compiles a whole training step and reports its memory.
"""
