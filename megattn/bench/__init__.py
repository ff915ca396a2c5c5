"""`megattn bench`: our kernel beside JAX Splash and Tokamax, forward and backward. Only `--cpu` needs torch."""

from megattn.bench._jobs import MeasurementError, estimate
from megattn.bench._workloads import WORKLOADS, Workload

__all__ = ["WORKLOADS", "MeasurementError", "Workload", "estimate"]
