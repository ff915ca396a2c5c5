from megattn.estimator.step.absent_slice import placed_like, use_compiler_flags
