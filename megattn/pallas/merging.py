"""Joins the forward passes over two sets of keys."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from megattn.core.settings import LOG2_E
from megattn.pallas.problem import Outputs


def merged(total: Outputs, part: Outputs, relative: bool) -> Outputs:
    """Combines the attention over two sets of keys into the attention over both."""
    max_logit = None if total.max_logit is None else jnp.maximum(total.max_logit, part.max_logit)
    first, second = (x.lse + (x.max_logit - _finite(max_logit)) * LOG2_E if relative else x.lse for x in (total, part))
    lse = jnp.logaddexp2(first, second)
    out = total.out * jnp.exp2(first - _finite(lse)).mT + part.out * jnp.exp2(second - _finite(lse)).mT
    return Outputs(out, lse, max_logit)


def _finite(statistic: Any) -> jax.Array:
    """Gives a query that sees no key a statistic of 0, so that subtracting it makes no NaN."""
    return jnp.where(statistic == -math.inf, 0.0, statistic)
