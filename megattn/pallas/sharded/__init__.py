"""Runs the kernels on each device of a mesh, with the collectives that context parallelism needs."""
