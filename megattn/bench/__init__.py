"""`megattn bench`: our kernel beside JAX Splash and Tokamax, forward and backward. That much needs no torch."""

from megattn.bench.jobs import MeasurementError, estimate
from megattn.bench.workloads import WORKLOADS, Workload
from megattn.common.old_paths import old_paths

__all__ = ["WORKLOADS", "MeasurementError", "Workload", "estimate"]

__path__.append(old_paths(__name__))
