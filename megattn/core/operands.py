"""The arrays that go into one attention call and come out of it. They may belong to torch or to JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from megattn.formulas.graph import Array
from megattn.masks.base import MAX_LENGTH

Shape = Sequence[int]
Move = Callable[[Array, int], Array]  # takes an array, and the axis that runs along its tokens


class Operands(NamedTuple):
    """The input arrays of one call. They travel together from `attention()` through every bridge to the kernels.

    To add a few numbers that may change from call to call, add a field at the end that defaults to None. Every device
    gets a copy of it, and the kernels find it in scalar memory as `tile.tables.scalars[name]`.
    """

    q: Array  # [B, H, Sq, D]
    k: Array  # [B, G, Sk, D]
    v: Array  # [B, G, Sk, Dv]
    q_ids: Array = None  # int32 or int64 [B, Sq], negative for padding. The kernels take int32 [B, words, Sq].
    k_ids: Array = None  # the same for the keys
    captured: tuple[Array, ...] = ()  # what `Settings.captured` describes, for this shard's rows and heads
    sinks: Array = None  # [H]. No back end sees them, since they are applied to its result.
    parents: Array = None  # [B or 1, N], of the segments. No back end sees them, since they become part of the mask.
    mesh_position: Array = None  # int32 [3], in JAX only: a device's first row, first head and `Problem.places` index
    selection: Array = None  # int32 [B, G or 1, Sq, K]: the first key of each block that a query chose, or -1
    angles: Array = None  # float32 [B, rotated channels, S]: each pair of channels holds a cosine and then a sine
    gains: Array = None  # float32 [2, D]: the weights of the norms of q and k
    seed: Array = None  # int32 [2], present when there is dropout

    def scalars(self) -> dict[str, Array]:
        """Returns the small operands that are present, by name. They are `seed` and every field after it."""
        return {name: self[place] for place, name in _SCALARS if self[place] is not None}

    def flatten(self) -> tuple[tuple[str, ...], list[Array]]:
        """Returns the field name of each array that is present, and the arrays. A bridge can carry only a flat list."""
        names: list[str] = []
        arrays: list[Array] = []
        for place, value in enumerate(self):
            name = FIELDS[place]
            if name == "captured":
                names += [name] * len(self.captured)
                arrays += self.captured
            elif value is not None:
                names.append(name)
                arrays.append(value)
        return tuple(names), arrays

    @classmethod
    def unflatten(cls, names: Sequence[str], arrays: Sequence[Array]) -> Operands:
        """Undoes `flatten`."""
        pairs = list(zip(names, arrays, strict=True))
        captured = tuple([x for name, x in pairs if name == "captured"])
        return cls(**{name: x for name, x in pairs if name != "captured"}, captured=captured)

    def map_queries(self, move: Move) -> Operands:
        """Applies `move` to each array that runs along the queries."""
        q, q_ids = move(self.q, 2), None if self.q_ids is None else move(self.q_ids, self.q_ids.ndim - 1)
        return self._replace(q=q, q_ids=q_ids, selection=None if self.selection is None else move(self.selection, 2))

    def map_keys(self, move: Move) -> Operands:
        """Applies `move` to each array that runs along the keys."""
        k, v = move(self.k, 2), move(self.v, 2)
        return self._replace(k=k, v=v, k_ids=None if self.k_ids is None else move(self.k_ids, self.k_ids.ndim - 1))


FIELDS = Operands._fields
_SCALARS = tuple(enumerate(FIELDS))[FIELDS.index("seed") :]


class Result(NamedTuple):
    """What a back end returns. A query that sees no key has an output of 0, and -inf for both statistics."""

    out: Array  # [B, H, Sq, Dv] in q's dtype
    lse: Array = None  # float32 [B, H, Sq], or float64 for float64 inputs. It is needed if `settings.needs_lse`.
    max_logit: Array = None  # the same, with no gradient. It is needed if `settings.needs_max`.
    lse_offset: Array = None  # the same, with no gradient. If it is given, the whole lse is `lse_offset + lse`.


def check_shapes(q: Shape, k: Shape, v: Shape, is_known: Callable[[Any], bool] = bool) -> None:
    """`is_known` says whether a test of symbolic lengths is sure to hold. The custom ops test real ones again."""

    def shapes() -> str:
        return f"q is {tuple(q)}, k is {tuple(k)} and v is {tuple(v)}"

    if not len(q) == len(k) == len(v) == 4:
        raise ValueError(f"q, k and v must each be [batch, heads, length, head size], but {shapes()}")
    if (k[0], k[1], k[2]) != (v[0], v[1], v[2]):
        raise ValueError(f"k and v must have the same batch, heads and length, but {shapes()}")
    if k[0] not in (1, q[0]):
        raise ValueError(f"k and v must have q's batch size {q[0]}, or 1, but {shapes()}")
    if q[3] != k[3]:
        raise ValueError(f"q and k must have the same head size, but {shapes()}")
    if 0 in (q[1], k[1], q[3], v[3]):
        raise ValueError(f"head counts and head sizes must be at least 1, but {shapes()}")
    if q[1] % k[1]:
        raise ValueError(
            f"the {k[1]} KV heads must divide the {q[1]} query heads; {shapes()}, "
            "read as [batch, heads, length, head size]"
        )
    if is_known(q[2] > MAX_LENGTH) or is_known(k[2] > MAX_LENGTH):
        raise ValueError(f"a sequence may have at most {MAX_LENGTH} tokens, but {shapes()}")


def split_segment_ids(segment_ids: Any, q: Shape, k: Shape) -> tuple[Any, Any]:
    """Checks the shapes of the segment ids, and returns those of the queries and those of the keys."""
    paired = isinstance(segment_ids, (tuple, list))
    pair = tuple(segment_ids) if paired else (segment_ids, segment_ids)
    if len(pair) != 2 or not (hasattr(pair[0], "shape") and hasattr(pair[1], "shape")):
        raise TypeError(
            "segment_ids must be an integer array [batch, length] or a pair of them (query ids, key ids), "
            f"got {type(segment_ids).__name__}"
        )
    if not paired and q[2] != k[2]:
        raise ValueError(f"with {q[2]} queries and {k[2]} keys, segment_ids must be a pair (query ids, key ids)")
    for side, ids, length in (("query", pair[0], q[2]), ("key", pair[1], k[2])):
        shape = ids.shape
        if len(shape) != 2 or shape[0] not in (1, q[0]) or shape[1] != length:
            raise ValueError(f"the {side} segment ids must have shape {(q[0], length)}, got {tuple(shape)}")
    return pair[0], pair[1]
