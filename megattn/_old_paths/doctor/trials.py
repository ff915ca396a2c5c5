from megattn.bench.trials import TOLERANCE, TRIALS, Trial, choices, dtype_for, errors
