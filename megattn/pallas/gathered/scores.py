"""The arithmetic that both gathering kernels share: fetch a bundle's windows, and score, modify and mask them.

Scores are laid out as [rows, keys]. With so few rows, the dense kernel's layout would leave most lanes empty.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from megattn.core.dropout import keeps
from megattn.formulas.derivative import with_derivatives
from megattn.hardware.chips import LANES
from megattn.masks import Pairs
from megattn.masks.queries import varies_by_head
from megattn.pallas.gathered.config import ALIGNMENT, LENGTH_BITS, GatherConfig
from megattn.pallas.jax_formulas import JAX
from megattn.pallas.kernel.launch import Ref
from megattn.pallas.kernel.scores import scaled
from megattn.pallas.problem import Problem


class Inputs(NamedTuple):
    """What both kernels take, as arrays outside a kernel and as one grid step's refs inside."""

    table: Ref  # in scalar memory
    notes: Ref  # [notes, rows]
    q: Ref
    k: Ref
    v: Ref
    key_notes: tuple[Ref, ...]


class Fixed(NamedTuple):
    """What a kernel knows before it runs."""

    problem: Problem  # Its mask is only the part that applies within the selection.
    config: GatherConfig
    notes: dict[Hashable, Any]  # the dtype of each note on a row, in their order
    key_notes: tuple[Hashable, ...]
    relative: bool  # whether lse is relative to the row's greatest score. Logits are then natural.


class Step(NamedTuple):
    """One step of the grid."""

    fixed: Fixed
    scalars: dict[str, Ref]  # `first_key` of the section, and perhaps `seed`
    inputs: Inputs
    columns: Ref  # the notes, transposed to [rows, 128]


class Bundle:
    def __init__(self, step: Step, index: Any) -> None:
        config = step.fixed.config
        self.step, self.first_word = step, index * config.words
        self.rows = pl.ds(pl.multiple_of(index * config.rows, config.rows), config.rows)
        self.iterations = step.inputs.table[0, self.first_word]
        self.q = step.inputs.q[self.rows, :]
        columns = step.columns[self.rows, :]
        self.notes = {
            name: lax.bitcast_convert_type(columns[:, place : place + 1], dtype)
            for place, (name, dtype) in enumerate(step.fixed.notes.items())
        }


class WindowLogits(NamedTuple):
    values: jax.Array  # masked
    slope: Any  # the softcap's, or None
    by_score: Any  # the score_mod's slope, in the backward pass


