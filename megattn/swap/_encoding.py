"""Writes overrides as JSON values, and reads them back. Only the kinds that are listed here can be read."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from typing import Any

import numpy as np

from megattn import masks, mods
from megattn.core.tiling import Tiles, Tiling
from megattn.layers.selectors.settings import read_selector
from megattn.masks import bands, base, block_layout, heads
from megattn.swap._overrides import Lost

_JOINS = {"all": (base.Both, operator.and_), "any": (base.Either, operator.or_)}
_BANDS = {
    "causal": (bands.Causal, masks.causal),
    "window": (bands.Window, masks.window),
    "chunked": (bands.Chunked, masks.chunked),
    "prefix": (bands.Prefix, masks.prefix),
}


class NotStorableError(Exception):
    """The value holds code, weights or devices."""


def encode(name: str, value: Any) -> Any:
    if value is Lost.LOST:
        raise NotStorableError
    if name == "mask":
        return _encode_mask(value)
    if name == "score_mod" and type(value) is mods.Alibi:
        return ["alibi", value.heads]
    if name in ("tiling", "selector"):
        return dataclasses.asdict(value)
    if name == "backend":
        return value
    if name in ("scale", "softcap", "dropout"):
        return "inf" if value == math.inf else float(value)
    raise NotStorableError


def decode(name: str, value: Any) -> Any:
    """Returns the override, which the caller must still check as it would a user's."""
    if name == "mask":
        return _decode_mask(value)
    if name == "score_mod":
        if not isinstance(value, list) or value[0] != "alibi":
            raise ValueError(f"{value!r} is no score_mod that megattn stores")
        return mods.Alibi(*value[1:])
    if name == "tiling":
        return Tiling(**{key: tiles and Tiles(**tiles) for key, tiles in value.items()})
    if name == "selector":
        return read_selector(value)
    return math.inf if value == "inf" else value


def _encode_mask(mask: Any) -> list[Any]:
    """Returns the mask's kind, followed by its arguments. A user's subclass of a built-in mask is not that mask."""
    for kind, (cls, _) in _JOINS.items():
        if type(mask) is cls:
            parts = []
            while type(mask) is cls:  # A long chain becomes one list, because JSON's readers limit the depth.
                parts.append(mask.right)
                mask = mask.left
            return [kind, *map(_encode_mask, [mask, *reversed(parts)])]
    for kind, (band, _) in _BANDS.items():
        if type(mask) is band:
            return [kind, *dataclasses.astuple(mask)]
    if type(mask) is base.Not:
        return ["not", _encode_mask(mask.inner)]
    if type(mask) is heads.PerHead:
        return ["per_head", *map(_encode_mask, mask.masks)]
    if type(mask) is block_layout.Blocks:
        return ["blocks", *mask.shape, mask.block_size, mask.bits]
    raise NotStorableError


def _decode_mask(value: Any) -> masks.Mask:
    kind, *arguments = value
    if kind in _JOINS:
        return functools.reduce(_JOINS[kind][1], map(_decode_mask, arguments))
    if kind in _BANDS:
        return _BANDS[kind][1](*arguments)  # type: ignore[no-any-return, operator]
    if kind == "not":
        (inner,) = arguments
        return ~_decode_mask(inner)
    if kind == "per_head":
        return masks.per_head(map(_decode_mask, arguments))
    if kind == "blocks":
        rows, columns, size, bits = arguments
        cells = np.unpackbits(np.frombuffer(bytes.fromhex(bits), np.uint8))
        return masks.blocks(cells[: rows * columns].reshape(rows, columns), size)
    raise ValueError(f"{value!r} is no mask that megattn stores")
