"""What a layer keeps of earlier tokens, so that it can take a sequence a few tokens at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megattn.common.fields import Count, checked
from megattn.core.positions import Places, positions_from_segments
from megattn.core.tensor_checks import is_autocasting
from megattn.layers.heads import heads_of
from megattn.layers.rope_scaling import follows_length
from megattn.masks.bands import Chunked
from megattn.masks.base import MAX_LENGTH
from megattn.masks.by_document import counts_tokens
from megattn.masks.queries import is_causal, parts, reach

_COMPARED_AT_ONCE = 256  # new tokens whose ids meet all the cached ones in one array


class Cached(NamedTuple):
    """The keys that one call attends to. An index counts a row's tokens from its first one, padding aside."""

    key: Tensor  # [B, slots, heads, D]
    value: Tensor
    tokens: Places  # An empty slot has a negative segment id.
    query_indices: Tensor  # [B, S]
    key_indices: Tensor | None  # [B, slots], or None if each token lies in the slot of its index
    index_key: Any = None  # the indexer's, like `key`


class _State(NamedTuple):
    key: Tensor  # [B, heads, slots, D]. The token of index i lies in slot i % slots, and first tokens after those.
    value: Tensor
    notes: Tensor  # [B, slots, 2 or 3]: each token's segment id and position, and its rank if the mask counts tokens
    lengths: Tensor  # [B]
    last: Tensor  # [B, 2 or 3]: the notes of each row's last token
    index_key: Tensor | None = None  # A layer with an indexer has no window.
    history: Tensor | None = None  # [B, max_length, 2 or 3]: the notes of the tokens that have left the slots too


