"""Prepares the gathering kernels' inputs: rows in bundles, the table of windows, and notes on each row and key.

A note is one 32-bit number for each row or key, such as its index or its segment id. The kernels evaluate the mask from
the notes alone, so they need not know where in the call a bundle or a window lies.
"""

from __future__ import annotations

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from megattn.core.operands import Operands
from megattn.hardware.chips import LANES
from megattn.pallas.gathered.config import ALIGNMENT, LENGTH_BITS, GatherConfig
from megattn.pallas.kernel.launch import pad
from megattn.pallas.plan.tables import locate
from megattn.pallas.problem import Place, Problem

Notes = dict[Hashable, jax.Array]


def in_bundles(x: jax.Array, config: GatherConfig, kv_heads: int, fill: float = 0) -> jax.Array:
    """Turns [B, H, Sq, ...] into [B, G, rows, ...], padded to whole bundles and grid steps."""
    x = pad(x, 2, config.tokens * config.bundles, fill)
    x = rearrange(x, "b (g n) (u t) ... -> b g u (n t) ...", g=kv_heads, t=config.tokens)
    return rearrange(pad(x, 3, config.rows, fill), "b g u r ... -> b g (u r) ...")


def from_bundles(x: jax.Array, config: GatherConfig, heads: int, q_len: int) -> jax.Array:
    """Undoes `in_bundles`."""
    real = rearrange(x, "b g (u r) ... -> b g u r ...", r=config.rows)[:, :, :, : config.tokens * heads // x.shape[1]]
    return rearrange(real, "b g u (n t) ... -> b (g n) (u t) ...", t=config.tokens)[:, :, :q_len]


def window_table(starts: jax.Array, size: int, config: GatherConfig, first_key: jax.Array, k_len: int) -> jax.Array:
    """Returns int32 [B, G or 1, grid steps, 1, bundles * words] for the section of keys that begins at `first_key`.

    A bundle's windows come first among its slots, each once. The other slots hold 0.
    """
    starts = pad(starts[:, :, :: config.tokens], 2, config.bundles, -1)[..., None]
    offsets = jnp.arange(0, min(size, k_len), config.piece, dtype=jnp.int32)
    ends = starts + offsets, jnp.minimum(starts + jnp.minimum(offsets + config.piece, size), k_len)
    low, high = (jnp.clip(end - first_key, 0, config.section) for end in ends)
    entries = jnp.where((starts >= 0) & (low < high), (low << LENGTH_BITS) + high - low, 0)
    entries = -jnp.sort(-entries.reshape(*starts.shape[:3], -1), stable=False)
    is_repeated = entries == jnp.pad(entries[..., :-1], [(0, 0)] * 3 + [(1, 0)])
    entries = pad(-jnp.sort(jnp.where(is_repeated, 0, -entries), stable=False), 3, config.slots)
    iterations = (entries[..., :: config.windows] > 0).sum(3, keepdims=True, dtype=jnp.int32)
    return jnp.concatenate([iterations, entries], 3).reshape(*starts.shape[:2], -1, 1, config.bundles * config.words)


def row_notes(problem: Problem, operands: Operands, config: GatherConfig) -> Notes:
    """Returns each row's place in the whole call, its segment id, and what the mods captured for it."""
    (batch, heads, q_len, _), (_, kv_heads, k_len, _) = operands.q.shape, operands.k.shape
    origin, held = locate(list(problem.places or [Place((range(q_len),), (range(k_len),))]), operands.mesh_position)
    first_row, first_head = (0, 0) if origin is None else origin[:2]
    notes: Notes = {
        "batch": first_row + jnp.arange(batch, dtype=jnp.int32)[:, None, None],
        "head": first_head + jnp.arange(heads, dtype=jnp.int32)[:, None],
        "query": held.queries.indices(),
    }
    if operands.q_ids is not None:  # Padded queries and padded keys get ids that never meet.
        ids = jnp.where(operands.q_ids[:, :1] < 0, -1, operands.q_ids)
        notes |= {("id", word): ids[:, word, None] for word in range(ids.shape[1])}
    for place, (x, kind) in enumerate(zip(operands.captured, problem.settings.captured, strict=True)):
        if kind.along == "query":
            notes[place] = held.take(problem, x, "query", False)[:, :, 0]
    return {
        name: in_bundles(jnp.broadcast_to(x, (batch, heads, q_len)), config, kv_heads, problem.query_stop)
        for name, x in notes.items()
    }


def stacked(notes: Notes) -> jax.Array:
    """Returns the notes on rows as one int32 array [B, G, notes, rows], which wastes no lanes in HBM."""
    return pad(jnp.stack([lax.bitcast_convert_type(x, jnp.int32) for x in notes.values()], 2), 2, 8)


def key_notes(problem: Problem, operands: Operands) -> Notes:
    """Returns each key's segment id and what the mods captured for it, each as [B, Sk]."""
    (batch, _, k_len, _), notes = operands.k.shape, Notes()
    if operands.k_ids is not None:
        ids = jnp.where(operands.k_ids[:, :1] < 0, -2, operands.k_ids)
        notes |= {("id", word): ids[:, word] for word in range(ids.shape[1])}
    for place, (x, kind) in enumerate(zip(operands.captured, problem.settings.captured, strict=True)):
        if kind.along == "key":
            notes[place] = jnp.broadcast_to(pad(x[:, 0, 0], 1, k_len), (batch, k_len))
    return notes


def overlapping(note: jax.Array) -> jax.Array:
    """Turns a section's [B, keys] into [B, rows, 128], where row r holds the 128 keys before key 16 * r.

    The kernel cannot start a load at an arbitrary lane, but it can start one at any row.
    """
    rows = jnp.pad(note, [(0, 0), (LANES, LANES)]).reshape(len(note), -1, ALIGNMENT)
    count = LANES // ALIGNMENT
    return jnp.concatenate([rows[:, shift : shift - count] for shift in range(count)], 2)
