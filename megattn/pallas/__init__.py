"""The Pallas TPU kernels, for JAX arrays. Importing this package loads JAX but not torch.

`plan` chooses the tiles, `kernel` computes on one device, and `gathered` does so for blocks that are selected at run
time. `passes` picks between those two, and `sharded` spreads them over a mesh. `api` wraps all that as a JAX function,
and `export` as a program that the torch back end can splice into its own graph.
"""

from megattn.pallas.api import attention

__all__ = ["attention"]
