"""A class of transformers as the trainer's model. Its own code runs, with megattn's attention and experts in it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from megattn.common.errors import InputError
from megattn.core.tensor_checks import is_autocasting
from megattn.integrations.transformers import classes, described, trial
from megattn.integrations.transformers.experts import RoutingByComparison, experts_forward
from megattn.models.base import Model, Routing, weight_axes
from megattn.models.config import ModelConfig
from megattn.models.weights import base_name, is_adapter
from megattn.parallel import Sharding, is_on_xla
from megattn.parallel.layout import Layout, PartitionSpec, layout_for
from megattn.parallel.layout.base import Parallelism
from megattn.swap.layer import Layer
from megattn.swap.request import Request

_LARGE = 1 << 22  # A smaller weight of no known role, such as a router's, is copied to every device.


@dataclasses.dataclass(eq=False)
class TrainedLayer(Layer):
    keeps_max_logit: bool = False
    max_logit: Tensor | None = None

    def attend(self, request: Request, training: bool) -> Tensor:
        out, *stats = self.results(
            dataclasses.replace(request, needs_stats=self.keeps_max_logit and training), training
        )
        if stats:
            self.max_logit = stats[1].amax((0, 2))
        return out


class TransformersModel(Model):
    """Its weights have the class's own names. Stored buffers count as frozen weights, and a tied weight counts once.

    A scalar has one dimension. All weights are on the meta device, and the other buffers on the CPU.
    """

    inner: Any

    def __init__(self, config: ModelConfig, sharding: Sharding | None = None, sequence_parallel: bool = False) -> None:
        super().__init__()
        self.config, self._settings = config, config.transformers or {}
        self.facts = facts = trial.facts_of(self._settings, config.model_class)
        inner = vars(self)["inner"] = classes.build(self._settings, config.model_class)
        vars(self).update({name: vars(inner)[name] for name in ("_modules", "_parameters", "_buffers")})
        self.vocab_size, self.balancing_weight = facts.vocab_size, facts.balancing_weight
        self.has_routers = bool(facts.routers)
        self.layout = layout_for(sharding, weight_axes(sharding), sequence_parallel)
        self._routed: list[Tensor] | None = None

        trial.swap(inner, plan := facts.plan | described.overrides_of(config))
        own = (
            inner.config.get_text_config()
        )  # Its own balancing loss would count padding, and differ from mesh to mesh.
        own.output_router_logits = own.use_cache = False
        self._layers = [
            TrainedLayer({**plan[name], **({"sharding": sharding} if sharding else {})}) for name in facts.layers
        ]
        for name, layer in zip(facts.layers, self._layers, strict=True):
            vars(inner.get_submodule(name))["_megattn"] = layer
        self.aliases = classes.aliases_in(inner)
        self._stored_buffers = self._take_weights()
        self._redirect(sharding)

    def _take_weights(self) -> set[str]:
        """Returns the names of the stored buffers."""
        buffers = set()
        for name, x in self.inner.state_dict(keep_vars=True).items():
            owner, _, leaf = name.rpartition(".")
            module = self.inner.get_submodule(owner)
            if not x.is_floating_point():
                raise InputError(f"{self.facts.name} cannot be trained: a checkpoint cannot hold its {x.dtype} {name}")
            if not x.requires_grad:
                buffers.add(name)
            setattr(module, leaf, nn.Parameter(x.detach().to("meta", torch.float32).view(x.shape or 1)))
            if name in self.aliases:  # Two modules that hold one weight would come apart on any device or mesh.
                delattr(module, leaf)
                read = property(lambda _, first=self.aliases[name]: self._weight(first))  # type: ignore[misc]
                module.__class__ = type(type(module).__name__, (type(module),), {leaf: read})
        return buffers

    def _weight(self, name: str) -> Tensor:
        return functools.reduce(getattr, name.split("."), self.inner)  # type: ignore[no-any-return]

    def _redirect(self, sharding: Sharding | None) -> None:
        inner, facts = self.inner, self.facts
        inner.get_submodule(facts.head).forward = self._stop_at_head
        # This comes before the swap's hook, which keeps the ids for whichever backward pass starts at the result.
        inner.register_forward_hook(lambda *_: vars(self).pop("_normed"), prepend=True)
        for name in facts.experts:
            inner.get_submodule(name).forward = functools.partial(self._experts, inner.get_submodule(name), sharding)
        for name, place in facts.routers.items():
            inner.get_submodule(name).register_forward_hook(functools.partial(self._note_router, place))
        for module in (inner.get_input_embeddings(), *self.decoder_blocks()):
            module.register_forward_hook(self._as_residual)
        for module in map(inner.get_submodule, facts.solvers):
            module.forward = functools.partial(_under, _Solving(), module.forward)
        if sharding is None or not is_on_xla(sharding):
            return
        for name in facts.experts:
            around, count = inner.get_submodule(name.rpartition(".")[0]), len(inner.get_submodule(name).down_proj)
            around.forward = functools.partial(_under, RoutingByComparison(count), around.forward)
        for name, kind in self._kinds().items():
            module = inner.get_submodule(name)
            if isinstance(module, nn.Embedding):
                module.forward = functools.partial(_under, _Embedding(self.layout), module.forward)  # type: ignore[method-assign]
            elif name != facts.head:
                module.forward = functools.partial(_linear, self.layout, kind, module)

    def _kinds(self) -> dict[str, Parallelism]:
        """The class's own plan says how the tensor axis splits each projection. No choice changes the result."""
        plan = {re.compile(x.replace("*", r"\d+")): style for x, style in (self.inner.tp_plan or {}).items()}
        kinds: dict[str, Parallelism] = {self.facts.head: "column"}
        for name, module in self.inner.named_modules():
            name = name.removesuffix(".base_layer")
            style = next((str(style) for pattern, style in plan.items() if pattern.fullmatch(name)), "")
            if name in self.facts.called and isinstance(module, nn.Embedding):
                kinds[name] = "column"
            elif name in self.facts.called and type(module) in (nn.Linear, Conv1D):
                kinds.setdefault(name, "column" if "colwise" in style else "row" if "rowwise" in style else "whole")
        return kinds

    def _stop_at_head(self, normed: Tensor) -> Tensor:
        vars(self)["_normed"] = normed
        return normed.new_zeros(*normed.shape[:2], 1)

    def _as_residual(self, _: nn.Module, given: Any, hidden: Any) -> Any:
        if not _is_tokens(hidden):
            return hidden
        is_narrow = self.residual_dtype is not None and is_autocasting(hidden)
        return self.layout.stream(hidden.to(self.residual_dtype) if is_narrow else hidden)

    def _experts(self, module: nn.Module, sharding: Sharding | None, *args: Any, **kwargs: Any) -> Tensor:
        if self._routed is not None:
            self._chosen.append(args[1] if len(args) > 1 else kwargs["top_k_index"])
        return experts_forward(module, sharding, *args, **kwargs)

    def _note_router(self, place: int | None, _: nn.Module, given: Any, out: Any) -> None:
        if self._routed is not None:
            self._routed.append(out if place is None else out[place])

    def forward(
        self,
        tokens: Tensor,
        segment_ids: Tensor,
        position_ids: Tensor,
        *,
        segment_parents: Tensor | None = None,
        return_indexer_loss: bool = False,
        finish: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Any:
        self.inner.training, head = self.training, self.inner.get_submodule(self.facts.head)
        tree = {} if segment_parents is None else {"segment_parents": segment_parents}
        with self._noting_routes(segment_ids), trial.documents_as_given():
            normed = self.inner(**self.facts.calling.arguments(self.inner, tokens, segment_ids, position_ids), **tree)
        weight = head.weight
        if head.bias is not None:  # As one more column, it needs no path of its own through the loss.
            normed, weight = F.pad(normed, (0, 1), value=1), torch.cat([weight, head.bias[:, None]], 1)
        result = (finish or self.logits)(normed, weight)
        return (result, None) if return_indexer_loss else result

    @contextlib.contextmanager
    def _noting_routes(self, segment_ids: Tensor) -> Iterator[None]:
        """A block that is recomputed runs outside this, and so counts once."""
        self._routed, self._chosen = [] if self.training and self.facts.routers else None, list[Tensor]()
        try:
            yield
        finally:
            routed, chosen, self._routed, self._chosen = self._routed, self._chosen, None, []
        if routed:
            real, experts = (
                (segment_ids >= 0).flatten()[:, None],
                torch.arange(routed[0].shape[-1], device=segment_ids.device),
            )
            counts = [((x[..., None] == experts) & real[..., None]).sum((0, 1), dtype=torch.float32) for x in chosen]
            wanted = [torch.where(real, x.flatten(0, -2).float().softmax(1), 0).sum(0) for x in routed]
            self.routing = Routing(
                torch.stack(counts).sum(0), torch.stack(wanted).sum(0), real.float().sum() * len(routed)
            )

    def logits(self, normed: Tensor, weight: Tensor) -> Tensor:
        return trial.after_head(self.layout.linear("column", normed, weight), self.facts)

    def head_weight(self) -> Tensor:
        return self._weight(f"{self.facts.head}.weight")

    def attention_layers(self) -> list[TrainedLayer]:
        return self._layers

    def decoder_blocks(self) -> list[nn.Module]:
        return [self.inner.get_submodule(name) for name in self.facts.blocks]

    def apart(self) -> list[nn.Module]:
        inside = tuple(f"{name}." for name in self.facts.blocks)
        return [] if any(name.startswith(inside) for name in self.aliases.values()) else self.decoder_blocks()

    def constants(self) -> set[str]:
        idle = tuple(f"{name}." for name in self.facts.idle)
        return {name for name, _ in self.named_parameters() if name in self._stored_buffers or name.startswith(idle)}

    def linears(self) -> list[str]:
        """Returns the names of the blocks' linear layers that are called as such, apart from the routers."""
        inside = tuple(f"{name}." for name in self.facts.blocks)
        found = [name for name, x in self.inner.named_modules() if type(x) in (nn.Linear, Conv1D)]
        routers = tuple(f"{name}." for name in self.facts.routers)
        return [x for x in found if x.startswith(inside) and x in self.facts.called and not f"{x}.".startswith(routers)]

    def matrices(self) -> dict[Tensor, float]:
        found: dict[Any, float] = {
            x.weight: 1.0 for block in self.decoder_blocks() for x in block.modules() if type(x) in (nn.Linear, Conv1D)
        }
        for name, share in self.facts.experts.items():
            found |= {x: share for x in self.inner.get_submodule(name).parameters(recurse=False) if x.dim() == 3}
        return found

    def weight_specs(self) -> dict[str, PartitionSpec]:
        specs, axes = self.layout.specs(**self._kinds()), self.layout.fsdp + self.layout.heads
        for name, x in self.named_parameters() if axes else ():
            if (
                name not in specs
                and x.dim() > 1
                and (x.numel() >= _LARGE or name.rpartition(".")[0] in self.facts.experts)
            ):
                shards = math.prod(self.layout.sharding.mesh.shape()[axis] for axis in axes)  # type: ignore[attr-defined]
                cut = max(range(x.dim()), key=lambda dim: (x.shape[dim] % shards == 0, -dim))
                specs[name] = tuple(axes if dim == cut else () for dim in range(x.dim()))
        return specs

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        names = {base_name(name): name for name, _ in self.named_parameters()}
        yield from [(name, torch.zeros(x.shape)) for name, x in self.named_parameters() if is_adapter(name)]
        fresh = classes.build(self._settings, self.config.model_class)
        yield from ((names[name], x) for name, x in classes.first_weights(fresh, self.facts.blocks, seed))


def _is_tokens(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 3


def _linear(layout: Any, kind: Parallelism, module: Any, x: Tensor) -> Tensor:
    """Unless it is told to gather the weight, XLA may gather all devices' tokens instead."""
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    if _is_tokens(x):
        return layout.linear(kind, x, weight, module.bias)  # type: ignore[no-any-return]
    return F.linear(x, layout.pin(weight, ((), ())), module.bias)


def _under(mode: TorchFunctionMode, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)


class _Embedding(TorchFunctionMode):
    """Looks tokens up as the GPT does, inside whatever a subclass adds. The padding token's row gets no gradient."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.embedding or args[0].dim() != 2 or kwargs["max_norm"] or kwargs["scale_grad_by_freq"]:
            return func(*args, **kwargs or {})
        found, padding = self._layout.embed(*args), kwargs["padding_idx"]
        return found if padding is None else torch.where((args[0] == padding)[..., None], found.detach(), found)


class _Solving(TorchFunctionMode):
    """torch_xla has only the older of torch's triangular solvers, and would run the newer one on the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.linalg.solve_triangular and args[0].device.type == "xla" and "left" not in kwargs:
            return torch.triangular_solve(args[1], args[0], **kwargs).solution
        return func(*args, **kwargs)
