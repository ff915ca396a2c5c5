from megattn.estimator.step.trace import RecordedStep as Step
from megattn.estimator.step.trace import count_parameters, trace_step
