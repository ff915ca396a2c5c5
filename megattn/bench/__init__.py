"""`megattn bench`: our kernel beside JAX Splash and Tokamax, forward and backward. That much needs no torch."""

from megattn.bench._jobs import MeasurementError, estimate
from megattn.bench._workloads import WORKLOADS, Workload

__all__ = ["WORKLOADS", "MeasurementError", "Workload", "estimate"]
