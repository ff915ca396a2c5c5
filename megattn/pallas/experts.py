"""Programs that sort tokens by expert and multiply them. Each device works on its own tokens, with fixed shapes.

The matmul is JAX's megablox kernel, or XLA's ragged dot in its place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jax.sharding import PartitionSpec as P

from megattn.core.groups import Grouped
from megattn.core.split import Split
from megattn.hardware.chips import INTERPRETER, find_chip
from megattn.pallas.jax_compat import mesh_of

Arrays = tuple[jax.Array, ...]
Tiles = tuple[int, int, int]


def program(name: str, options: tuple[Any, ...], split: Split | None, chip: str | None) -> Callable[..., Arrays]:
    """`split.batch` names the axes that cut the tokens. Without a chip, the kernel runs in Pallas's interpreter."""
    rows = P() if split is None else P(split.batch or None)

    def sort(chosen: jax.Array) -> Arrays:
        experts, order = lax.sort_key_val(chosen, jnp.arange(len(chosen), dtype=jnp.int32))
        sizes = (chosen[:, None] == jnp.arange(options[0])).sum(0, jnp.int32)
        return experts, order, jnp.argsort(order).astype(jnp.int32), sizes

    def take(x: jax.Array, index: jax.Array) -> Arrays:
        return (x.at[index].get(mode="promise_in_bounds"),)

    def matmul(x: jax.Array, sizes: jax.Array, weights: jax.Array) -> Arrays:
        return (_product(x, weights, sizes, chip is None, *options),)

    def gradient(x: jax.Array, sizes: jax.Array, other: jax.Array) -> Arrays:
        found = _weight_gradient(x, other, sizes, chip is None, *options)
        if split is None or not split.batch:
            return (found,)
        if len(found) % split.shards(split.batch):
            return (lax.psum(found, split.batch),)
        return (lax.psum_scatter(found, split.batch, tiled=True),)

    def run(*arrays: jax.Array) -> Arrays:
        local: Any = {"sort": sort, "take": take, "matmul": matmul, "gradient": gradient}[name]
        if split is not None:
            shards = split.shards(split.batch)
            is_whole = name == "gradient" and len(arrays[1]) // shards % shards
            local = jax.shard_map(
                local,
                mesh=mesh_of(INTERPRETER if chip is None else find_chip(chip), split.axis_sizes, split.axis_names),
                in_specs=(rows, rows, P()) if name == "matmul" else rows,
                out_specs=P() if is_whole else rows,
                check_vma=False,
            )
        with jax.default_matmul_precision("highest" if arrays[0].dtype == jnp.float32 else "default"):
            return tuple(local(*arrays))

    return run


def _product(
    x: jax.Array,
    weights: jax.Array,
    sizes: jax.Array,
    interpret: bool,
    is_kernel: bool,
    tiles: Tiles | None,
    transposed: bool,
) -> jax.Array:
    if not is_kernel:
        return lax.ragged_dot(x, weights.swapaxes(1, 2) if transposed else weights, sizes)
    tiles = tiles or Grouped(len(x), len(sizes), x.shape[1], weights.shape[2 - transposed], x.itemsize).tiles
    found = gmm(_padded(x, tiles), weights, sizes, x.dtype, tiles, transpose_rhs=transposed, interpret=interpret)
    return found[: len(x)]  # type: ignore[no-any-return]


def _weight_gradient(
    x: jax.Array, other: jax.Array, sizes: jax.Array, interpret: bool, is_kernel: bool, tiles: Tiles | None
) -> jax.Array:
    if not is_kernel:
        weights = jnp.zeros((len(sizes), x.shape[1], other.shape[1]), x.dtype)
        return jax.vjp(lambda each: lax.ragged_dot(x, each, sizes), weights)[1](other)[0]  # type: ignore[no-any-return]
    tiles = tiles or Grouped(len(x), len(sizes), x.shape[1], other.shape[1], x.itemsize, True).tiles
    return tgmm(_padded(x, tiles).T, _padded(other, tiles), sizes, x.dtype, tiles, interpret=interpret)  # type: ignore[no-any-return]


def _padded(x: jax.Array, tiles: Tiles) -> jax.Array:
    return jnp.pad(x, ((0, -len(x) % tiles[0]), (0, 0)))
