"""One call's selection: shares the queries out over the mesh, and gives the mask and the indexer's loss."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from megattn.core.positions import is_in_pieces, run_firsts
from megattn.layers.selectors.indexer import Index, summed_divergence
from megattn.layers.selectors.scores import choose_blocks
from megattn.layers.selectors.settings import Selector
from megattn.masks import Mask
from megattn.masks.selection import Selected
from megattn.parallel import Sharding, split_of
from megattn.parallel.layout import layout_for
from megattn.parallel.reordering import reordered


class Selecting:
    """Takes tensors that are [B, S, heads, D], in the sharding's order of tokens.

    Args:
        groups: The number of choices for each token: 1, or one for each KV head.
        q, k: Attention's own.
        learned: The indexer's query and key, or None for MoBA.
        key_ids: The keys' segment ids.
        indices: Each query's place among the keys, or None if the queries are the keys.
    """

    def __init__(
        self,
        selector: Selector,
        groups: int,
        sharding: Sharding | None,
        q: Tensor,
        k: Tensor,
        learned: Index | None,
        key_ids: Tensor | None,
        indices: Tensor | None = None,
    ) -> None:
        self.selector, self.groups, self.layout = selector, groups, layout_for(sharding)
        self.sharding, self.share, self.q, self.k, self.learned = sharding, self.layout.share(groups), q, k, learned
        self.is_dense, self.in_order = k.shape[1] <= self.selector.keys, indices is None and not self.share.cuts_tokens

        every = torch.arange(k.shape[1], dtype=torch.int32, device=k.device).expand(len(k), -1)
        self.key_firsts, self.in_pieces, whole_rows = torch.zeros_like(every), None, self.layout.whole_rows
        if key_ids is not None:
            ids = whole_rows(self._reordered(whole_rows(key_ids.expand(len(k), -1)), natural=True))
            self.key_firsts, self.in_pieces = whole_rows(run_firsts(ids)), None if self.is_dense else is_in_pieces(ids)
        if indices is None:
            places = [whole_rows(self._reordered(x, natural=False)) for x in (every, self.key_firsts)]
        else:
            firsts, indices = self.layout.unsplit(self.key_firsts), self.layout.unsplit(indices)
            rows = torch.arange(len(k), device=k.device)[:, None]
            places = [indices.int(), self.layout.unsplit(firsts[rows, indices])]
        self.places = [self.share.queries(x) for x in places]

    def narrowed(self, mask: Mask | None) -> Mask | None:
        """Returns the mask, limited to the chosen blocks."""
        if self.is_dense:
            return mask
        selector, share = self.selector, self.share
        own = self._for_moba() if self.learned is None else self._shared_out(self.learned)
        query, key, weights = (None if x is None else x.detach() for x in own)
        key_firsts = share.keys(self.key_firsts) if self.learned is None else None
        sizes = selector.block_size, selector.blocks, selector.local_blocks, selector.first_blocks
        starts = choose_blocks(query, weights, key, *self.places, key_firsts, self.in_pieces, *sizes, self.in_order)
        starts = share.joined(starts, (*self.q.shape[:2], self.groups, selector.blocks))
        chosen = Selected(starts.transpose(1, 2), selector.block_size, are_starts=True)
        return chosen if mask is None else mask & chosen

    def checked(self, out: Tensor) -> Tensor:
        """A device cannot raise an error without a wait. So there, a row that the CPU would refuse becomes NaN."""
        if self.in_pieces is None or self.in_pieces.is_cpu:
            return out
        spoiled = self.in_pieces[:, None, None, None]
        if not hasattr(out, "device_mesh"):
            return torch.where(spoiled, math.nan, out)
        by_token = spoiled.expand(-1, out.shape[1], -1, -1)
        return self.layout.map_heads(lambda x, where: x.masked_fill(where, math.nan), out, by_token)

    def loss(self, scale: float, softcap: float | None) -> Tensor:
        """Returns the weighted mean over all tokens and groups, in which padding counts as 0."""
        (batch, length), selector = self.q.shape[:2], self.selector
        assert self.learned is not None and selector.loss_queries and selector.loss_weight
        stride = 1
        while length > stride * selector.loss_queries:
            stride *= 2
        q, k, (index, first) = self.share.queries(self.q), self._keys(self.k), self.places
        total = summed_divergence(self._shared_out(self.learned), q, k, index, first, stride, scale, softcap)
        return self.share.total(total) * (selector.loss_weight / max(batch * length * self.groups, 1))

    def _for_moba(self) -> Index:
        """A group's score is the sum of its heads' scores, so its queries are added up first."""
        key = self._keys(self.k.detach())
        query = self.share.queries(self.q.detach()).unflatten(3, (key.shape[2], -1))
        query = query.sum(4, dtype=torch.promote_types(query.dtype, torch.float32))
        if self.groups == 1:  # Latent attention has one group, whether or not its heads share their keys.
            return Index(query.flatten(3)[:, :, :, None], key.flatten(2)[:, :, None])
        return Index(query, key)

    def _shared_out(self, index: Index) -> Index:
        weights = None if index.weights is None else self.share.queries(index.weights)
        return Index(self.share.queries(index.query), self._keys(index.key), weights)

    def _keys(self, x: Tensor) -> Tensor:
        return self._reordered(self.share.keys(x), natural=True)

    def _reordered(self, x: Tensor, natural: bool) -> Tensor:
        return x if self.sharding is None else reordered(x, 1, split_of(self.sharding), natural)