class _Owner:
    """Points to a cache's layer. Pickled caches name this class."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer


class KVCache:
    """One layer's keys and values, in tensors whose shapes never change. `SparseSelfAttention.new_cache` makes it."""

    _firsts = 0  # further slots beside a window. Each holds the latest token that had its number as its rank.

    def __init__(self, layer: Any, batch_size: int, max_length: int, dtype: torch.dtype | None = None) -> None:
        self.batch_size, self.max_length = (
            checked("batch_size", batch_size, Count),
            checked("max_length", max_length, Count),
        )
        if self.max_length > MAX_LENGTH:
            raise ValueError(f"max_length may be at most {MAX_LENGTH}, got {max_length}")
        if not is_causal(layer.mask):
            raise ValueError(
                f"a cache needs a causal layer, but the mask {layer.mask} may let a token see later ones: "
                "set causal=True, or run the whole sequence without a cache"
            )
        if layer.config.shares_kv:
            raise ValueError("a layer with shares_kv needs no cache: give one to the layer whose keys it takes")
        _check_rows(layer, self.batch_size)
        weight = next(layer.linear_proj.parameters())
        if dtype is None:
            casts = weight.dtype != torch.float64 and is_autocasting(weight)
            dtype = torch.get_autocast_dtype(weight.device.type) if casts else weight.dtype
        elif not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"a cache's dtype must be a floating-point torch.dtype, got {dtype!r}")
        self._owner, self._layout = _Owner(layer), layer.layout
        self._slots = int(min(self.max_length, reach(layer.mask) + 1))
        config = layer.config
        if config.first_tokens and layer.mask == config.build_mask():
            window = reach(replace(config, first_tokens=None).build_mask()) + 1
            if window + config.first_tokens < self._slots:
                self._slots, self._firsts = int(window), config.first_tokens
        held = self._slots + self._firsts
        self._bound = 0  # No row is longer. The host knows this without asking the device.
        shapes = heads_of(layer).cached_shapes() + ([(1, layer.indexer.size)] if layer.config.has_indexer else [])
        key, value, *index_key = (
            layer.layout.cache_buffer((self.batch_size, heads, held, size), dtype, weight.device)
            for heads, size in shapes
        )
        empty = [0, -1, -1] if counts_tokens(layer.mask) else [0, -1]
        notes = torch.full((self.batch_size, held, len(empty)), -1)
        lengths, last = torch.zeros(self.batch_size, dtype=torch.long), torch.tensor(empty).repeat(self.batch_size, 1)
        self._state = _State(key, value, *(x.to(weight.device) for x in (notes, lengths, last)), *index_key)
        # A document may resume after all its tokens have left the slots. RoPE alone would not mind a new count.
        counts_matter = counts_tokens(layer.mask) or config.query_temperature or follows_length(config.rope_scaling)
        if counts_matter and self._slots < self.max_length:
            history = torch.full((self.batch_size, self.max_length, len(empty)), -1)
            self._state = self._state._replace(history=history.to(weight.device))

    @property
    def lengths(self) -> Tensor:
        """How many tokens each row has taken, padding aside. This is an integer tensor [B] on the device."""
        return self._state.lengths

    @property
    def nbytes(self) -> int:
        """The size of the keys and values, over all devices."""
        return sum(x.numel() * x.element_size() for x in self._buffers().values())

    def fork(self) -> KVCache:
        """Returns a second cache for the same layer, which goes its own way. Gradients flow back through both."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        buffers = self._buffers().items()
        twin._state = self._state._replace(**{name: x.clone() for name, x in buffers if _may_change(x)})
        return twin

    def reorder(self, rows: Sequence[int] | Tensor) -> None:
        """Makes row i a copy of the present row `rows[i]`, as a beam search does. Rows may repeat, or be left out."""
        index = torch.as_tensor(rows).cpu()  # XLA would take an index that is out of range for the last row.
        if index.dim() != 1 or not len(index) or index.is_floating_point() or index.dtype == torch.bool:
            raise TypeError(f"rows must be a list or a 1-D tensor of at least one row number, got {rows!r}")
        if (wrong := index[(index < 0) | (index >= self.batch_size)]).numel():
            raise ValueError(f"rows holds {int(wrong[0])}, but the cache's rows are 0 to {self.batch_size - 1}")
        _check_rows(self._owner.layer, len(index))
        index, layout, buffers = index.long().to(self.lengths.device), self._layout, self._buffers()
        moved = {
            name: layout.cache_rows(x, index) if name in buffers else layout.unsplit(x[layout.unsplit(index)])
            for name, x in self._state._asdict().items()
            if x is not None
        }
        self._state, self.batch_size = _State(**moved), len(index)

    def __copy__(self) -> KVCache:
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> KVCache:
        """The copy belongs to the same layer, unless that has been copied along with it."""
        twin = self.fork()
        twin._owner = _Owner(memo.get(id(self._owner.layer), self._owner.layer))
        return twin

    def __repr__(self) -> str:
        return (
            f"KVCache(batch_size={self.batch_size}, max_length={self.max_length}, slots={self._slots + self._firsts})"
        )

    def _buffers(self) -> dict[str, Tensor]:
        found = {name: getattr(self._state, name) for name in ("key", "value", "index_key")}
        return {name: x for name, x in found.items() if x is not None}

    def _check(self, layer: Any, hidden: Tensor) -> None:
        if self._owner.layer is not layer:
            raise ValueError("this cache belongs to another layer: give each layer its own, from layer.new_cache")
        if len(hidden) != self.batch_size:
            raise ValueError(f"the cache has {self.batch_size} rows, but hidden has {len(hidden)}: make a new cache")
        if hidden.device != self.lengths.device:
            raise ValueError(
                f"the cache is on {self.lengths.device} but hidden is on {hidden.device}: "
                "make the cache after moving the layer"
            )

    def _tokens(self, count: int, segment_ids: Tensor | None, position_ids: Tensor | None) -> Places:
        """Returns the ids that the next tokens would have if they came in one call with all the earlier ones."""
        state, shape = self._state, (self.batch_size, count)
        last_id, last_position = state.last[:, :1], state.last[:, 1:2]
        known = state.notes if state.history is None else state.history
        ids, positions = (x if x is None else x.long().expand(shape) for x in (segment_ids, position_ids))
        counts = counts_tokens(self._owner.layer.mask)
        if ids is None and positions is None:
            steps = 1 + torch.arange(count, device=last_id.device)
            ranks = state.last[:, -1:] + steps if counts else None
            return Places(last_id.expand(shape), last_position + steps, ranks=ranks)
        if ids is None:
            assert positions is not None
            restarts = (positions <= torch.cat([last_position, positions[:, :-1]], 1)).long().cumsum(1)
            ids = torch.where(restarts > 0, known[..., 0].amax(1, keepdim=True) + restarts, last_id)

        def counted_on(column: int) -> Tensor:
            earlier = [
                torch.where(part[:, :, None] == known[:, None, :, 0], known[:, None, :, column] + 1, 0).amax(2)
                for part in ids.split(_COMPARED_AT_ONCE, 1)
            ]
            return torch.cat(earlier, 1) + positions_from_segments(ids)

        return Places(ids, counted_on(1) if positions is None else positions, ranks=counted_on(-1) if counts else None)

    def _has_needed_keys(self, tokens: Places) -> Tensor | None:
        """Refuses a document that resumes after its first tokens, or the earlier keys of its chunk, have left.

        A device cannot raise an error without a wait, so there this returns whether all is well.
        """
        state, mask = self._state, self._owner.layer.mask
        sizes = [part.size for part in parts(mask) if type(part) is Chunked]
        if state.history is None or not (sizes or self._firsts) or tokens.segment_ids is None or tokens.ranks is None:
            return None
        index, ranks = torch.arange(self.max_length, device=state.lengths.device), state.history[..., -1]
        if self._firsts:  # A single new token takes the oldest one's slot before it attends.
            is_replaced = (index[:, None] != self._of_firsts(state)[:, None]).all(2)
            left = (index <= state.lengths[:, None] - self._slots) & (ranks < self._firsts) & is_replaced
        else:
            left = index < state.lengths[:, None] - self._slots
        ids, ranks = torch.where(left, state.history[..., 0], -1)[:, None], ranks[:, None]
        needed = tokens.ranks - (tokens.ranks[..., None] % tokens.ranks.new_tensor(sizes or [MAX_LENGTH])).amax(2)
        pieces = zip(tokens.segment_ids.split(_COMPARED_AT_ONCE, 1), needed.split(_COMPARED_AT_ONCE, 1), strict=True)
        is_lost = [((own[..., None] == ids) & (ids >= 0) & (ranks >= first[..., None])).any() for own, first in pieces]
        is_whole = ~torch.stack(is_lost).any()
        if is_whole.is_cpu and not torch.compiler.is_compiling() and not is_whole:
            raise ValueError(
                f"a document resumes {'after another has begun' if self._firsts else 'in the middle of a chunk'}, but "
                f"the cache keeps only the last {self._slots} keys: give each document a row of its own. "
                "This cache is unchanged"
            )
        return is_whole

    def _extended(
        self, key: Tensor, value: Tensor, index_key: Tensor | None, tokens: Places, has_padding: bool
    ) -> tuple[Cached, _State, int]:
        """Returns the keys for this call, and what to hand to `_commit` once it has succeeded.

        Until then the cache has changed only in slots that hold nothing which a later call may see.
        """
        state, slots, count, device = self._state, self._slots, key.shape[1], self.lengths.device
        assert tokens.segment_ids is not None
        unsplit, columns = self._layout.unsplit, [x for x in tokens if x is not None]
        notes = unsplit(torch.stack(columns[: state.notes.shape[2]], -1))
        real = notes[..., 0] >= 0
        taken = real.long().cumsum(1)
        lengths, indices = state.lengths + taken[:, -1], state.lengths[:, None] + taken - 1
        bound = self._checked_bound(count, lengths)

        def places(slots: int) -> list[Tensor]:
            """Each row's last real tokens go to consecutive slots. Where it has too few, a slot keeps what it has."""
            ranks = (taken[:, -1:] - slots).clamp(min=0) + torch.arange(min(count, slots), device=device)
            sources = _at((~real).int().sort(dim=1, stable=True).indices, ranks) if has_padding and count > 1 else ranks
            return [unsplit(x) for x in (sources, (state.lengths[:, None] + ranks) % slots, taken[:, -1:] - ranks)]

        where = places(slots)
        if self._firsts:
            numbers = torch.arange(self._firsts, device=device).expand(len(real), -1)
            has_rank = real[:, None] & (notes[:, None, :, -1] == numbers[..., None])
            ends = (has_rank * (1 + torch.arange(count, device=device))).amax(2)  # 0 if no new token has that rank
            firsts = (ends - 1).clamp(min=0), slots + numbers, ends
            where = [unsplit(torch.cat(pair, 1)) for pair in zip(where, firsts, strict=True)]
        new = [x.transpose(1, 2).to(state.key.dtype) for x in (key, value)]
        newest = _at(notes, (real * torch.arange(count, device=device)).amax(1, keepdim=True))[:, 0]

        # A window's new tokens would overwrite keys that the earlier ones among them still need.
        overwrites = slots < self.max_length and count > 1
        write = _written_in_place if not overwrites and _may_change(*state[:2], *new) else _written
        after = _State(
            self._layout.map_cache(write, state.key, new[0], *where),
            self._layout.map_cache(write, state.value, new[1], *where),
            unsplit(_written(state.notes[:, None], notes[:, None], *where)[:, 0]),
            unsplit(lengths),
            unsplit(torch.where(taken[:, -1:] > 0, newest, state.last)),
        )
        if state.history is not None:
            history = _written(state.history[:, None], notes[:, None], *places(self.max_length))[:, 0]
            after = after._replace(history=unsplit(history))
        if index_key is not None and (old := state.index_key) is not None:
            added = index_key.detach().transpose(1, 2).to(old.dtype)
            written = self._layout.map_cache(_written_in_place if _may_change(old) else _written, old, added, *where)
            after, index_key = after._replace(index_key=written), written.transpose(1, 2)
        notes_held, held = self._held(state if overwrites else after)
        if overwrites:
            assert held is not None
            key, value = (self._layout.map_cache(_joined, old, x) for old, x in zip(state[:2], new, strict=True))
            notes, held = torch.cat([notes_held, notes], 1), torch.cat([held, indices], 1)
        else:
            key, value, notes = *after[:2], notes_held
        keys = Places(notes[..., 0], notes[..., 1], ranks=None if tokens.ranks is None else notes[..., -1])
        context = Cached(key.transpose(1, 2), value.transpose(1, 2), keys, indices.clamp(min=0), held, index_key)
        return context, after, bound

    def _commit(self, state: _State, bound: int) -> None:
        self._state, self._bound = state, bound

    def _held(self, state: _State) -> tuple[Tensor, Tensor | None]:
        """Returns the slots' notes, and their tokens' indices if the slots wrap round. An empty one has the index 0."""
        if self._slots >= self.max_length:
            return state.notes, None
        last = state.lengths[:, None] - 1
        indices = last - (last + self._slots - torch.arange(self._slots, device=last.device)) % self._slots
        if not self._firsts:
            return state.notes, indices.clamp(min=0)
        firsts = self._of_firsts(state)  # One that is still in the window must not count twice.
        is_copy = torch.cat([torch.zeros_like(indices, dtype=torch.bool), firsts > last - self._slots], 1)
        return torch.where(is_copy[..., None], -1, state.notes), torch.cat([indices, firsts], 1).clamp(min=0)

    def _of_firsts(self, state: _State) -> Tensor:
        """Returns the index of the token in each slot for first tokens, and -1 for an empty one."""
        assert state.history is not None
        ranks, index = (torch.arange(n, device=state.lengths.device) for n in (self._firsts, self.max_length))
        return torch.where(state.history[:, None, :, -1] == ranks[:, None], index, -1).amax(2)

    def _checked_bound(self, count: int, lengths: Tensor) -> int:
        """Asks the device only if the tokens would not fit with their padding counted."""
        if self._bound + count <= self.max_length:
            return self._bound + count
        if (longest := int(lengths.max())) > self.max_length:
            raise ValueError(
                f"these tokens would make a row {longest} long, but the cache's max_length is {self.max_length}: "
                "make a longer one with layer.new_cache. This cache is unchanged"
            )
        return longest


