"""`megattn check`: compiles the trainer's step with the TPU compiler, for a slice that is not there."""
