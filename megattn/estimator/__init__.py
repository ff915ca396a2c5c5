"""Time and memory on a TPU that is not there, from the real TPU compiler.

`kernel` estimates how long one attention call takes. `step` compiles a whole training step and reports its memory.
"""
