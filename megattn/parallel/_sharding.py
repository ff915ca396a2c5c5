"""The user's description of which mesh axes split which dimensions of attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megattn._split import Split

Axes = str | Sequence[str] | None


@dataclass(frozen=True, init=False)
class Sharding:
    """Splits attention over a mesh. Callers pass and get whole tensors, equal to the unsharded ones.

    Args:
        mesh: A `torch_xla.distributed.spmd.Mesh` with named axes.
        batch: The axis or axes that split the batch rows.
        heads: The axis or axes that split the query heads. KV heads are repeated where there are too few.
    """

    mesh: Any
    _split: Split

    def __init__(self, mesh: Any, batch: Axes = None, heads: Axes = None) -> None:
        names, sizes, devices = _describe_mesh(mesh)
        roles = {"batch": _axes(batch), "heads": _axes(heads)}
        used = [axis for axes in roles.values() for axis in axes]
        for role, axes in roles.items():
            for axis in axes:
                if axis not in names:
                    raise ValueError(f"Sharding's {role} names the axis {axis!r}, but the mesh's axes are {names}")
                if used.count(axis) > 1:
                    raise ValueError(f"Sharding names the axis {axis!r} twice: an axis can split only one dimension")
        object.__setattr__(self, "mesh", mesh)
        object.__setattr__(self, "_split", Split(names, sizes, devices, **roles))

    @property
    def batch(self) -> tuple[str, ...]:
        return self._split.batch

    @property
    def heads(self) -> tuple[str, ...]:
        return self._split.heads

    @property
    def batch_shards(self) -> int:
        return self._split.shards(self.batch)

    @property
    def head_shards(self) -> int:
        return self._split.shards(self.heads)

    def __deepcopy__(self, memo: dict[int, Any]) -> Sharding:
        return self  # a copied model stays on the same devices


def _axes(axes: Axes) -> tuple[str, ...]:
    return () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (str(axes),)


def _describe_mesh(mesh: Any) -> tuple[tuple[str, ...], tuple[int, ...], tuple[int, ...]]:
    """The axes' names and sizes, and the device ids."""
    if not hasattr(mesh, "device_ids"):
        raise TypeError(f"Sharding's mesh must be a torch_xla.distributed.spmd.Mesh, got {type(mesh).__name__}")
    if not mesh.axis_names:
        raise ValueError(f"Sharding's mesh must name its axes: give axis_names for its shape {mesh.mesh_shape}")
    return tuple(mesh.axis_names), tuple(map(int, mesh.mesh_shape)), tuple(map(int, mesh.device_ids))
