"""One swapped layer: its overrides, and the call to `attention()` that every kind of model ends in."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from megattn import masks
from megattn.backends import check_backend
from megattn.common.errors import suggest
from megattn.core import settings
from megattn.functional import attention, attention_with_stats
from megattn.layers.selectors.selecting import Selecting
from megattn.layers.selectors.settings import Selector, read_selector
from megattn.masks import Mask
from megattn.masks.queries import check_fits, is_relative, reach
from megattn.parallel import Sharding
from megattn.parallel.xla_mesh import found_sharding
from megattn.swap.request import Request, as_mods, lined_up

Overrides = Mapping[str, Any]
KEEP_THE_RESULT = ("backend", "sharding", "tiling")
_NAMES = ("mask", "scale", "softcap", "dropout", "score_mod", "selector", *KEEP_THE_RESULT)


class Lost(enum.Enum):
    """Stands for an override that a model was saved with, and that its files could not hold."""

    LOST = "lost in saving"

    def __str__(self) -> str:
        return f"<{self.value}>"


def changes_the_result(overrides: Any) -> bool:
    return isinstance(overrides, Mapping) and not overrides.keys() <= set(KEEP_THE_RESULT)


def merged_overrides(old: Overrides, new: Overrides) -> dict[str, Any]:
    """Checks the new overrides and lays them over the old ones. None gives a setting back to the model."""
    for name in new:
        if name not in _NAMES:
            raise TypeError(f"{name} is no setting that a swap can override; {suggest(name, _NAMES)}")
    overrides = {name: value for name, value in {**old, **new}.items() if value is not None}
    if isinstance(overrides.get("selector"), Mapping):
        overrides["selector"] = read_selector(overrides["selector"])
    _check(**{name: value for name, value in overrides.items() if value is not Lost.LOST})
    return overrides


def _check(
    mask: Any = None,
    scale: Any = None,
    softcap: Any = None,
    dropout: Any = 0.0,
    score_mod: Any = None,
    selector: Any = None,
    backend: Any = "auto",
    sharding: Any = None,
    tiling: Any = None,
) -> None:
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(f"mask must come from megattn.masks, such as masks.window(127), got {type(mask).__name__}")
    settings.check_scale(scale, 1)
    settings.check_softcap(None if softcap == math.inf else softcap)
    settings.check_dropout(dropout)
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function of (score, b, h, q_idx, kv_idx), got {score_mod!r}")
    if selector is not None and (not isinstance(selector, Selector) or selector.is_learned):
        raise ValueError(
            "a swap adds no weights, so selector must be a mapping such as "
            f"{{'kind': 'moba', 'block_size': 128, 'blocks': 16}}, got {selector!r}"
        )
    check_backend(backend, settings.check_tiling(tiling))
    if sharding is not None and not isinstance(sharding, Sharding):
        raise TypeError(f"sharding must be a megattn.Sharding(mesh, ...), got {type(sharding).__name__}")
    if sharding is not None and sharding.balanced:
        raise ValueError("a swapped model keeps its tokens in their natural order: make the Sharding balanced=False")


@dataclass(eq=False)
class Layer:
    """Holds a swapped layer's overrides. It is no Module, so the model's parameters and state dict do not change."""

    overrides: Overrides = field(default_factory=dict)
    probed: float = math.inf  # the longest input on which the module's own attention is known to be what is computed
    first_keys: Tensor | None = None  # of the latest prompt, by which a cache that has dropped keys is noticed

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "first_keys": None}

    def attend(self, request: Request, training: bool) -> Tensor:
        """Returns the output, [B, H, Sq, Dv]."""
        return self.results(request, training)[0]

    def results(self, request: Request, training: bool) -> list[Tensor]:
        """Returns the output, and lse and the greatest logit if the request asks for them."""
        if lost := [name for name, value in self.overrides.items() if value is Lost.LOST]:
            raise ValueError(
                f"this model was saved with the override {', '.join(lost)}, which its files could not hold: pass that "
                f"to megattn.swap_attention again, or pass {lost[0]}=None to do without it"
            )
        self.check(request)
        request = self._overridden(request, training)
        absolute = request.score_mod is not None or not is_relative(request.mask) or request.parents is not None
        if (selector := self.overrides.get("selector")) is not None:
            request, absolute = _plainly_causal(request), absolute or isinstance(request.slot, Tensor)
        request, rows = lined_up(request, absolute)
        mask, score_mod = as_mods(request)
        options = {name: self.overrides[name] for name in KEEP_THE_RESULT if name in self.overrides}
        if (sharding := request.sharding) is not None:
            options["sharding"] = sharding
            if request.ids is not None:
                q_ids, k_ids = (ids[:, sharding.token_order(ids.shape[1])] for ids in request.ids)
                request = replace(request, ids=(q_ids, k_ids))
        elif "sharding" not in options and request.q.device.type == "xla":
            options["sharding"] = found_sharding(*request.q.shape[:2])
        selecting = None if selector is None else _selecting(selector, request, options.get("sharding"))
        mask = mask if selecting is None else selecting.narrowed(mask)
        found = (attention_with_stats if request.needs_stats else attention)(
            request.q,
            request.k,
            request.v,
            mask=mask,
            segment_ids=request.ids,
            segment_parents=request.parents,
            scale=request.scale,
            softcap=request.softcap,
            sinks=request.sinks,
            dropout=request.dropout,
            score_mod=score_mod,
            **options,
        )
        out, *stats = found if isinstance(found, tuple) else (found,)
        out = out if selecting is None else selecting.checked(out)
        return [x if rows is None else x.index_select(2, rows) for x in (out, *stats)]

    def _overridden(self, request: Request, training: bool) -> Request:
        if not self.overrides and request.blocks is None and (training or not request.dropout):
            return request
        get = self.overrides.get
        softcap, mask = get("softcap", request.softcap), get("mask", request.mask)
        if request.blocks is not None:
            mask = mask | masks.from_mod(functools.partial(_ahead_in_a_block, request.blocks))
        return replace(
            request,
            mask=mask,
            scale=get("scale", request.scale),
            softcap=None if softcap == math.inf else softcap,
            dropout=get("dropout", request.dropout) if training else 0.0,
            score_mod=get("score_mod", request.score_mod),
        )

    def check(self, request: Request) -> None:
        for name in ("mask", "score_mod", "selector"):
            if request.cross and name in self.overrides:
                raise ValueError(f"the {name} override is for self-attention: leave cross-attention out of `layers`")
        if request.parents is not None:
            _check_tree(request, "selector" in self.overrides)
        if request.sharding is not None and "sharding" in self.overrides:
            raise ValueError("the model splits its sequences over ranks by itself: remove the sharding override")
        if not isinstance(mask := self.overrides.get("mask"), masks.Mask):
            return
        check_fits(mask, request.q.shape[1])
        if request.visible is not None:
            raise ValueError(f"the override {mask} cannot stand in for the model's own irregular mask: remove one")
        if request.dropped and reach(mask) > request.first_query:
            raise ValueError(
                f"the override {mask} looks back further than the {request.first_query} keys that this layer's "
                "sliding cache keeps: pass a cache that keeps them all, such as transformers.DynamicCache()"
            )


def _check_tree(request: Request, selects: bool) -> None:
    for is_used, what in (
        (request.visible is not None or request.blocks is not None, "an irregular mask, which counts along the row"),
        (request.bias is not None, "a dense bias, which counts along the row"),
        (request.dropped, "a sliding cache that has dropped keys, as transformers.DynamicCache() never does"),
        (selects, "a selector, whose blocks count along the row"),
    ):
        if is_used:
            raise ValueError(f"segment_parents does not work with {what}: repeat the prefixes instead")


def _ahead_in_a_block(blocks: Tensor, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return (blocks[b, q_idx] == blocks[b, kv_idx]) & (blocks[b, q_idx] >= 0) & (kv_idx > q_idx)


def _plainly_causal(request: Request) -> Request:
    """A model may leave out the causal mask for a single query."""
    mask = masks.causal() if request.mask is None and request.q.shape[2] == 1 else request.mask
    if mask != masks.causal() or request.visible is not None or request.dropped:
        found = mask if request.visible is None else "irregular"
        raise ValueError(
            f"a selector needs a plain causal layer, but this one's mask is {found}: "
            "leave it out of `layers`, or override its mask with masks.causal()"
        )
    return replace(request, mask=mask)


def _selecting(selector: Selector, request: Request, sharding: Sharding | None) -> Selecting:
    """The request's last query must lie at its last key."""
    q, k = request.q.transpose(1, 2), request.k.transpose(1, 2)
    earlier = k.shape[1] - q.shape[1]
    indices = torch.arange(earlier, k.shape[1], device=q.device).expand(len(q), -1) if earlier else None
    key_ids = None if request.ids is None else request.ids[1]
    return Selecting(selector, k.shape[2], sharding, q, k, None, key_ids, indices)


def layer_of(module: nn.Module) -> Layer | None:
    layer: Layer | None = getattr(module, "_megattn", None)
    return layer


def set_layer(module: nn.Module, overrides: Overrides | None) -> None:
    if overrides is None:
        vars(module).pop("_megattn", None)
    else:
        vars(module).setdefault("_megattn", Layer()).overrides = overrides
