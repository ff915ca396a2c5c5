"""Estimates how long a JAX function takes on a TPU, with the real TPU compiler and no TPU.

A TPU runs a static schedule, and libtpu compiles for a chip that is not there. `estimate` dumps each Pallas kernel's
schedule, executes its scalar code with the real prefetch operands, and queues its DMAs at HBM bandwidth. The result is
deterministic.

Against hardware timings of a causal forward pass, eight v6e shapes land between -6.5% and +3.5%, and two tpu7x shapes
16-17% low. v5e and backward passes have no hardware check. XLA's ops around the kernels cost only their HBM traffic,
which flatters sorts and gathers.

Importing this package changes nothing and loads neither JAX nor libtpu.
"""

from megattn.estimator.kernel.dumps import prepare
from megattn.estimator.kernel.report import Estimate
from megattn.estimator.kernel.total import RATES, estimate, rates_of

__all__ = ["RATES", "Estimate", "estimate", "prepare", "rates_of"]
