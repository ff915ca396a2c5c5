"""QK norm and RoPE inside the kernels, so that q and k come straight from their projections.

A grid step first prepares its queries, and a KV head's first step all the keys. The tiles then read those copies in
VMEM. The backward pass ends by taking dq and dk back the same way. All of it works on [channels, tokens], where a
channel's partner lies in another register, and a sum over the channels crosses no lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.hardware.chips import LANES
from megattn.pallas.kernel.launch import GridIndex, Keys, Launch, Queries, Ref, blocked, pad
from megattn.pallas.kernel.tile import loop

_AT_ONCE = 2048  # tokens times heads in one iteration of a loop


class RotaryRefs(NamedTuple):
    """The inputs, the output and the buffers. Each part of a pallas_call holds its own, and None for the others."""

    angles: Ref = None
    gains: Ref = None  # [2, D, 128], with equal columns
    d_gains: Ref = None  # the same, whose columns are added up afterwards
    q: Ref = None  # [heads, D, queries]
    k: Ref = None  # like the block of k
    dq: Ref = None  # like `q`, in float32


def describe(launch: Launch, backward: bool) -> tuple[RotaryRefs, RotaryRefs, RotaryRefs]:
    """Returns what a pass adds to its inputs, its outputs and its scratch."""
    (q, k, *_), config, angles, gains = launch.padded, launch.config, launch.padded.angles, launch.padded.gains
    if angles is None:
        return RotaryRefs(), RotaryRefs(), RotaryRefs()
    angles, shape = pad(angles, 2, config.query_block), (2, q.shape[3], LANES)
    table = blocked(angles, (None, *angles.shape[1:]), lambda at: (at.batch, 0, 0), config.key_buffers == 1)
    inputs, outputs = RotaryRefs(table), RotaryRefs()
    if gains is not None:
        inputs = RotaryRefs(table, blocked(jnp.broadcast_to(gains[..., None], shape), shape, lambda _: (0, 0, 0)))
    if gains is not None and backward:
        sums = jax.ShapeDtypeStruct((*launch.grid[:2], *shape), jnp.float32)
        outputs = RotaryRefs(d_gains=blocked(sums, (None, None, *shape), lambda at: (*at[:2], 0, 0, 0)))
    block = config.heads, q.shape[3], config.query_block
    keys = launch.key_scratch(length=k.shape[2])[0]
    dq = pltpu.VMEM(block, jnp.float32) if backward else None
    return inputs, outputs, RotaryRefs(q=pltpu.VMEM(block, q.dtype), k=keys, dq=dq)


class Side(NamedTuple):
    """The block of q or of k, as its projection made it."""

    number: int  # 0 for q and 1 for k
    ref: Ref
    ids: Ref  # or None
    first_token: Any


class Rotator:
    """One step of the grid."""

    def __init__(self, launch: Launch, at: GridIndex, queries: Queries, keys: Keys, *parts: RotaryRefs) -> None:
        assert launch.problem.settings.rotary is not None
        self._launch, self._rotary, self._at = launch, launch.problem.settings.rotary, at
        self.refs = RotaryRefs(*(next((x for x in each if x is not None), None) for each in zip(*parts, strict=True)))
        self.q = Side(0, queries.q, queries.ids, at.query_block * launch.config.query_block)
        self.k = Side(1, keys.k, keys.ids, 0)

    def prepare(self) -> None:
        """Fills the copy of q, and in a KV head's first step that of k."""
        q, k = self.q, self.k

        def forward(side: Side, head: int, span: Any) -> jax.Array:
            x = self._read(side, head, span)
            x = x if self.refs.gains is None else x * self._inverse_size(x) * self.refs.gains[side.number]
            return self._turned(x, side, span, back=False).astype(side.ref.dtype)

        def query(head: int, span: Any) -> None:
            self.refs.q[head, :, span] = forward(q, head, span)

        @pl.when(self._at.is_first)
        def _() -> None:
            self._each(k, lambda head, span: self._write(self.refs.k, head, span, forward(k, head, span)))
            if self.refs.d_gains is not None:
                self.refs.d_gains[...] = jnp.zeros(self.refs.d_gains.shape, jnp.float32)

        self._each(q, query)

    def undo(self, side: Side, gradient: Callable[[int, Any], jax.Array], out: Ref) -> None:
        """Writes the gradient of q or k. `gradient(head, span)` gives that of its copy, as [channels, 128]."""

        def backward(head: int, span: Any) -> None:
            dx = self._turned(gradient(head, span), side, span, back=True)
            if self.refs.gains is not None:
                x = self._read(side, head, span)
                normed = x * (inverse := self._inverse_size(x))
                self.refs.d_gains[side.number] += dx * normed
                dx = dx * self.refs.gains[side.number]
                dx = (dx - normed * _mean(dx * normed)) * inverse
            self._write(out, head, span, dx.astype(out.dtype))

        self._each(side, backward)

    def _each(self, side: Side, action: Callable[[int, Any], None]) -> None:
        """Calls `action(head, span)` for each head and each 128 tokens of the block."""
        heads, length, _ = self._launch.oriented(*side.ref.shape)
        count = math.gcd(length // LANES, 1 << (max(_AT_ONCE // LANES // heads, 1).bit_length() - 1))

        def some(index: Any) -> None:
            for block in range(count):
                start = (index * count + block) * LANES
                for head in range(heads):
                    action(head, pl.ds(start if isinstance(start, int) else pl.multiple_of(start, LANES), LANES))

        loop(0, length // LANES // count, some)

    def _read(self, side: Side, head: int, span: Any) -> jax.Array:
        """Returns float32 [channels, 128], with zeros for padding, which may hold NaN."""
        x = (side.ref[head, :, span] if self._launch.config.length_last else side.ref[head, span, :].T).astype(
            jnp.float32
        )
        return x if side.ids is None else jnp.where(jnp.broadcast_to(side.ids[0:1, span], x.shape) < 0, 0.0, x)

    def _write(self, ref: Ref, head: int, span: Any, x: jax.Array) -> None:
        ref[self._launch.oriented(head, span, slice(None))] = x if self._launch.config.length_last else x.T

    def _inverse_size(self, x: jax.Array) -> jax.Array:
        return lax.rsqrt(_mean(x * x) + self._rotary.epsilon)

    def _turned(self, x: jax.Array, side: Side, span: Any, back: bool) -> jax.Array:
        start = side.first_token + span.start
        angles = self.refs.angles[:, pl.ds(start if isinstance(start, int) else pl.multiple_of(start, LANES), LANES)]
        size = len(angles)
        own, rest = x[:size], [x[size:]] if size < len(x) else []
        if self._rotary.interleaved:
            is_first = lax.broadcasted_iota(jnp.int32, own.shape, 0) & 1 == 0
            before, after = ([pltpu.roll(each, shift, 0) for each in (angles, own)] for shift in (1, size - 1))
            cos, sin = jnp.where(is_first, angles, before[0]), jnp.where(is_first, -after[0], angles)
            across = jnp.where(is_first, after[1], before[1]) * sin
            return jnp.concatenate([own * cos - across if back else own * cos + across, *rest])
        (a, b), (cos, sin) = ((each[: size // 2], each[size // 2 :]) for each in (own, angles))
        halves = [a * cos + b * sin, b * cos - a * sin] if back else [a * cos - b * sin, b * cos + a * sin]
        return jnp.concatenate([*halves, *rest])


def _mean(x: jax.Array) -> jax.Array:
    return x.sum(0, keepdims=True) * (1 / len(x))
