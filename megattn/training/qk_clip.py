"""QK-clip (Kimi Team, 2025): scales a head's query and key projections down once its logits pass a threshold.

A trial finds the rows that make each head. It gives every output of every projection a number of its own, and reads
those back from q and k at position 0, which RoPE leaves alone.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megattn.common.errors import InputError
from megattn.core.operands import Operands
from megattn.functional import observers
from megattn.layers.self_attention import SparseSelfAttention
from megattn.models.base import Model
from megattn.models.config import ModelConfig, model_config, plain
from megattn.swap.stand_in import with_stand_in
from megattn.training.runtimes.base import Runtime

# For each projection, the place of each output's factor in [1, the heads' whole, the heads' rest, the key heads'].
Rows = dict[str, Tensor]
_FIRST = 2  # the number of the first output


@torch.no_grad()
def clip(model: Model, max_logits: Sequence[Tensor], runtime: Runtime) -> None:
    """Multiplies each head's logits by the threshold over its greatest one, if that is above it.

    Queries and keys share the factor evenly. Queries take more of it where other heads have the same keys.
    """
    limit, layers = runtime.config.train.qk_clip or 0, model.config.layers()
    for layer, rows, greatest in zip(layers, clipped_rows(model), max_logits, strict=True):
        whole = limit / greatest.clamp(min=limit)
        of_keys = whole.view(layer.kv_heads, -1).amax(1, keepdim=True).sqrt()
        factors = torch.cat(
            [whole.new_ones(1), whole, (whole.view(len(of_keys), -1) / of_keys).flatten(), of_keys[:, 0]]
        )
        for name, places in rows.items():
            module, own = model.get_submodule(name), factors.index_select(0, places.to(runtime.device))
            for weight in module.parameters():
                runtime.scale(weight, own[:, None] if weight.dim() == 2 and isinstance(module, nn.Linear) else own)


def clipped_rows(model: Model) -> list[Rows]:
    """Returns them for each layer, or raises if scaling some rows would not scale the logits."""
    for layer in model.config.pattern():
        for key in ("softcap", "score_mod"):
            if getattr(layer, key) is not None:
                raise InputError(f"train.qk_clip scales logits, which model.attention.{key} changes: remove one")
    found = _clipped_rows(json.dumps(plain(replace(model.config, lora=None))))
    for name in (name for rows in found for name in rows):
        if not all(weight.requires_grad for weight in model.get_submodule(name).parameters()):
            raise InputError(f"train.qk_clip would change {name}, which is frozen or has an adapter: remove one")
    return found


@functools.lru_cache(4)
def _clipped_rows(keys: str) -> list[Rows]:
    config: ModelConfig = model_config(json.loads(keys))
    if config.transformers is not None:
        from megattn.integrations.transformers.trial import with_layers

        return with_layers(config.transformers, config.model_class, _rows_in)
    found: dict[int, Rows] = {}
    for settings, numbers in config.kinds():
        with torch.device("meta"):
            layer = SparseSelfAttention(replace(settings, backend="reference", tiling=None, selector=None))
        hidden = torch.ones(1, 1, config.hidden_size)
        (rows,) = with_stand_in(layer, lambda _: None, lambda x, hidden=hidden: _rows_in({"": x}, lambda: x(hidden)))  # type: ignore[misc]
        found |= {n: {f"blocks.{n}.attention{name}": x for name, x in rows.items()} for n in numbers}
    return [found[number] for number in range(config.num_layers)]


def _rows_in(layers: Mapping[str, nn.Module], run: Callable[[], Any]) -> list[Rows]:
    (ones, _), (marked, numbers) = (_operands(layers, run, is_marked) for is_marked in (False, True))
    found = []
    for name, own in numbers.items():
        q, k, v = (_numbers(a[0, :, 0] / b[0, :, 0]) for a, b in zip(marked[name][:3], ones[name][:3], strict=True))
        uses = torch.cat([x.flatten() for x in (q, k, v)]).bincount(minlength=_FIRST + sum(own.values()))
        is_own = (
            (uses == 1) & (torch.arange(len(uses)) >= _FIRST) & (torch.arange(len(uses)) < _FIRST + sum(own.values()))
        )
        if not is_own[q].all():
            raise InputError(
                f"train.qk_clip cannot scale the queries of {name or 'model.attention'}, because a norm or a limit "
                "follows their projection. That bounds the logits already: set train.qk_clip=null"
            )
        heads, places = torch.arange(len(q))[:, None], torch.zeros(len(uses), dtype=torch.long)
        places[q] = 1 + heads + len(q) * is_own[k].repeat_interleave(len(q) // len(k), 0)
        places[k[is_own[k]]] = (1 + 2 * len(q) + heads[: len(k)]).expand_as(k)[is_own[k]]
        each = places[_FIRST : _FIRST + sum(own.values())].split(list(own.values()))
        found.append({f"{name}.{inner}": x.clone() for inner, x in zip(own, each, strict=True) if x.any()})
    return found


def _numbers(ratios: Tensor) -> Tensor:
    """Returns 0 for a channel that is not proportional to one output."""
    return torch.where(
        ((ratios - ratios.round()).abs() < 0.1) & (ratios > 0) & (ratios < 1e6), ratios.round(), 0
    ).long()


def _operands(
    layers: Mapping[str, nn.Module], run: Callable[[], Any], is_marked: bool
) -> tuple[dict[str, Operands], dict[str, dict[str, int]]]:
    """Returns each layer's q, k and v, and the sizes of the projections that ran before them, in order."""
    operands, sizes, current = dict[str, Operands](), collections.defaultdict[str, dict[str, int]](dict), [""]

    def replaced(layer: str, name: str, _: Any, __: Any, out: Tensor) -> Tensor | None:
        if layer in operands:
            return None
        first, current[0] = _FIRST + sum(sizes[layer].values()), layer
        sizes[layer][name] = out.shape[-1]
        return (
            (torch.arange(out.shape[-1]) + float(first)).expand_as(out).clone() if is_marked else torch.ones_like(out)
        )

    with contextlib.ExitStack() as hooks:
        for layer, module in layers.items():
            for name, child in module.named_modules():
                if isinstance(child, nn.Linear) or type(child).__name__ == "Conv1D":
                    hooks.enter_context(child.register_forward_hook(functools.partial(replaced, layer, name)))
        observers.current = lambda _, __, given, *___: operands.setdefault(current[0], given) and None  # type: ignore[assignment]
        hooks.callback(setattr, observers, "current", None)
        run()
    if missing := [name for name in layers if name not in operands]:
        raise InputError(f"train.qk_clip finds no projections in {missing[0]}: set train.qk_clip=null")
    return operands, {name: sizes[name] for name in layers}
