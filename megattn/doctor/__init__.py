"""The checks and timings of `megattn doctor`, and its report."""
