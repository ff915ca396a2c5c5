"""The user's description of which mesh axes split which dimensions of attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megattn.common.fields import checked
from megattn.core.split import STRATEGIES, ChunkSize, Split

Axes = str | Sequence[str] | None


@dataclass(frozen=True, init=False)
class Sharding:
    """Splits attention over a mesh. Callers pass and get whole tensors, equal to the unsharded ones.

    Args:
        mesh: A `torch_xla.distributed.spmd.Mesh` or a torch `DeviceMesh`, with named axes.
        batch: The axis or axes that split the batch rows.
        heads: The axis or axes that split the query heads. KV heads are repeated where there are too few.
        sequence: The axis that splits the tokens.
        strategy: How queries meet other shards' keys: "all_gather", "ring" or "ulysses".
        balanced: The caller has permuted the tokens by `token_order`, and takes results in that order. This saves
            reordering them in every layer.
        chunk_size: With `balanced`, deals the tokens to the shards in chunks of this many, so that a long document
            keeps all shards busy. It is a multiple of 128. A length that it does not suit gets longer chunks. Without
            it, each shard has two chunks.
    """

    mesh: Any
    _split: Split
    _on_xla: bool

    def __init__(
        self,
        mesh: Any,
        batch: Axes = None,
        heads: Axes = None,
        sequence: Axes = None,
        strategy: str = "all_gather",
        balanced: bool = False,
        *,
        chunk_size: int | None = None,
    ) -> None:
        on_xla = not hasattr(mesh, "mesh_dim_names")
        axes = _axes(batch), _axes(heads), _axes(sequence)
        chunk_size = checked("chunk_size", chunk_size, ChunkSize | None)
        split = Split(*_describe(mesh, on_xla), *axes, strategy, bool(balanced), chunk_size)
        _check(split)
        for name, value in (("mesh", mesh), ("_split", split), ("_on_xla", on_xla)):
            object.__setattr__(self, name, value)

    @property
    def axis_names(self) -> tuple[str, ...]:
        return self._split.axis_names

    @property
    def batch(self) -> tuple[str, ...]:
        return self._split.batch

    @property
    def heads(self) -> tuple[str, ...]:
        return self._split.heads

    @property
    def sequence(self) -> tuple[str, ...]:
        return self._split.sequence

    @property
    def strategy(self) -> str:
        return self._split.strategy

    @property
    def balanced(self) -> bool:
        return self._split.balanced

    @property
    def chunk_size(self) -> int | None:
        return self._split.chunk_size

    @property
    def batch_shards(self) -> int:
        return self._split.shards(self.batch)

    @property
    def head_shards(self) -> int:
        return self._split.shards(self.heads)

    @property
    def sequence_shards(self) -> int:
        return self._split.shards(self.sequence)

    def token_order(self, length: int) -> np.ndarray:
        """The order in which attention takes and gives tokens, as indices: `tokens[:, order]`.

        It is the natural order unless `balanced` is set and `length` is a multiple of 256 times the sequence shards.
        """
        return self._split.token_order(length)

    def __deepcopy__(self, memo: dict[int, Any]) -> Sharding:
        return self  # a copied model stays on the same devices


def _axes(axes: Axes) -> tuple[str, ...]:
    return () if axes is None else tuple(axes) if isinstance(axes, (tuple, list)) else (str(axes),)


def _describe(mesh: Any, on_xla: bool) -> tuple[tuple[str, ...], tuple[int, ...], tuple[int, ...]]:
    """Returns the names and sizes of the mesh's axes, and its device ids."""
    if on_xla and not hasattr(mesh, "device_ids"):
        raise TypeError(f"Sharding's mesh must be a torch_xla Mesh or a torch DeviceMesh, got {type(mesh).__name__}")
    names, shape = (mesh.axis_names, mesh.mesh_shape) if on_xla else (mesh.mesh_dim_names, mesh.shape)
    if not names:
        raise ValueError(f"Sharding's mesh must name its axes: give a name for each of its sizes {tuple(shape)}")
    return tuple(names), tuple(map(int, shape)), tuple(map(int, mesh.device_ids if on_xla else mesh.mesh.flatten()))


def _check(split: Split) -> None:
    used = split.batch + split.heads + split.sequence
    for axis in used:
        if axis not in split.axis_names:
            raise ValueError(f"Sharding names the axis {axis!r}, but the mesh's axes are {split.axis_names}")
        if used.count(axis) > 1:
            raise ValueError(f"Sharding names the axis {axis!r} twice: an axis can split only one dimension")
    if len(split.sequence) > 1:
        raise ValueError(f"Sharding's sequence takes one axis, got {split.sequence}: merge them in the mesh")
    if split.strategy not in STRATEGIES:
        raise ValueError(f"Sharding's strategy must be one of {', '.join(STRATEGIES)}, got {split.strategy!r}")
    if split.strategy != "all_gather" and not split.sequence:
        raise ValueError(f"the strategy {split.strategy!r} splits the sequence: give Sharding a sequence axis")
    if split.chunk_size is not None and not (split.balanced and split.sequence):
        raise ValueError(f"chunk_size {split.chunk_size} orders the tokens: it needs a sequence axis and balanced=True")


def split_of(sharding: Sharding) -> Split:
    """Returns the sharding as plain values, without its mesh."""
    return sharding._split


def is_on_xla(sharding: Sharding) -> bool:
    """Says whether the mesh is torch_xla's. Otherwise it is a torch DeviceMesh."""
    return sharding._on_xla


def without_sequence(sharding: Sharding) -> Sharding:
    """Returns the sharding with every device holding all the tokens of its rows and heads."""
    return Sharding(sharding.mesh, sharding.batch, sharding.heads) if sharding.sequence else sharding