class Windows:
    """The keys that one bundle fetches in one iteration, side by side."""

    def __init__(self, bundle: Bundle, iteration: Any) -> None:
        self.bundle, self.step = bundle, bundle.step
        self.config, self.settings = self.step.fixed.config, self.step.fixed.problem.settings
        first = bundle.first_word + 1 + iteration * self.config.windows
        entries = [self.step.inputs.table[0, first + n] for n in range(self.config.windows)]
        self._wanted = [(x >> LENGTH_BITS, (x >> LENGTH_BITS) + (x & ((1 << LENGTH_BITS) - 1))) for x in entries]
        # A window is moved back where it would reach past the section, so no entry can read out of bounds.
        self._firsts = [
            jnp.minimum(low & -ALIGNMENT, self.config.section - self.config.width) for low, _ in self._wanted
        ]
        self._spans = [pl.ds(pl.multiple_of(first, ALIGNMENT), self.config.width) for first in self._firsts]

    def fetch(self, ref: Ref) -> jax.Array:
        """Returns the windows of k or v, as [keys, head size]."""
        missing = self.config.keys - self.config.windows * self.config.width
        padding = [jnp.zeros((missing, ref.shape[1]), ref.dtype)] if missing else []
        return jnp.concatenate([ref[span, :] for span in self._spans] + padding)

    def add_to(self, ref: Ref, terms: jax.Array) -> None:
        """Adds [keys, head size] to the windows of dk or dv."""
        width = self.config.width
        for place, span in enumerate(self._spans):
            ref[span, :] += terms[place * width : (place + 1) * width]

    def logits(self, products: jax.Array, backward: bool = False) -> WindowLogits:
        """Applies the scale, the softcap, the score_mod and the mask to the products of rows and keys."""
        (logits, slope), mod = scaled(products, self.settings, self.step.fixed.relative), self.settings.score_mod
        if mod is None:
            # Heads share most masks, so the first head's rows of the mask serve them all.
            tokens, rows = self.config.tokens, self.config.rows
            is_shared = (tokens == 1 or (tokens % 8 == 0 and rows % tokens == 0)) and not varies_by_head(
                self.settings.mask
            )
            ceiling = jnp.where(self._visible(tokens if is_shared else rows), math.inf, -math.inf)
            ceiling = ceiling if len(ceiling) == 1 else jnp.concatenate([ceiling] * (rows // len(ceiling)))
            return WindowLogits(jnp.minimum(logits, ceiling), slope, 1.0)
        pairs = replace(self._pairs(self.config.rows), score=logits)
        if backward:
            score, by_score, _ = with_derivatives(mod, self.settings.captured, JAX, pairs.read)
        else:
            score, by_score = mod(JAX, pairs.read), 1.0
        # A score_mod may give NaN for a hidden pair, and for a row that is only padding.
        visible = self._visible(self.config.rows) & (pairs.query < self.step.fixed.problem.query_stop)
        return WindowLogits(jnp.where(visible, score, -math.inf), slope, by_score)

    def dropped(self, x: jax.Array) -> jax.Array:
        """Returns `x` with zeros where dropout strikes, and with the rest scaled up."""
        return x * self._dropout_factor if self.settings.dropout else x

    @cached_property
    def _dropout_factor(self) -> jax.Array:
        rate = self.settings.dropout
        return jnp.where(keeps(self._pairs(self.config.rows), self.step.scalars["seed"], rate), 1 / (1 - rate), 0.0)

    def _visible(self, rows: int) -> jax.Array:
        shape = rows, self.config.keys
        tests = [jnp.broadcast_to(self._keys, shape) >= 0]
        if self.settings.mask is not None:
            tests.append(self.settings.mask.allows(self._pairs(rows)))
        for name in self.step.fixed.key_notes:
            if isinstance(name, tuple):  # These are the words of the segment ids.
                tests.append(self._key_note(name) == self.bundle.notes[name][:rows])
        return reduce(operator.and_, tests)  # type: ignore[no-any-return]

    def _pairs(self, rows: int) -> Pairs:
        problem, notes, shape = self.step.fixed.problem, self.bundle.notes, (rows, self.config.keys)

        def captured(place: int) -> jax.Array:
            return jnp.broadcast_to(notes[place][:rows] if place in notes else self._key_note(place), shape)

        batch, head, query = (jnp.broadcast_to(notes[name][:rows], shape) for name in ("batch", "head", "query"))
        key = jnp.broadcast_to(self._keys + self.step.scalars["first_key"][0], shape)
        return Pairs(batch, head, query, key, problem.k_len - problem.q_len, library=JAX, captured=captured)

    @cached_property
    def _keys(self) -> jax.Array:
        """Each lane's key within the section, as [1, keys]. It is -1 for a key that was not chosen."""
        lane, registers = lax.broadcasted_iota(jnp.int32, (1, LANES), 1), []
        for overlaps in self._overlaps():
            keys = jnp.full((1, LANES), -1, jnp.int32)
            for place, shift in overlaps:
                own, (low, high) = lane + (self._firsts[place] + shift), self._wanted[place]
                keys = jnp.where((own >= low) & (own < high), own, keys)
            registers.append(keys)
        return jnp.concatenate(registers, 1)

    def _key_note(self, name: Hashable) -> jax.Array:
        ref = self.step.inputs.key_notes[self.step.fixed.key_notes.index(name)]
        lane, registers = lax.broadcasted_iota(jnp.int32, (1, LANES), 1), []
        for overlaps in self._overlaps():
            values = jnp.zeros((1, LANES), ref.dtype)
            for place, shift in overlaps:
                own = ref[pl.ds(lax.div(self._firsts[place] + shift + LANES, ALIGNMENT), 1), :]
                values = own if shift >= 0 else jnp.where(lane >= -shift, own, values)
            registers.append(values)
        return jnp.concatenate(registers, 1)

    def _overlaps(self) -> list[list[tuple[int, int]]]:
        """Returns, for each register of 128 keys, the windows in it, and how far into each of them it starts."""
        width, places = self.config.width, range(self.config.windows)
        return [
            [(place, first - place * width) for place in places if -LANES < first - place * width < width]
            for first in range(0, self.config.keys, LANES)
        ]
