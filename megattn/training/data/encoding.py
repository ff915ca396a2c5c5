"""Tokenizes a stream of documents in batches, on several threads, and keeps their order."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from megattn.training.ahead import read_ahead
from megattn.training.data.conversations import Conversation
from megattn.training.data.corpus import check_encodable
from megattn.training.data.tokenizer import Spans, Tokenizer, opening

_CHARACTERS_AT_ONCE = 1 << 20
# A Rust tokenizer spreads each batch over all cores. A second batch keeps them busy while Python handles the first.
_BATCHES_AT_ONCE = 2


class Rendered(NamedTuple):
    """A conversation as text."""

    text: str
    answers: Spans


class Encoded(NamedTuple):
    tokens: np.ndarray  # In a conversation, a token without a loss is stored as its complement, ~token.
    sizes: np.ndarray  # the number of tokens in each document
    answers: np.ndarray  # the number of tokens with a loss in each conversation; it is empty for text


def render(conversation: Conversation, tokenizer: Tokenizer) -> Rendered:
    """Raises ValueError for a conversation that the tokenizer cannot take."""
    if tokenizer.template is not None:
        rendered = Rendered(*tokenizer.template.render(conversation))
    elif conversation.is_pair:
        prompt, completion = (message["content"] for message in conversation.messages)
        rendered = Rendered(prompt + completion, [(len(prompt), len(prompt) + len(completion))])
    else:
        raise ValueError(
            "this is a conversation, but data.tokenizer has no chat template; set data.tokenizer to one that has, "
            "such as that of the model's instruct version"
        )
    check_encodable(rendered.text, "the conversation")
    return rendered


def encode_all(documents: Iterable[str | Rendered], tokenizer: Tokenizer) -> Iterator[Encoded]:
    """The documents must be all texts or all conversations. Only a few batches are in memory at a time."""
    if not tokenizer.is_parallel:
        yield from (_encode(batch, tokenizer) for batch in _batches(documents))
        return
    encode = functools.partial(_encode, tokenizer=tokenizer)
    with read_ahead(encode, _batches(documents), threads=_BATCHES_AT_ONCE, room=_BATCHES_AT_ONCE + 1) as encoded:
        yield from encoded


def _batches(documents: Iterable[str | Rendered]) -> Iterator[list[str | Rendered]]:
    """A batch is limited by its characters and not by its number of texts, since one text may be a whole book."""
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document if isinstance(document, str) else document.text)
        if size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(batch: list[str | Rendered], tokenizer: Tokenizer) -> Encoded:
    if conversations := [each for each in batch if isinstance(each, Rendered)]:
        return _encode_conversations(conversations, tokenizer)
    special, end = tokenizer.add_special_tokens, np.array([tokenizer.separator], np.int32)
    ends_itself = special and tokenizer.encode(["a"], special=True)[0][-1] == tokenizer.separator
    rows = tokenizer.encode([each for each in batch if isinstance(each, str)], special)
    pieces = rows if ends_itself else [piece for row in rows for piece in (row, end)]
    sizes = np.array([len(row) + (not ends_itself) for row in rows])
    return Encoded(np.concatenate(pieces), sizes, np.zeros(0, np.int64))


def _encode_conversations(batch: list[Rendered], tokenizer: Tokenizer) -> Encoded:
    """A template writes its own special tokens. Without one, a pair starts and ends as a document does."""
    is_plain = tokenizer.template is None
    before, after = (np.array(x if is_plain else [], np.int32) for x in (opening(tokenizer), [tokenizer.separator]))
    rows = []
    for tokens, is_answer in tokenizer.encode_answers([x.text for x in batch], [x.answers for x in batch]):
        signed = tokens.astype(np.int32)
        rows.append(np.concatenate([~before, np.where(is_answer, signed, ~signed), after]))
    answers = np.array([np.count_nonzero(row[1:] >= 0) for row in rows])  # Nothing predicts the first token.
    return Encoded(np.concatenate(rows), np.array([len(row) for row in rows]), answers)
