"""Describes a call without its tensors, and finds the calls that one chip makes for it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from megattn.core.operands import Operands
from megattn.core.settings import KeyShard, Settings, Shard
from megattn.core.split import sees_anything
from megattn.core.torch_compat import size_hint


class Dims(NamedTuple):
    """A tensor without its values. Its strides matter only to flex, which is compiled for them."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] = ()

    @classmethod
    def of(cls, x: Tensor) -> Dims:
        shape, strides = (tuple(map(size_hint, sizes)) for sizes in (x.shape, x.stride()))
        return cls(shape, str(x.dtype).removeprefix("torch."), strides)

    def cut(self, *sizes: int) -> Dims:
        """Returns a part with these leading sizes, whose axes keep their order in memory."""
        shape = (*sizes, *self.shape[len(sizes) :])
        strides, extent = list(self.strides), 1
        for axis in sorted(range(len(strides)), key=lambda axis: (self.strides[axis], -axis)):
            strides[axis], extent = extent, extent * shape[axis]
        return Dims(shape, self.dtype, tuple(strides))


class Outline(NamedTuple):
    """A call to a kernel. Each operand is a `Dims`."""

    backend: str
    settings: Settings
    operands: Operands
    trains: bool

    @classmethod
    def of(cls, backend: str, settings: Settings, names: Sequence[str], dims: Sequence[Dims], trains: bool) -> Outline:
        return cls(backend, settings, Operands.unflatten(names, dims)._replace(sinks=None), trains)

    def with_settings(self, **changes: Any) -> Outline:
        return self._replace(settings=self.settings._replace(**changes))

    def without_rotary(self) -> Outline:
        return self._replace(operands=self.operands._replace(angles=None, gains=None)).with_settings(rotary=None)

    @property
    def whole_lengths(self) -> tuple[int, int]:
        """The queries and the keys of the whole call."""
        q, k = self.operands.q.shape, self.operands.k.shape
        return self.settings.placed(q).q_len, self.settings.placed_keys(k).k_len

    def tokens(self) -> tuple[tuple[range, ...], tuple[range, ...]]:
        """Returns where a part's queries and keys lie in the whole call. Those past its lengths are padding."""
        settings, q, k = self.settings, self.operands.q.shape, self.operands.k.shape
        if settings.split is not None and (places := settings.split.places(*self.whole_lengths)):
            return places[0]
        query, key = settings.placed(q).first_query, settings.placed_keys(k).first_key
        return (range(query, query + q[2]),), (range(key, key + k[2]),)

    def __str__(self) -> str:
        q, k = self.operands.q, self.operands.k
        uses = {"segment ids": self.operands.q_ids, "softcap": self.settings.softcap}
        uses |= {"a score_mod": self.settings.score_mod, "dropout": self.settings.dropout}
        mask = "no mask" if self.settings.mask is None else str(self.settings.mask)[:200]
        words = [f"{q.dtype} q {list(q.shape)}", f"k {list(k.shape)}", mask]
        return ", ".join(words + [name for name, value in uses.items() if value])


def kernel_sizes(backend: str, operands: Operands) -> tuple[Any, ...]:
    """Returns what tells the operands of two kernels apart. The operands may be tensors or `Dims`.

    Pallas has a kernel for each shape. One of flex serves many, and is checked again each time that a length doubles.
    """
    q, k, v, q_ids, selection = operands.q, operands.k, operands.v, operands.q_ids, operands.selection
    ids, others = q_ids is not None and q_ids.dtype, (*operands.captured, selection, operands.angles)
    more = [x.shape for x in others if x is not None]
    if backend != "flex":
        return q.shape, k.shape, v.shape[3], q.dtype, ids, *more
    lengths = [(x.shape[1], int.bit_length(x.shape[2]), x.shape[2] % 128 == 0, x.shape[3]) for x in (q, v)]
    return *lengths, q.dtype, ids, *[tuple([size > 1 for size in shape]) for shape in more]


def parts_of(whole: Outline, coordinates: Sequence[int] | None) -> list[Outline]:
    """Returns the kernel calls of the rank at these coordinates of a DeviceMesh, or of one chip of a torch_xla mesh."""
    split, operands = whole.settings.split, whole.operands
    if split is None or whole.settings.shard is not None:
        return [whole]
    (batch, heads, q_len, _), (_, kv_heads, k_len, _) = operands.q.shape, operands.k.shape
    place = dict(zip(split.axis_names, coordinates or [size - 1 for size in split.axis_sizes], strict=True))
    index = functools.partial(split.index, coordinate=place.__getitem__)
    rows, own_heads = batch // split.shards(split.batch), heads // split.shards(split.head_axes)
    groups = kv_heads * split.kv_copies(kv_heads) // split.shards(split.head_axes)
    count, shard = split.shards(split.sequence), index(split.sequence)
    trades = split.strategy == "ulysses"
    first_head = (index(split.heads) * count + shard if trades else index(split.heads)) * own_heads

    def part(first_query: int, queries: int, keys: int, **changes: Any) -> Outline:
        def shared(x: Dims, heads: int, *rest: int) -> Dims:
            return x.cut(min(rows, x.shape[0]), heads if x.shape[1] > 1 else 1, *rest)

        own = operands._replace(
            q=operands.q.cut(rows, own_heads, queries),
            k=operands.k.cut(rows, groups, keys),
            v=operands.v.cut(rows, groups, keys),
            q_ids=operands.q_ids and operands.q_ids.cut(rows, queries),
            k_ids=operands.k_ids and operands.k_ids.cut(rows, keys),
            captured=tuple(shared(x, own_heads) for x in operands.captured),
            selection=operands.selection and shared(operands.selection, groups, queries),
            angles=operands.angles and operands.angles.cut(rows),
        )
        placed = Shard(index(split.batch) * rows, first_head, first_query, heads, q_len)
        return whole._replace(operands=own).with_settings(shard=placed, **changes)

    def of_rank() -> Iterator[Outline]:
        for queries in (range(q_len),) if trades else split.pieces(shard, q_len):
            if count == 1 or split.strategy != "ring":
                yield part(queries.start, len(queries), k_len, split=None)
                continue
            for keys in (keys for other in range(count) for keys in split.pieces(other, k_len)):
                if sees_anything(whole.settings.mask, heads, k_len - q_len, (queries,), (keys,)):
                    hop = {"split": None, "needs_lse": True, "key_shard": KeyShard(keys.start, k_len)}
                    yield part(queries.start, len(queries), len(keys), **hop)

    if coordinates is not None:
        return [each for each in of_rank() if each.operands.q.shape[2]]
    places = split.places(q_len, k_len)
    held = [sum(map(len, side)) for side in places[0]] if places else [split.padded(q_len), split.padded(k_len)]
    return [part(0, held[0], held[1], key_shard=KeyShard(0, k_len))]
