"""Makes rows that test retrieval: numbers are hidden in a text, and asked for at its end."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from megattn.common.errors import InputError
from megattn.data.rows import NO_TARGET, Batch, Rows
from megattn.data.tokenizer import Tokenizer, opening

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)  # as shares of the text
_THINGS = ("garden", "river", "castle", "piano", "rocket")


class Haystacks(NamedTuple):
    batch: Batch[np.ndarray]  # Each row is one document, whose only targets are the answers.
    needles: np.ndarray  # [rows, length]: the place in DEPTHS of the number that a target belongs to, or -1


def haystacks(text: Rows, tokenizer: Tokenizer, length: int, count: int) -> Haystacks:
    """Each row hides one number at each depth. The text comes from the first rows of `text`."""
    random, rows, needles = np.random.default_rng(length), [], []
    batches = (text.batch(row, 1) for row in itertools.count())
    special, start = sorted(tokenizer.stop_tokens), np.array(opening(tokenizer), np.int64)
    tokens = (x for each in batches for x in each.inputs[(each.segment_ids >= 0) & (each.position_ids > 0)].tolist())
    filler = (token for token in itertools.islice(tokens, 64 * length * count) if token not in special)
    for _ in range(count):
        asked = tokenizer.encode([f"\nThe secret number of the {x} is" for x in random.permutation(_THINGS)])
        answers = tokenizer.encode([f" {x}" for x in 10000 + random.choice(90000, len(DEPTHS), replace=False)])
        end = tokenizer.encode([".\n"])[0]
        facts = [np.concatenate([*pair, end]) for pair in zip(asked, answers, strict=True)]
        if (room := length + 1 - len(start) - 2 * sum(map(len, facts))) < len(DEPTHS):
            raise InputError(f"a test of retrieval needs rows of {length - room + len(DEPTHS)} tokens, got {length}")
        pieces = np.split(np.resize(list(itertools.islice(filler, room)), room), (np.array(DEPTHS) * room).astype(int))
        row = [start, *itertools.chain(*zip(pieces, facts, strict=False))]
        marks = [np.full(sum(map(len, row)), -1)]
        for number in random.permutation(len(DEPTHS)):
            row.append(facts[number])
            marks.append(np.repeat([-1, number, -1], [len(asked[number]), len(answers[number]), len(end)]))
        rows.append(np.concatenate(row))
        needles.append(np.concatenate(marks)[1:])
    whole, marked = np.array(rows, np.int32), np.array(needles, np.int32)
    positions = np.tile(np.arange(length, dtype=np.int32), (count, 1))
    return Haystacks(
        Batch(whole[:, :-1], np.where(marked < 0, NO_TARGET, whole[:, 1:]), 0 * positions, positions), marked
    )
