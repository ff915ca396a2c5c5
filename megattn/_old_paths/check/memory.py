from megattn.estimator.step.memory import check_state_fits, gib, refusal