def _check_rows(layer: Any, count: int) -> None:
    if layer.sharding is not None and count % layer.sharding.batch_shards:
        raise ValueError(
            f"the {layer.sharding.batch_shards} batch shards over {layer.sharding.batch} must divide "
            f"batch_size {count}: add rows, and pass padding in them"
        )


def _at(x: Tensor, places: Tensor) -> Tensor:
    """Returns `x[b, places[b]]` for each row b."""
    return x[torch.arange(len(x), device=x.device)[:, None], places]


def _may_change(*tensors: Tensor) -> bool:
    """Autograd needs the keys of each earlier call as they were. XLA has no writes in place."""
    needs_gradient = any(x.requires_grad for x in tensors)
    return not needs_gradient and tensors[0].device.type != "xla"


def _written_in_place(buffer: Tensor, new: Tensor, sources: Tensor, slots: Tensor, left: Tensor) -> Tensor:
    """Copies the tokens at `sources` to `slots`, wherever the count of real tokens that are left is above 0."""
    by_slot, rows = buffer.transpose(1, 2), torch.arange(len(buffer), device=buffer.device)[:, None]
    by_slot[rows, slots] = torch.where(
        left[..., None, None] > 0, new.transpose(1, 2)[rows, sources], by_slot[rows, slots]
    )
    return buffer


def _written(buffer: Tensor, *rest: Tensor) -> Tensor:
    return _written_in_place(buffer.clone(), *rest)


def _joined(buffer: Tensor, new: Tensor) -> Tensor:
    return torch.cat([buffer, new], 2)
