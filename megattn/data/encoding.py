"""Tokenizes a stream of documents in batches, on several threads, and keeps their order."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from megattn.common.prefetch import read_ahead
from megattn.data.tokenizer import Tokenizer, Written, opening

_CHARACTERS_AT_ONCE = 1 << 20
# A Rust tokenizer spreads each batch over all cores. A second batch keeps them busy while Python handles the first.
_BATCHES_AT_ONCE = 2
# A tokenizer takes over 100 bytes of memory for each character, so a long text is encoded in pieces.
_PIECE, _OVERLAP = 1 << 17, 256
_CUT = re.compile(r"(?<=\S)\s")

BRANCH = 1 << 30  # is added to the first token of the chosen and of the rejected branch of a preference
Text = str | Iterator[str]  # A long one may come in blocks.


class Encoded(NamedTuple):
    tokens: np.ndarray  # In a conversation, a token without a loss is stored as its complement, ~token.
    sizes: np.ndarray  # the number of tokens in each document that ends here
    answers: np.ndarray  # the tokens with a loss in each sequence, or the complement for a conversation's further ones


class _Piece(NamedTuple):
    text: str
    overlap: int = 0  # Its first characters repeat the last piece's end, so that its own are encoded in their context.
    is_first: bool = True
    is_last: bool = True


def encode_all(documents: Iterable[Text | Written], tokenizer: Tokenizer, as_text: bool = True) -> Iterator[Encoded]:
    """The documents must be all texts or all conversations. Only a few batches are in memory at a time."""
    batches = _batches(piece for document in documents for piece in _pieces(document, tokenizer, as_text))
    encode, unfinished = functools.partial(_encode, tokenizer=tokenizer, as_text=as_text), 0
    with read_ahead(encode, batches, threads=_BATCHES_AT_ONCE, room=_BATCHES_AT_ONCE + 1) as ahead:
        for encoded in ahead if tokenizer.is_parallel else map(encode, batches):
            left = len(encoded.tokens) - int(encoded.sizes.sum())
            encoded.sizes[:1] += unfinished
            unfinished = left + (0 if len(encoded.sizes) else unfinished)
            yield encoded


def _pieces(document: Text | Written, tokenizer: Tokenizer, as_text: bool) -> Iterator[_Piece | Written]:
    if isinstance(document, Written) or (isinstance(document, str) and len(document) < 2 * _PIECE):
        yield document if isinstance(document, Written) else _Piece(document)
        return
    blocks = (
        (document[n : n + _PIECE] for n in range(0, len(document), _PIECE)) if isinstance(document, str) else document
    )
    text, overlap, is_first = "", 0, True
    for block in blocks:
        text += block
        while len(text) >= 2 * _PIECE:
            cut, overlaps = _cut(text, tokenizer, as_text)
            yield _Piece(text[:cut], overlap, is_first, False)
            text, overlap, is_first = text[cut - _OVERLAP * overlaps :], _OVERLAP * overlaps, False
    yield _Piece(text, overlap, is_first)


def _cut(text: str, tokenizer: Tokenizer, as_text: bool) -> tuple[int, bool]:
    """Returns a place where the tokens before it do not depend on the text after it, and whether it found one."""
    ends = (match.start() for match in _CUT.finditer(text, _PIECE, _PIECE + 4096))
    for cut in itertools.chain(itertools.islice(ends, 16), range(_PIECE, _PIECE + 64)):
        before, both = tokenizer.encode([text[cut - _OVERLAP : cut + more] for more in (0, 2048)], as_text=as_text)
        if np.array_equal(both[: len(before)], before):
            return cut, True
    return _PIECE, False


def _batches(pieces: Iterable[_Piece | Written]) -> Iterator[list[_Piece | Written]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) if isinstance(piece, _Piece) else sum(len(each.text) for each in piece.sequences)
        if size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(batch: list[_Piece | Written], tokenizer: Tokenizer, as_text: bool) -> Encoded:
    if conversations := [each for each in batch if isinstance(each, Written)]:
        return _encode_conversations(conversations, tokenizer)
    pieces, (before, after) = [each for each in batch if isinstance(each, _Piece)], _around(tokenizer)
    rows, ends, count = [], [], 0
    for piece, tokens in zip(pieces, tokenizer.encode([x.text for x in pieces], as_text=as_text), strict=True):
        if piece.overlap:
            repeated = tokenizer.encode([piece.text[: piece.overlap]], as_text=as_text)[0]
            fits = np.array_equal(tokens[: len(repeated)], repeated)
            tokens = (
                tokens[len(repeated) :] if fits else tokenizer.encode([piece.text[piece.overlap :]], as_text=as_text)[0]
            )
        parts = [before] * piece.is_first + [tokens] + [after] * piece.is_last
        rows += parts
        count += sum(map(len, parts))
        ends += [count] * piece.is_last
    return Encoded(np.concatenate(rows), np.diff(np.array(ends, np.int64), prepend=0), np.zeros(0, np.int64))


def _around(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens that are stored before a text, and after it."""
    before, after = list[int](), list[int]()
    if tokenizer.add_special_tokens:
        before, (bare,), (whole,) = opening(tokenizer), tokenizer.encode(["a"]), tokenizer.encode(["a"], special=True)
        after = whole.tolist()[len(before) + len(bare) :]
    return np.array(before, np.int32), np.array(
        after + [tokenizer.separator] * (after[-1:] != [tokenizer.separator]), np.int32
    )


