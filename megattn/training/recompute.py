"""The one policy for recomputation. It names what a block keeps besides its input, and every runtime follows it.

A runtime that runs a block twice takes `contexts`. One that traces a block's two passes as one graph takes `marking`
and `partition`.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy

from megattn.backends.saved_activations import SavedActivations, changing_projections, nothing_to_keep
from megattn.layers.heads import PARALLELISM
from megattn.models.config import ModelConfig
from megattn.models.gpt import Block, BlockResult

# "attention" is its output and lse, with a selector's choices. "outputs" is what the two sublayers return, and "qkv"
# and "ffn" are what their first projections do.
Name = Literal["attention", "outputs", "qkv", "ffn"]
_Run = AbstractContextManager[None]
_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class Policy(NamedTuple):
    keeps: tuple[Name, ...]

    @classmethod
    def of(cls, config: ModelConfig) -> Policy:
        return cls(tuple(name for name in get_args(Name) if getattr(config, f"keep_{name}")))

    def contexts(self, block: Block, is_lazy: bool = False) -> tuple[_Run, _Run]:
        """Returns the contexts for a block's first run, which keeps things, and for its second, which reuses them."""
        attention, outputs = SavedActivations(), deque[Tensor]()

        @contextlib.contextmanager
        def run(is_first: bool) -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                if "attention" in self.keeps:
                    stack.enter_context(attention.recording() if is_first else attention.replaying())
                if is_lazy:
                    stack.enter_context(self._changing(block, functools.partial(_keep_or_replace, outputs, is_first)))
                elif set(self.keeps) - {"attention"}:  # Otherwise the block may be a compiled function.
                    stack.enter_context(_KeptMatmuls(outputs, is_first).within(self._projections(block)))
                yield

        return run(True), run(False)

    def marking(self, block: Block) -> _Run:
        """Marks the kept values in a trace. Only those that the backward pass reads will be stored."""
        return self._changing(block, _marked)

    def _projections(self, block: Block) -> list[nn.Module]:
        """Returns the modules whose products are kept."""
        inputs = [x for name, x in block.attention.named_children() if name in PARALLELISM and name != "linear_proj"]
        # Without a norm after it, the backward pass never reads the feed-forward layer's output.
        last = [] if isinstance(block.post_ffn_norm, nn.Identity) else [block.down]
        modules: dict[Name, Sequence[nn.Module]]
        modules = {"outputs": [block.attention.linear_proj, *last], "qkv": inputs, "ffn": [block.gate, block.up]}
        return [module for name in self.keeps for module in modules.get(name, ())]

    @contextlib.contextmanager
    def _changing(self, block: Block, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Passes each kept value through `change`. On XLA the layer does not call its projections' modules."""
        modules = [x for x in self._projections(block) if x in (block.gate, block.up, block.down)]
        with (
            _changing_outputs(modules + [block.attention] * ("outputs" in self.keeps), change),
            changing_projections(change) if "qkv" in self.keeps else contextlib.nullcontext(),
        ):
            yield

    def partition(self, joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        """Cuts a joint graph so that the backward pass recomputes all that is not kept. Tracing undoes `checkpoint`."""

        def calls(pattern: str) -> list[torch.fx.Node]:
            return [
                node for node in joint.graph.nodes if re.fullmatch(rf"megattn\.{pattern}\.default", str(node.target))
            ]

        kept = calls("kept")
        if "attention" in self.keeps:
            if not (forwards := calls(r"\w+_forward")):
                raise nothing_to_keep()
            # Choices that were made again might differ by rounding, and would then not belong to the kept lse.
            kept += [*calls("choose_blocks"), *forwards, *(user for call in forwards for user in call.users)]
        for node in joint.graph.nodes:
            if node.op == "call_function":
                policy = CheckpointPolicy.MUST_SAVE if node in kept else CheckpointPolicy.MUST_RECOMPUTE
                node.meta.update(recompute=policy, ac_graph_id=0)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)


class _KeptMatmuls(TorchDispatchMode):
    """Keeps the products of some projections, or returns them without multiplying. Autograd sees no difference."""

    def __init__(self, products: deque[Tensor], is_first: bool) -> None:
        super().__init__()
        self._products, self._is_first = products, is_first

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _MATMULS and not self._is_first:
            return self._products.popleft()
        result = function(*args, **(kwargs or {}))
        if function in _MATMULS:
            self._products.append(result.detach())
        return result

    @contextlib.contextmanager
    def within(self, projections: Sequence[nn.Module]) -> Iterator[None]:
        """A mode slows every operator, so this one is on only while these modules run."""
        with contextlib.ExitStack() as hooks, contextlib.ExitStack() as mode:

            def turn_on(*_: object) -> None:
                mode.enter_context(self)

            for module in projections:
                hooks.enter_context(module.register_forward_pre_hook(turn_on))
                hooks.enter_context(module.register_forward_hook(lambda *_: mode.close()))
            yield


class _Replaced(torch.autograd.Function):
    """Gives a recomputed tensor its kept value. A lazy device then drops the work that only led to that tensor."""

    @staticmethod
    def forward(ctx: Any, recomputed: Tensor, kept: Tensor) -> Tensor:
        return kept.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None


def _keep_or_replace(kept: deque[Tensor], is_first: bool, output: Tensor) -> Tensor:
    if is_first:
        kept.append(output.detach())
        return output
    return _Replaced.apply(output, kept.popleft())  # type: ignore[no-any-return]


@torch.library.custom_op("megattn::kept", mutates_args=())
def _marked(x: Tensor) -> Tensor:
    """Marks a value in the traced graph, for `partition` to find. XLA drops the copy."""
    return x.clone()


_marked.register_fake(torch.empty_like)
_marked.register_autograd(lambda _, gradient: gradient)


@contextlib.contextmanager
def _changing_outputs(modules: Sequence[nn.Module], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    def hook(_: nn.Module, __: Any, output: BlockResult) -> BlockResult:
        return change(output) if isinstance(output, Tensor) else (change(output[0]), output[1])

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook))
        yield
