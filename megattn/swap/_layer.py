"""One swapped layer: its overrides, and the call to `attention()` that every kind of model ends in."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from megattn.functional import attention
from megattn.masks.queries import is_relative, reach
from megattn.swap import _dense
from megattn.swap._overrides import KEEP_THE_RESULT, Overrides
from megattn.swap._request import Request, lined_up


@dataclass(eq=False)
class Layer:
    """Holds a swapped layer's overrides. It is no Module, so the model's parameters and state dict do not change."""

    overrides: Overrides = field(default_factory=dict)

    def attend(self, request: Request, training: bool) -> Tensor:
        """Returns the output, [B, H, Sq, Dv]."""
        self._check(request)
        request = self._overridden(request, training)
        request, rows = lined_up(request, absolute=request.score_mod is not None or not is_relative(request.mask))
        mask, score_mod = _dense.as_mods(request)
        options = {name: self.overrides[name] for name in KEEP_THE_RESULT if name in self.overrides}
        if (sharding := request.sharding) is not None:
            options["sharding"] = sharding
            if request.ids is not None:
                q_ids, k_ids = (ids[:, sharding.token_order(ids.shape[1])] for ids in request.ids)
                request = replace(request, ids=(q_ids, k_ids))
        out = attention(
            request.q,
            request.k,
            request.v,
            mask=mask,
            segment_ids=request.ids,
            scale=request.scale,
            softcap=request.softcap,
            sinks=request.sinks,
            dropout=request.dropout,
            score_mod=score_mod,
            **options,
        )
        return out if rows is None else out.index_select(2, rows)

    def _overridden(self, request: Request, training: bool) -> Request:
        get = self.overrides.get
        softcap = get("softcap", request.softcap)
        return replace(
            request,
            mask=get("mask", request.mask),
            scale=get("scale", request.scale),
            softcap=None if softcap == math.inf else softcap,
            dropout=get("dropout", request.dropout) if training else 0.0,
            score_mod=get("score_mod", request.score_mod),
        )

    def _check(self, request: Request) -> None:
        for name in ("mask", "score_mod"):
            if request.cross and name in self.overrides:
                raise ValueError(f"the {name} override is for self-attention: leave cross-attention out of `layers`")
        if request.sharding is not None and "sharding" in self.overrides:
            raise ValueError("the model splits its sequences over ranks by itself: remove the sharding override")
        if "mask" not in self.overrides:
            return
        mask = self.overrides["mask"]
        if request.visible is not None:
            raise ValueError(f"the override {mask} cannot stand in for the model's own irregular mask: remove one")
        if request.dropped and reach(mask) > request.first_query:
            raise ValueError(
                f"the override {mask} looks back further than the {request.first_query} keys that this layer's "
                "sliding cache keeps: pass a cache that keeps them all, such as transformers.DynamicCache()"
            )


def layer_of(module: nn.Module) -> Layer | None:
    layer: Layer | None = getattr(module, "_megattn", None)
    return layer


def set_layer(module: nn.Module, overrides: Overrides | None) -> None:
    if overrides is None:
        vars(module).pop("_megattn", None)
    else:
        vars(module).setdefault("_megattn", Layer()).overrides = overrides
