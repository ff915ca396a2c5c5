"""Chooses the validation data, so that training sees none of it, even if the corpus holds copies of a document."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from megattn.data.store import TokenStore, leading

# A checkpoint records the version, because a resumed run must go on with the split that it began with. Version 1 never
# changes the training data because of copies, and always validates on the end of the document that the split cuts.
SPLIT_VERSION = 2
_SAMPLED = 8  # the tokens that are compared before a document is read whole
_DOCUMENTS_AT_ONCE, _TOKENS_AT_ONCE = 1 << 16, 1 << 22


class Holdout(NamedTuple):
    training: TokenStore
    validation: TokenStore
    remark: str | None = None  # what the user should know about the validation data


def hold_out(store: TokenStore, fraction: float, version: int = SPLIT_VERSION) -> Holdout:
    """Splits off about `fraction` of the tokens for validation.

    Validation gets the end of the shuffled corpus, less the documents of which training has a copy or a part. If that
    leaves less than half, the distinct documents are split instead, and every copy follows its original.
    """
    if not fraction:
        return Holdout(*store.split(0))
    store, original = _shuffled(store)
    is_original, wanted = original == np.arange(len(original)), store.share(fraction)

    if store.answers is not None:
        return _hold_out_whole(store, original, fraction)

    kept = leading(store.lengths, store.size - wanted)
    held = (store.lengths - kept) * (is_original | (kept[original] == 0))
    distinct = store.lengths * is_original
    # One short document that is repeated many times is there to be learned by heart, so it is left whole.
    is_drill = is_original.sum() == 1 and distinct.sum() <= wanted
    if version > 1 and 2 * held.sum() < wanted and not is_drill and (share := int(distinct.sum() * fraction)):
        kept, wanted = leading(distinct, int(distinct.sum()) - share)[original], share
        held = (store.lengths - kept) * is_original
    if version > 1 and 2 * (whole := held * (kept == 0)).sum() >= wanted:
        held = whole
    return Holdout(store.heads(kept), store.tails(held), _remark(held, kept, wanted))


def with_split(training: TokenStore, validation: TokenStore) -> Holdout:
    """For a data set that brings its own validation split. Documents that training has too are dropped from that."""
    unseen, remark = Trained(training, training).removed_from(validation), "The validation split is what is held out"
    if copies := len(validation.starts) - len(unseen.starts):
        remark += f", less {copies:,} documents of which training has copies"
    return Holdout(training, unseen, f"{remark}, so data.validation_fraction takes nothing")


class Trained:
    """Tells which documents of other sets a set trains on, as a whole or in part."""

    def __init__(self, store: TokenStore, training: TokenStore) -> None:
        self._store = store.select(np.isin(store.starts, training.starts))
        marks = _marks(self._store)
        self._order = np.argsort(marks)
        self._marks = marks[self._order]

    def removed_from(self, validation: TokenStore) -> TokenStore:
        """Returns the documents of `validation` that have no copy here, in their order."""
        stored = np.argsort(validation.starts)
        marks = _marks(validation.select(stored))
        firsts, stops = (np.searchsorted(self._marks, marks, side) for side in ("left", "right"))
        alike = firsts < stops
        ranges = set(zip(firsts[alike], stops[alike], strict=True))
        ours = np.concatenate([self._order[:0], *(self._order[first:stop] for first, stop in ranges)])
        copies = stored[alike][np.isin(_digests(validation, stored[alike]), _digests(self._store, ours))]
        return validation.select(np.delete(np.arange(len(stored)), copies))


def _hold_out_whole(store: TokenStore, original: np.ndarray, fraction: float) -> Holdout:
    """Conversations are never cut. The last distinct ones are held out, and every copy of them leaves training."""
    distinct = store.lengths * (original == np.arange(len(original)))
    is_held = (distinct > 0) & (distinct.cumsum() > distinct.sum() * (1 - fraction))
    is_held[0] = False  # One conversation is always left to train on.
    if (groups := store.groups) is not None:
        # A conversation's sequences go where the first of them in this order goes.
        _, firsts, own = np.unique(groups, return_index=True, return_inverse=True)
        is_first = np.isin(np.arange(len(groups)), firsts) & (distinct > 0)
        sizes = np.bincount(own, distinct)[own] * is_first
        is_held = (is_first & (sizes.cumsum() > sizes.sum() * (1 - fraction)) & (own != own[0]))[firsts[own]]
        is_held &= distinct > 0
    remark = None
    if not is_held.any():
        remark = "There is no validation, because the data holds only one distinct conversation"
    elif copies := int(is_held[original].sum() - is_held.sum()):
        remark = f"{copies:,} more conversations are not used, because they are copies of held-out ones"
    return Holdout(store.select(~is_held[original]), store.select(is_held), remark)


def _remark(held: np.ndarray, kept: np.ndarray, wanted: int) -> str | None:
    if not held.any():
        return "There is no validation, because every document that was set aside has a copy in the training data"
    if rest := int(held[kept > 0].sum()):
        return f"Of the held-out tokens, {rest:,} are the end of a document whose beginning is trained on"
    if dropped := wanted - int(held.sum()):
        return f"{dropped:,} more tokens are not used, because training has a copy or the beginning of their documents"
    return None


def _shuffled(store: TokenStore) -> tuple[TokenStore, np.ndarray]:
    """Returns the documents in the order of the split, and for each one the index of the first that equals it.

    Only documents that agree in their length and in a few tokens are read whole, since the corpus may be huge.
    """
    suspects, order = _look_alikes(store), store.split_order()
    digests = _digests(store, suspects)
    places = np.flatnonzero(np.isin(order, suspects))
    digests = digests[np.searchsorted(suspects, order[places])]
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    original = np.arange(len(order))
    original[places] = places[firsts[groups]]
    return store.select(order), original


def _look_alikes(store: TokenStore) -> np.ndarray:
    """Returns the indices of the documents that agree with another in their length and in a few tokens."""
    marks = _marks(store)
    order = np.argsort(marks)
    repeats = np.flatnonzero(np.diff(marks[order]) == 0)
    return np.union1d(order[repeats], order[repeats + 1])


def _digests(store: TokenStore, documents: np.ndarray) -> np.ndarray:
    digests = np.empty(len(documents), "S16")
    for number, (start, length) in enumerate(zip(store.starts[documents], store.lengths[documents], strict=True)):
        digest = hashlib.blake2b(digest_size=16)
        for first in range(start, start + length, _TOKENS_AT_ONCE):
            digest.update(store.tokens[first : min(first + _TOKENS_AT_ONCE, start + length)].data)
        digests[number] = digest.digest()
    return digests


def _marks(store: TokenStore) -> np.ndarray:
    """Returns a number for each document that copies share. The documents must be in their stored order."""
    marks = np.empty(len(store.starts), np.int64)
    weights = np.random.default_rng(0).integers(1 << 62, size=_SAMPLED) * 2 + 1
    for first in range(0, len(marks), _DOCUMENTS_AT_ONCE):
        part = slice(first, first + _DOCUMENTS_AT_ONCE)
        starts, lengths = store.starts[part, None], store.lengths[part, None]
        # Neighbouring tokens share a page of the disk, and a document's middle is the least likely to be boilerplate.
        positions = starts + (lengths // 2 + np.arange(_SAMPLED) - _SAMPLED // 2).clip(0, lengths - 1)
        marks[part] = store.tokens.take(positions.ravel()).reshape(-1, _SAMPLED) @ weights + lengths[:, 0]
    return marks