def _encode_conversations(batch: list[Written], tokenizer: Tokenizer) -> Encoded:
    rows = _signed(batch, tokenizer)
    if rejected := [each.rejected for each in batch if each.rejected is not None]:
        rows = [_branched(*pair, tokenizer.separator) for pair in zip(rows, _signed(rejected, tokenizer), strict=True)]
    answers = np.array([np.count_nonzero(row[1:] >= 0) for row in rows])  # Nothing predicts the first token.
    is_further = np.array([number > 0 for written in batch for number in range(len(written.sequences))])
    return Encoded(np.concatenate(rows), np.array([len(row) for row in rows]), np.where(is_further, ~answers, answers))


def _signed(batch: list[Written], tokenizer: Tokenizer) -> list[np.ndarray]:
    """A template writes its own special tokens. Without one, a pair starts and ends as a document does."""
    before, after = (np.array(x, np.int32) for x in (opening(tokenizer), [tokenizer.separator]))
    plain, rows = [written.is_plain for written in batch for _ in written.sequences], []
    for (tokens, is_answer), is_plain in zip(tokenizer.encode_answers(batch), plain, strict=True):
        signed = np.where(is_answer, tokens.astype(np.int32), ~tokens.astype(np.int32))
        rows.append(np.concatenate([~before, signed, after]) if is_plain else signed)
    return rows


def _branched(chosen: np.ndarray, rejected: np.ndarray, separator: int) -> np.ndarray:
    """Returns what two sequences share, and then the rest of each. Shared tokens would cancel in DPO's margin.

    Each branch begins with the last shared token, which predicts its own first one.
    """
    sides = []
    for signed in (chosen, rejected):
        signed = signed[:-1] if signed[-2:].tolist() == [separator] * 2 else signed  # The text had its own end.
        tokens = np.maximum(signed, ~signed)
        # As in TRL, whatever a template writes after the last answer counts too.
        sides.append((tokens, np.where(np.arange(len(signed)) < np.flatnonzero(signed >= 0)[-1], signed, tokens)))
    if sides[0][0][0] != sides[1][0][0] or min(len(tokens) for tokens, _ in sides) < 2:
        sides = [(np.r_[separator, tokens], np.r_[~separator, signed]) for tokens, signed in sides]
    (first, _), (second, _) = sides
    most = min(len(first), len(second)) - 1
    fork = int(np.append(first[:most] != second[:most], True).argmax()) - 1
    return np.concatenate([~first[:fork], *(np.r_[~(first[fork] | BRANCH), x[fork + 1 :]] for _, x in sides)])
