"""The benchmarks behind `megattn bench`.

The main one compares our kernel's forward and backward passes with those of two peers, JAX Splash and Tokamax. That
comparison runs without torch.
"""

from megattn.bench.jobs import MeasurementError, estimate
from megattn.bench.workloads import WORKLOADS, Workload

__all__ = ["WORKLOADS", "MeasurementError", "Workload", "estimate"]
