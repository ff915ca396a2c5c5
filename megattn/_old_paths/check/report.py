from megattn.estimator.step.report import Order, body, heading
