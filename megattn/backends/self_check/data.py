"""Makes the inputs of a trial on the host, from a generator of its own.

The entries of q, k and v are small odd integers times a power of two. Every dtype holds them exactly, and so every
device finds the same products.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from megattn.backends.self_check.outline import Dims, Outline
from megattn.core.call import Call, zeroed
from megattn.core.narrowing import KEY_BLOCK
from megattn.core.operands import Operands
from megattn.core.rotation import prepared
from megattn.core.trees import forest_of
from megattn.masks.by_document import Ancestors
from megattn.masks.queries import parts
from megattn.masks.selection import chosen_in

FILLINGS = 4  # ways to fill the tensors that a mod reads
_LARGEST = 15
_VARIANCE = 85  # of the odd integers up to _LARGEST


class TrialData:
    """A part's call on the host, with zeros in its padding. `queries` and `keys` say where its tokens lie."""

    def __init__(self, part: Outline) -> None:
        self.part, self._generator = part, torch.Generator().manual_seed(0)
        self.scored_keys = functools.cache(functools.partial(self.scored, 1))
        self.q_len, self.k_len = part.whole_lengths
        self.queries, self.keys = (torch.cat([torch.arange(x.start, x.stop) for x in side]) for side in part.tokens())
        dims, size = part.operands, part.operands.q.shape[3]
        spread = abs(part.settings.scale) * _VARIANCE * math.sqrt(size)
        exponent = min(max(round(math.log2(1.5 / spread)), -18), 6) if spread else 0  # for scores of about 1.5
        q = self.numbers(dims.q.shape, exponent // 2)
        q[..., 0] *= 2 - size % 2  # Every product is then odd. At 0 a mod's slope may be infinite.
        k, v = self.numbers(dims.k.shape, exponent - exponent // 2), self.numbers(dims.v.shape, -3)
        q[:, :, self.queries >= self.q_len] = k[:, :, self.keys >= self.k_len] = v[:, :, self.keys >= self.k_len] = 0
        operands = Operands(q, k, v, selection=dims.selection and self._selection(dims.selection))
        if dims.q_ids is not None:
            q_ids, k_ids = self._documents(getattr(torch, dims.q_ids.dtype))
            operands = Operands(zeroed(q, q_ids), zeroed(k, k_ids), zeroed(v, k_ids), q_ids, k_ids, *operands[5:])
        self.call = Call(part.settings, operands._replace(seed=dims.seed and self.integers(2**31 - 1, 2).int()))
        if dims.angles is not None:
            self._add_rotation(dims.angles, dims.gains, [2.0**n for n in (exponent // 2, exponent - exponent // 2)])
        self.fill_captured(0)

    def integers(self, stop: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(shape, dtype=dtype).random_(stop, generator=self._generator)

    def numbers(self, shape: tuple[int, ...], exponent: int) -> Tensor:
        drawn = self.integers(_LARGEST + 1, *shape, dtype=torch.int8)
        return (2 * drawn - _LARGEST).to(getattr(torch, self.part.operands.q.dtype)).mul_(2.0**exponent)

    def fill_captured(self, filling: int) -> None:
        """Makes up the values that the mods read, since reading the caller's would end a graph that is being traced.

        The integers of filling 0 rise in steps along the tokens, and so can serve as positions or as documents. Those
        of filling 3 are stripes of 1 and 0 along the keys, which part them into several ranges.
        """

        def fill(x: Dims, along: str) -> Tensor:
            if x.dtype != "int32":
                low, high = ((0.25, 1.0), (-1.0, 1.0), (1.0, 9.0), (0.25, 1.0))[filling]
                return torch.empty(x.shape, dtype=torch.float32).uniform_(low, high, generator=self._generator)
            if filling == 3 and along != "diagonal":
                stripes = torch.arange(x.shape[3], dtype=torch.int32) // (KEY_BLOCK * (self.k_len // 2048 + 1))
                return (1 - stripes % 2).expand(x.shape).clone()
            if filling or along in ("pair", "diagonal"):
                return self.integers(2 + filling // 2, *x.shape, dtype=torch.int32) + filling // 2
            count, step = x.shape[2] * x.shape[3], self.k_len // 5 + 1
            steps = torch.arange(self.k_len - count, self.k_len, dtype=torch.int32) // step
            positions = ((steps + 1) * step).clamp(max=self.k_len).sub(1) * (steps > 0)  # from 0 to the last key
            return positions.view(x.shape[2:]).expand(x.shape).clone()

        pairs = zip(self.part.operands.captured, self.part.settings.captured, strict=True)
        captured = [fill(x, kind.along) for x, kind in pairs]
        for place in {part.place for part in parts(self.part.settings.mask) if isinstance(part, Ancestors)}:
            captured[place : place + 3] = self._tree([x.shape for x in captured[place : place + 3]])
        self.call = self.call.with_operands(captured=tuple(captured))

    def _tree(self, shapes: list[torch.Size]) -> list[Tensor]:
        """Returns what `Ancestors` reads. The last segment sees four ranges of keys, with siblings between them."""
        ends = torch.tensor([100, 250, 380, 500, 600, 740, 800, 930]) * self.k_len // 1000
        ids = torch.searchsorted(ends, torch.arange(self.k_len), right=True)[None]
        keys = forest_of(ids, torch.tensor([[-1, 0, 1, 1, 0, 4, 4, 6, 6]])).at(ids)
        queries = keys.numbers[0, torch.arange(self.k_len - self.q_len, self.k_len).clamp(min=0)]
        found = zip((queries, keys.numbers, keys.stops), shapes, strict=True)
        return [x.int().view(shape[2:]).expand(shape).clone() for x, shape in found]

    def _add_rotation(self, angles: Dims, gains: Dims | None, steps: list[float]) -> None:
        """Draws angles, and gains that give the norms' results about the size of q and of k."""
        rotary, (rows, channels, length) = self.part.settings.rotary, angles.shape
        assert rotary is not None
        turns = torch.rand(rows, channels // 2, length, dtype=torch.float32, generator=self._generator) * math.tau
        table = torch.stack([turns.cos(), turns.sin()], 1 + rotary.interleaved).flatten(1, 2)
        self.call = self.call.with_operands(angles=table)
        if gains is not None and rotary.epsilon is not None:
            sizes = (torch.tensor(steps, dtype=torch.float32).square() * _VARIANCE + rotary.epsilon).sqrt()[:, None]
            drawn = torch.empty(gains.shape, dtype=torch.float32).uniform_(0.7, 1.3, generator=self._generator)
            self.call = self.call.with_operands(gains=drawn * sizes)

    def rotated(self, side: int, x: Tensor, where: tuple[Any, ...], gains: Tensor | None) -> Tensor:
        """Prepares x, which is q or k at a row, a head and perhaps some tokens. `side` is 0 for q and 1 for k."""
        rotary, angles = self.part.settings.rotary, self.call.operands.angles[where[0]]
        assert rotary is not None
        return prepared(x, rotary, angles[:, where[2]] if where[2:] else angles, None if gains is None else gains[side])

    def scored(self, side: int, *where: Any) -> Tensor:
        """Returns that part of q or k as the kernel multiplies it."""
        operands = self.call.operands
        x: Tensor = (operands.q, operands.k)[side][where]
        return x if operands.angles is None else self.rotated(side, x, where, operands.gains).to(x.dtype)

    def _documents(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Even rows have three short documents, some padding and a long document. Odd rows end in padding."""
        rows, count = self.part.operands.q.shape[0], len(self.keys)
        ends = torch.tensor([[60, 65, 260, 300, 1001], [520, 770, 900, 1001, 1001]]).repeat(rows, 1)[:rows]
        if any(isinstance(part, Ancestors) for part in parts(self.part.settings.mask)):
            ends[::2] = torch.tensor([10, 15, 30, 50, 1001])  # A tree needs room.
        ends = (ends + self.integers(20, rows, 1)) * count // 1000
        numbers = torch.searchsorted(ends, torch.arange(count).repeat(rows, 1), right=True)
        ids = numbers // 2 + (numbers % 2 << 40) if dtype == torch.int64 else numbers
        k_ids = torch.where(numbers == 3, -1, ids).to(dtype)
        nearest = torch.searchsorted(self.keys, self.queries + self.k_len - self.q_len).clamp(max=count - 1)
        q_ids = k_ids[:, nearest]
        q_ids[::2, len(nearest) * 27 // 100 : len(nearest) * 30 // 100] = -1  # A shard may hold none of that padding.
        return q_ids, k_ids

    def _selection(self, dims: Dims) -> Tensor:
        """Each query chooses its own block and some earlier ones. A few entries repeat a block, or choose none."""
        columns = []
        for chosen in chosen_in(self.part.settings.mask):
            bundles, of_query = (self.queries // chosen.query_block).unique(return_inverse=True)
            own = (bundles * chosen.query_block + self.k_len - self.q_len).clamp(0, self.k_len - 1)[:, None]
            shift = self.integers(1 if chosen.is_aligned else chosen.block_size, len(bundles), 1).minimum(own)
            last = (own - shift) // chosen.block_size
            blocks = self.integers(2**31, *dims.shape[:2], len(bundles), chosen.count) % (last + 2) - 1
            blocks[..., :1] = last
            columns.append(torch.where(blocks < 0, -1, blocks * chosen.block_size + shift)[:, :, of_query])
        return torch.cat(columns, 3).int()
