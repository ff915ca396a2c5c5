"""The benchmarks behind `megattn bench`.

The main one compares our kernel's forward and backward passes with those of two peers, JAX Splash and Tokamax. That
comparison runs without torch.
"""

from megattn.bench.jobs import MeasurementError, estimate
from megattn.bench.workloads import WORKLOADS, Workload
from megattn.common.old_paths import old_paths

__all__ = ["WORKLOADS", "MeasurementError", "Workload", "estimate"]

__path__.append(old_paths(__name__))
