"""Weights that lie in files. They are read a few rows at a time, straight into the tensor or shard that needs them."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megattn.common.errors import InputError

Shapes = dict[str, tuple[int, ...]]
EMBEDDING, HEAD = "embedding.weight", "head.weight"
CHUNK_ELEMENTS = 1 << 21


class WeightChunk(NamedTuple):
    """A rectangular part of a weight, in any floating-point type, and where it lies in that weight."""

    offsets: Sequence[int]
    values: Tensor


class StoredWeights(abc.ABC):
    """A model's weights, under the names of its parameters. `location` names them in errors."""

    location: str
    shapes: Shapes

    @abc.abstractmethod
    def read_chunks(self, name: str, rows: range) -> Iterator[WeightChunk]:
        """Yields parts of a weight that cover at least `rows`. A fault may be raised after the part that has it."""

    def fill(self, name: str, target: Tensor, offsets: Sequence[int] | None = None) -> Tensor:
        """Fills `target` with the part of a weight that starts at `offsets`, and returns it."""
        offsets = offsets or [0] * target.dim()
        for chunk in self.read_chunks(name, range(offsets[0], offsets[0] + len(target))):
            part, values = target, chunk.values
            for axis, (wanted, given) in enumerate(zip(offsets, chunk.offsets, strict=True)):
                start, stop = max(wanted, given), min(wanted + part.shape[axis], given + values.shape[axis])
                if start >= stop:
                    break
                part, values = (x.narrow(axis, start - at, stop - start) for x, at in ((part, wanted), (values, given)))
            else:
                part.copy_(values)
        return target

    def read(self, name: str) -> Tensor:
        """Returns a whole weight, in float32 on the CPU."""
        return self.fill(name, torch.empty(self.shapes[name], device="cpu"))


def shapes_of(model: torch.nn.Module) -> Shapes:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def base_name(name: str) -> str:
    """Returns the name that a weight had before peft wrapped its module."""
    return name.replace(".base_layer.", ".")


def row_blocks(rows: range, shape: Sequence[int]) -> Iterator[range]:
    """Cuts some rows of a tensor of `shape` into blocks of one chunk each."""
    step = max(CHUNK_ELEMENTS // max(math.prod(shape[1:]), 1), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


class FittedWeights(StoredWeights):
    """Stored weights in the shapes of a given model, which may have more tokens, and a head of its own.

    `fresh` makes the weights that are new or converted. Any other difference between the two is refused, so that no
    weight is dropped or left at random.
    """

    def __init__(
        self,
        stored: StoredWeights,
        shapes: Shapes,
        stored_is_tied: bool,
        fresh: Mapping[str, Callable[[], Tensor]] | None = None,
    ) -> None:
        self.location, self.shapes, self._stored = stored.location, shapes, stored
        self._fresh = fresh or {}
        self._names = {x: x if x in stored.shapes else base_name(x) for x in shapes if x not in self._fresh}
        if HEAD in shapes and HEAD not in stored.shapes and stored_is_tied:
            self._names[HEAD] = EMBEDDING
        for name, stored_name in self._names.items():
            self._check_shape(name, stored.shapes.get(stored_name))
        for name in sorted(stored.shapes.keys() - shapes.keys() - set(map(base_name, shapes))):
            if name != HEAD:
                raise InputError(f"the model has no place for {name} of {self.location}: {_UNDO}")
            if not self._head_is_embedding():
                raise InputError(
                    f"model.tie_embeddings is true, but the output head of {self.location} differs from its "
                    "embedding, and would be lost: set model.tie_embeddings=false"
                )

    def read_chunks(self, name: str, rows: range) -> Iterator[WeightChunk]:
        if name in self._fresh:
            yield WeightChunk([0] * len(self.shapes[name]), self._fresh[name]())
            return
        name = self._names[name]
        count = self._stored.shapes[name][0]
        if rows.start < count:
            yield from self._stored.read_chunks(name, range(rows.start, min(rows.stop, count)))
        if rows.stop > count:
            # With the mean row, a new token's logit is the mean logit, so that it takes almost no probability.
            yield WeightChunk((count, 0), self._mean_row(name).expand(rows.stop - count, -1))

    def _mean_row(self, name: str) -> Tensor:
        count, width = self._stored.shapes[name]
        total = torch.zeros(width, dtype=torch.float64)
        for (_, column), values in self._stored.read_chunks(name, range(count)):
            total[column : column + values.shape[1]] += values.sum(0, dtype=torch.float64)
        return total / count

    def _check_shape(self, name: str, stored: tuple[int, ...] | None) -> None:
        wanted = self.shapes[name]
        if stored is None:
            raise InputError(f"{self.location} has no weight for the model's {name}: {_UNDO}")
        if stored != wanted and not (name in (EMBEDDING, HEAD) and stored[0] < wanted[0] and stored[1:] == wanted[1:]):
            raise InputError(f"{name} is {list(stored)} in {self.location}, but {list(wanted)} in the model: {_UNDO}")

    def _head_is_embedding(self) -> bool:
        shape = self._stored.shapes[HEAD]

        def read(name: str, rows: range) -> Tensor:
            return self._stored.fill(name, torch.empty(len(rows), shape[1]), (rows.start, 0))

        return all(read(HEAD, rows).equal(read(EMBEDDING, rows)) for rows in row_blocks(range(shape[0]), shape))


_UNDO = "remove the key under `model` that causes this difference"
