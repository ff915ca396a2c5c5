"""The private names of torch that the back ends need, each with its reason."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch._dynamo
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Skips an op's own autograd rule, where an autograd.Function has already taken that job. The rule costs a quarter of a
# cached call even under no_grad, and torch has no public way around it.
below_autograd = torch._C._AutoDispatchBelowAutograd


def fix_shape(x: Tensor) -> None:
    """Keeps torch.compile from making this tensor's sizes symbolic. It has no public form."""
    torch._dynamo.mark_static(x)


def recompile_limit(variants: int) -> AbstractContextManager[Any]:
    """torch.compile gives up on a function after 8 variants, and torch 2.9 has no public switch for one function."""
    return torch._dynamo.config.patch(recompile_limit=max(variants, torch._dynamo.config.recompile_limit))


def keeping_views(op: Callable[..., Any]) -> Callable[..., Any]:
    """XLA tensors have views only through torch's functionalization, which is off inside a custom op.

    Without it a write to a view is silently lost. torch has no public way to turn it back on.
    """

    def unwrapped(x: Tensor) -> Tensor:
        torch._sync(x)
        return torch._from_functional_tensor(x)

    def run(*arguments: Any) -> Any:
        if not any(isinstance(x, Tensor) and x.device.type == "xla" for x in tree_leaves(arguments)):
            return op(*arguments)
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
            return tree_map_only(Tensor, unwrapped, op(*tree_map_only(Tensor, torch._to_functional_tensor, arguments)))

    return run
