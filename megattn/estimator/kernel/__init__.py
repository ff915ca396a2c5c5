"""Estimates how long a JAX function takes on a TPU, with the real TPU compiler and no TPU.

A TPU runs a static schedule, and libtpu can compile for an absent chip. `estimate` dumps each Pallas kernel's schedule,
executes its scalar code with the real prefetch operands, and queues its DMAs at HBM bandwidth. The result is
deterministic.

Compared with hardware timings of a causal forward pass, the estimates for eight v6e shapes are off by -6.5% to +3.5%,
and those for two tpu7x shapes are 16-17% too low. Neither v5e nor any backward pass has been checked against hardware.
The XLA ops around the kernels are charged only for their HBM traffic, which makes sorts and gathers look too cheap.

Importing this package has no side effects, and loads neither JAX nor libtpu.
"""

from megattn.estimator.kernel.report import Estimate
from megattn.estimator.kernel.total import RATES, estimate, prepare, rates_of

__all__ = ["RATES", "Estimate", "estimate", "prepare", "rates_of"]
