"""Estimates how long a JAX function takes on a TPU, without one. docs/performance.md gives the errors.

A TPU runs a static schedule. So a front end finds the cycles of each basic block of a kernel, and runs the scalar code
on the real tables, which `operands` computes. `clock` queues the DMAs, and `report` holds the results.

With libtpu, `compiled` has the TPU compiler dump its schedule, and `schedule` runs that. Without it, `mosaic` runs the
layout passes of jaxlib, `instructions` and `pipeline` schedule their result, and `control` runs it.

Importing this package has no side effects, and loads neither JAX nor libtpu.
"""

from megattn.estimator.kernel.compiled import prepare
from megattn.estimator.kernel.report import METHODS, Estimate
from megattn.estimator.kernel.total import RATES, estimate, rates_of, usual_method

__all__ = ["METHODS", "RATES", "Estimate", "estimate", "prepare", "rates_of", "usual_method"]
