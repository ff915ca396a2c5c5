"""Compiles the trainer's step with the TPU compiler for an absent slice. This is what `megattn check` runs."""
