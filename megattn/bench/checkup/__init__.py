"""The checks and timings of `megattn doctor --full`, and its report."""
