"""Lays a mesh on the chips of a slice so that its context axis is a ring of neighbours."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np


def ring_layout(coords: Sequence[Sequence[int]], shape: Sequence[int]) -> np.ndarray:
    """Returns the chips' numbers as an array of `shape`, which is (data, fsdp, context, tensor).

    `coords` gives each chip's place in the slice. Each axis fills a box that is made of the next axis's boxes, so the
    tensor groups are compact and the ring runs through adjacent ones. No link that wraps round the slice is assumed.
    """
    places = np.array(coords) - np.min(coords, 0)
    sides = places.max(0) + 1
    numbers = np.empty(sides, int)
    numbers[tuple(places.T)] = np.arange(len(places))
    _, fsdp, context, tensor = shape

    def cost(boxes: tuple[np.ndarray, np.ndarray]) -> tuple[int, ...]:
        group, ring = boxes
        stops = _tour(ring) * group
        hops = np.abs(stops - np.roll(stops, 1, 0)).sum(1)
        return int(hops.max()), int(group.sum()), int(hops.sum()), int((group * ring).sum())

    pairs = ((group, ring) for group in _boxes(tensor, sides) for ring in _boxes(context, sides // group))
    group, ring = min(pairs, key=cost)
    unit = group * ring
    shards = min(_boxes(fsdp, sides // unit), key=lambda box: int((box * unit).sum()))
    steps = _cells(sides // unit // shards) * shards * unit, _cells(shards) * unit, _tour(ring) * group, _cells(group)
    return np.array([numbers[tuple(np.sum(parts, 0))] for parts in itertools.product(*steps)]).reshape(shape)


def _boxes(volume: int, within: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the boxes of this volume that tile `within`."""
    for box in itertools.product(*([n for n in range(1, side + 1) if side % n == 0] for side in within)):
        if math.prod(box) == volume:
            yield np.array(box)


def _cells(box: np.ndarray) -> np.ndarray:
    return np.array(list(np.ndindex(*box)))


def _snake(box: Sequence[int]) -> list[tuple[int, ...]]:
    """Returns a path through all cells, in which each is next to the one before."""
    if not box:
        return [()]
    inner = _snake(box[1:])
    return [(n, *cell) for n in range(box[0]) for cell in (inner[::-1] if n % 2 else inner)]


def _tour(box: np.ndarray) -> np.ndarray:
    """Returns a round trip through all cells, by steps of one if the box allows it, and otherwise of up to two."""
    sides = box.tolist()
    for axis, rows in enumerate(sides):
        line = _snake(sides[:axis] + sides[axis + 1 :])
        if rows % 2 == 0 and len(line) > 1:  # To and fro over the rows, and home along the column that was left out.
            out = [(row, line[1 + column]) for row, column in _snake([rows, len(line) - 1])]
            home = [(row, line[0]) for row in reversed(range(rows))]
            return np.array([(*rest[:axis], row, *rest[axis:]) for row, rest in out + home])
    path = _snake(sides)
    return np.array(path[::2] + path[1::2][::-1])
