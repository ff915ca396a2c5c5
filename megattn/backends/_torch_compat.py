"""The private names of torch that the back ends need, each with its reason."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch._dynamo
from torch import Tensor


def fix_shape(x: Tensor) -> None:
    """Keeps torch.compile from making this tensor's sizes symbolic. It has no public form."""
    torch._dynamo.mark_static(x)


def recompile_limit(variants: int) -> AbstractContextManager[Any]:
    """torch.compile gives up on a function after 8 variants, and torch 2.9 has no public switch for one function."""
    return torch._dynamo.config.patch(recompile_limit=max(variants, torch._dynamo.config.recompile_limit))
