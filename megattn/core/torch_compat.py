"""The private names of torch that megattn needs, each with its reason."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch._dynamo
import torch._functorch.config
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses import FakeTensor
from torch.fx import traceback as fx_traceback
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

# Skips an op's own autograd rule, where an autograd.Function has already taken that job. The rule costs a quarter of a
# cached call even under no_grad, and torch has no public way around it.
below_autograd = torch._C._AutoDispatchBelowAutograd
_examples: list[Tensor] = []


def size_hint(size: Any) -> int:
    """Returns a size's value in the call that is being traced. `int` would tie the graph to that value."""
    return size if isinstance(size, int) else int(size.node.hint or 128)  # A size that depends on data has no hint.


def show_example(x: Tensor) -> None:
    """Under torch.compile, keeps the fake tensor that stands for x. No public way to it leaves the graph as it is."""
    comptime(_keep_example)


def _keep_example(context: Any) -> None:
    _examples.append(context.get_local("x").as_proxy().node.meta["example_value"])


def examples_shown(count: int) -> list[Tensor]:
    """Returns the latest tensors that `show_example` kept, and drops them all."""
    found = _examples[-count:]
    _examples.clear()
    return found


def outside_the_compiler(work: Callable[[], None]) -> None:
    """Runs `work` on a new thread, and waits for it.

    The caller may be in the middle of torch.compile, and `work` may compile too. So meanwhile the compiler's lock is
    given up, and so is the global flag behind `is_compiling`.
    """
    done, turn = threading.Event(), threading.Condition(compile_lock)

    def run() -> None:
        try:
            work()
        finally:
            with turn:
                done.set()
                turn.notify()

    with turn:
        before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, False
        try:
            threading.Thread(target=run, name="megattn", daemon=True).start()
            turn.wait_for(done.is_set)
        finally:
            torch.compiler._is_compiling_flag = before


def fix_shape(x: Tensor) -> None:
    """Keeps torch.compile from making this tensor's sizes symbolic. It has no public form."""
    torch._dynamo.mark_static(x)


def recompile_limit(variants: int) -> AbstractContextManager[Any]:
    """torch.compile gives up on a function after 8 variants, and torch 2.9 has no public switch for one function."""
    return torch._dynamo.config.patch(recompile_limit=max(variants, torch._dynamo.config.recompile_limit))


@torch.compiler.assume_constant_result
def saves_only_inputs() -> bool:
    """Says whether torch.compile's memory budget is 0. From torch 2.13 on, a region can have a budget of its own."""
    key = getattr(fx_traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)
    own = fx_traceback.get_current_meta().get("custom", {}).get(key)
    return bool((torch._functorch.config.activation_memory_budget if own is None else own) == 0)


@contextmanager
def always_saved() -> Iterator[None]:
    """Tags the operators traced inside it as ones whose results torch.compile must not recompute."""
    meta = fx_traceback.get_current_meta()
    before, meta["recompute"] = meta.get("recompute"), CheckpointPolicy.MUST_SAVE
    try:
        yield
    finally:
        del meta["recompute"]
        meta.update({} if before is None else {"recompute": before})


def is_transformed() -> bool:
    """Says whether a transform of torch.func, or forward-mode differentiation, is under way."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_batched_cotangent(x: Tensor) -> bool:
    """`is_grads_batched=True` and `vectorize=True` use an older vmap, for which Python can give no rule."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


def is_fake(x: Tensor) -> bool:
    return isinstance(x, FakeTensor)


def is_watched() -> bool:
    """Says whether a dispatch mode, such as selective checkpointing, may keep the result of each operator.

    The FLOP counter keeps none, and has to see the matmuls.
    """
    modes = _get_current_dispatch_mode_stack()
    return bool(modes) and any(type(mode).__module__ != "torch.utils.flop_counter" for mode in modes)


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


def orthogonalized(matrix: Tensor) -> Tensor:
    """The Newton-Schulz iteration of `torch.optim.Muon`, with its defaults. It starts with a cast to bfloat16."""
    from torch.optim import _muon as muon

    coefficients = muon.DEFAULT_A, muon.DEFAULT_B, muon.DEFAULT_C
    return muon._zeropower_via_newtonschulz(matrix, coefficients, muon.DEFAULT_NS_STEPS, muon.EPS)


def is_recomputing() -> bool:
    """Says whether checkpointing is running a layer again in a backward pass, which torch does not tell in public."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() >= 0
