"""The Pallas kernels behind torch tensors: a pair of custom ops, and a bridge for each kind of device."""

from megattn.backends.pallas.ops import attend

__all__ = ["attend"]
