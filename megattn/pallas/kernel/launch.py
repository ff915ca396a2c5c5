"""What the two passes share outside their kernels: padding, the grid, block specs and the pallas_call itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.core.narrowing import KEY_BLOCK
from megattn.core.operands import Operands
from megattn.core.settings import LOG2_E
from megattn.formulas.graph import Captured
from megattn.masks.selection import Chosen, chosen_in
from megattn.pallas.jax_compat import tracing_kernel
from megattn.pallas.kernel.lookups import layout_words, packed
from megattn.pallas.plan.kernel_config import HEAD_MULTIPLE, STREAM_SLOTS, KernelConfig, choose
from megattn.pallas.plan.tables import Plan, make_plan
from megattn.pallas.problem import Problem

Ref = Any  # a Pallas reference inside a kernel


def fold(x: jax.Array, config: KernelConfig) -> jax.Array:
    """Turns [B, H, 128 queries, D] into [B, G, 128 columns, D]. If all heads share x, the result has one head too."""
    if x.shape[1] == 1:
        return jnp.tile(x[:, :, : config.fold_stride], (1, 1, KEY_BLOCK // config.fold_stride, 1))
    packed = rearrange(x[:, :, : config.fold_stride], "b (g n) s d -> b g (n s) d", n=config.folded)
    return jnp.pad(packed, [(0, 0), (0, 0), (0, KEY_BLOCK - packed.shape[2]), (0, 0)])


def unfold(x: jax.Array, config: KernelConfig) -> jax.Array:
    """Turns [B, G, 128 columns, D] into [B, H, stride, D]."""
    if not config.fold_stride:
        return x
    return rearrange(x[:, :, : config.folded * config.fold_stride], "b g (n s) d -> b (g n) s d", n=config.folded)


def heads_and_queries(config: KernelConfig) -> tuple[jax.Array, jax.Array]:
    """Returns each column's head within the group, and its query, as [1, 128]."""
    column = lax.broadcasted_iota(jnp.int32, (1, KEY_BLOCK), 1)
    return column >> (config.fold_stride.bit_length() - 1), column & (config.fold_stride - 1)


class Queries(NamedTuple):
    """The inputs that are cut into blocks of queries."""

    q: Ref
    ids: Ref  # or None
    words: tuple[Ref, ...]  # of each block layout in the mask
    captured: tuple[Ref, ...]
    selections: tuple[Ref, ...]  # the bits of each selection in the mask


class Keys(NamedTuple):
    """The arrays that run along the keys. The gradients are float32 sums, which only the backward pass has."""

    k: Ref
    v: Ref
    ids: Ref  # or None
    dk: Ref = None
    dv: Ref = None


class GridIndex(NamedTuple):
    """One step of the grid."""

    batch: Any
    kv_head_block: Any
    q_head_block: Any  # counted among the query heads that this block of KV heads serves
    query_block: Any

    @classmethod
    def here(cls) -> GridIndex:
        """Returns the current step. Call it at the top of a kernel, since the interpreter cannot answer in a loop."""
        return cls(*map(pl.program_id, range(4)))

    @property
    def is_first(self) -> Any:
        """Whether this is the first step for its block of KV heads."""
        return (self.q_head_block == 0) & (self.query_block == 0)


class Blocked(NamedTuple):
    """An array or its shape, and how the grid cuts it."""

    array: Any
    block_spec: pl.BlockSpec


@dataclass(frozen=True)
class Launch:
    """One pass over one device's operands.

    The grid's axes are those of `GridIndex`. A block of KV heads stays in VMEM, with its gradients, while the last two
    axes go through the query heads that it serves and through their queries.
    """

    problem: Problem
    config: KernelConfig
    plan: Plan
    padded: Operands

    @classmethod
    def prepare(cls, problem: Problem, operands: Operands, backward: bool) -> Launch:
        config = choose(problem, operands, backward)
        q, k, v, q_ids, k_ids = operands[:5]
        if "clearing" in problem.settings.without:
            q, k, v = cleared(q, q_ids), cleared(k, k_ids), cleared(v, k_ids)
        padded = operands._replace(
            q=pad_heads(q, config.query_block),
            k=pad_heads(k, config.key_multiple),
            v=pad_heads(v, config.key_multiple),
        )
        if q_ids is not None and k_ids is not None:
            # Padded queries and padded keys get different ids, so that the kernel needs to test only for equality.
            q_ids = pad(jnp.where(q_ids[:, :1] < 0, -1, q_ids), 2, config.query_block, -1)
            k_ids = pad(jnp.where(k_ids[:, :1] < 0, -2, k_ids), 2, config.key_multiple, -2)
            padded = padded._replace(q_ids=q_ids, k_ids=k_ids)
        if not config.fold_stride:
            return cls(problem, config, make_plan(problem, config, operands, padded), padded)
        if q_ids is not None:  # The spare queries repeat the last id, so that a row of one document needs no mask.
            last = operands.q.shape[2] - 1
            padded = padded._replace(q_ids=jnp.where(jnp.arange(KEY_BLOCK) > last, q_ids[..., last, None], q_ids))
        plan, kinds = make_plan(problem, config, operands, padded), problem.settings.captured
        captured = [
            fold(x.mT, config).mT if kind.along == "query" else x for x, kind in zip(plan.captured, kinds, strict=True)
        ]
        q_ids = None if q_ids is None else fold(padded.q_ids.mT[:, None], config)[:, 0].mT
        return cls(
            problem, config, plan._replace(captured=captured), padded._replace(q=fold(padded.q, config), q_ids=q_ids)
        )

    @property
    def grid(self) -> tuple[int, int, int, int]:
        (batch, heads, q_len, _), config = self.padded.q.shape, self.config
        kv_head_blocks = self.padded.k.shape[1] // config.kv_heads * config.split
        return batch, kv_head_blocks, heads // (kv_head_blocks * config.heads), q_len // config.query_block

    @property
    def relative(self) -> bool:
        """Whether lse is relative to the row's greatest score. Logits are then natural, and otherwise in base 2."""
        return self.problem.settings.has_relative_lse(self.padded.q.dtype)

    def in_base_2(self, difference: jax.Array) -> jax.Array:
        """Converts a difference of logits for exp2. A natural logit on its own might overflow."""
        return difference * LOG2_E if self.relative else difference

    def orient(self, x: jax.Array) -> jax.Array:
        """Turns [..., length, head size] into the order that the kernel uses, or back."""
        return x.mT if self.config.length_last else x

    def oriented(self, *shape: Any) -> tuple[Any, ...]:
        """Does what `orient` does, to a shape or an index."""
        return (*shape[:-2], shape[-1], shape[-2]) if self.config.length_last else shape

    def summed(self, *shape: Any) -> tuple[Any, ...]:
        """Does the same for the float32 sums of dk and dv, which may be turned when nothing else is."""
        return (*shape[:-2], shape[-1], shape[-2]) if self.config.turned_sums else self.oriented(*shape)

    def by_queries(self, x: jax.Array) -> Blocked:
        """Describes an input [B, H, Sq, head size]."""
        x = pad_heads(x, self.config.query_block)
        return Blocked(self.orient(x), self.query_output(x.shape[3]).block_spec)

    def head_block(self, at: GridIndex) -> Any:
        """Returns the number of a grid step's block of query heads, among all those of the device."""
        return at.kv_head_block * self.grid[2] + at.q_head_block

    def query_output(self, size: int) -> Blocked:
        """Describes an output [B, H, Sq, size]."""
        array = jax.ShapeDtypeStruct(self.oriented(*self.padded.q.shape[:3], size), self.padded.q.dtype)
        shape = self.oriented(None, self.config.heads, self.config.query_block, size)
        return blocked(array, shape, lambda at: self.oriented(at.batch, self.head_block(at), at.query_block, 0))

    def statistic(self, x: jax.Array | None = None) -> Blocked:
        """Describes one float32 for each query, [B, H, 1, Sq]. It is the input `x`, or without `x` an output."""
        (batch, heads, q_len, _), block = self.padded.q.shape, self.config.query_block
        array = jax.ShapeDtypeStruct((batch, heads, 1, q_len), jnp.float32) if x is None else pad(x, 3, block)
        shape = None, self.config.heads, 1, block
        return blocked(array, shape, lambda at: (at.batch, self.head_block(at), 0, at.query_block))

    def by_keys(self, x: Any, shared_by: int) -> Blocked:
        """Describes an oriented array of whole KV heads. Each block of them serves `shared_by` steps of the grid."""

        def index(at: GridIndex) -> tuple[Any, ...]:
            return at.batch, at.kv_head_block // shared_by if shared_by > 1 else at.kv_head_block, 0, 0

        return self._key_side(x, (None, self.config.kv_heads, *x.shape[2:]), index)

    def _key_side(self, x: Any, shape: tuple[int | None, ...], index: Callable[[GridIndex], Any]) -> Blocked:
        if self.config.streams:  # The array stays in HBM, and the kernel copies it in by itself.
            return Blocked(x, pl.BlockSpec(memory_space=pl.ANY))
        return blocked(x, shape, index, one_buffer=self.config.key_buffers == 1)

    def queries(self) -> Queries:
        def rows(x: jax.Array, per_row: bool) -> Blocked:
            shape = (None, x.shape[1], self.config.query_block)
            return blocked(x, shape, lambda at: (at.batch if per_row else 0, 0, at.query_block))

        ids = self.padded.q_ids
        words = layout_words(self.problem, self.plan)
        return Queries(
            self.by_queries(self.padded.q),
            None if ids is None else rows(ids, True),
            tuple(rows(x, len(x) > 1) for x in words),
            tuple(map(self.captured, self.plan.captured, self.problem.settings.captured)),
            tuple(map(self._selection, chosen_in(self.plan.mask))),
        )

    def _selection(self, chosen: Chosen) -> Blocked:
        starts = pad(self.padded.selection[..., chosen.columns], 2, self.config.query_block, -1)
        bits, by_group = packed(starts, chosen.block_size, self.padded.k.shape[2]), starts.shape[1] > 1
        shape = None, self.config.kv_heads if by_group else 1, bits.shape[2], self.config.query_block

        def index(at: GridIndex) -> tuple[Any, ...]:
            return at.batch, at.kv_head_block // self.config.split if by_group else 0, 0, at.query_block

        return blocked(bits, shape, index)

    def captured(self, x: Any, kind: Captured) -> Blocked:
        """Describes a captured input or its gradient. Only an axis that runs along the queries is cut into blocks."""
        (rows, heads, *shape), axis = x.shape, {"pair": 0, "query": 1}.get(kind.along)

        def index(at: GridIndex) -> tuple[Any, ...]:
            outer = at.batch if rows > 1 else 0, self.head_block(at) if heads > 1 else 0
            return *outer, *(at.query_block if n == axis else 0 for n in range(2))

        inner = (self.config.query_block if n == axis else size for n, size in enumerate(shape))
        one_buffer = kind.along == "diagonal" and self.config.sheared
        return blocked(x, (None, min(heads, self.config.heads), *inner), index, one_buffer)

    def keys(self) -> Keys:
        k, v = (self.by_keys(self.orient(x), self.config.split) for x in (self.padded.k, self.padded.v))
        ids = self.padded.k_ids
        return Keys(
            k, v, None if ids is None else self._key_side(ids, (None, *ids.shape[1:]), lambda at: (at.batch, 0, 0))
        )

    def key_scratch(self, *lead: int, length: int, sums: bool = False) -> list[Any]:
        """Returns two VMEM buffers, shaped like `length` keys of k and of v, or like the sums of their gradients."""
        orient, dtype = (self.summed, jnp.float32) if sums else (self.oriented, self.padded.k.dtype)
        shapes = (orient(*lead, self.config.kv_heads, length, x.shape[3]) for x in self.padded[1:3])
        return [pltpu.VMEM(shape, dtype) for shape in shapes]

    def stream_scratch(self, backward: bool) -> tuple[Keys, Any] | None:
        """Returns the buffers and semaphores of a pass that streams its keys, or None if it does not."""
        if not self.config.streams:
            return None
        chunk, ids = self.config.block_kv_sizes[0], self.padded.k_ids
        k, v = self.key_scratch(STREAM_SLOTS, length=chunk)
        sums = self.key_scratch(STREAM_SLOTS, length=chunk, sums=True) if backward else []
        id_rows = None if ids is None else pltpu.VMEM((STREAM_SLOTS, ids.shape[1], chunk), jnp.int32)
        return Keys(k, v, id_rows, *sums), pltpu.SemaphoreType.DMA((STREAM_SLOTS,))

    def call(
        self,
        name: str,
        kernel: Callable[..., None],
        inputs: Any,
        outputs: Any,
        scratch: Any,
        ordered: int,
        aliased: int = 0,
    ) -> Any:
        """Runs `kernel(launch, tables, inputs, outputs, scratch)`, each a tree of refs, and returns the outputs' tree.

        The last `ordered` axes of the grid run in order on one core. The last `aliased` outputs start as the last
        inputs.
        """
        trees = (self.plan.tables, inputs, outputs, scratch)
        (tables, ins, outs, temporary), shapes = zip(
            *(jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Blocked)) for tree in trees), strict=True
        )

        def flat_kernel(*refs: Ref) -> None:
            remaining = iter(refs)
            kernel(self, *(shape.unflatten([next(remaining) for _ in range(shape.num_leaves)]) for shape in shapes))

        semantics: Any = ("parallel",) * (4 - ordered) + ("arbitrary",) * ordered
        run = pl.pallas_call(
            flat_kernel,
            out_shape=[x.array for x in outs],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                len(tables), self.grid, [x.block_spec for x in ins], [x.block_spec for x in outs], temporary
            ),
            input_output_aliases={len(tables) + len(ins) - n: len(outs) - n for n in range(1, aliased + 1)},
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=semantics,
                vmem_limit_bytes=self.problem.chip.usable_vmem,
            ),
            interpret=self.problem.interpret,
            name=name,
        )
        with tracing_kernel(self.problem.chip):
            return shapes[2].unflatten(run(*tables, *(x.array for x in ins)))


def blocked(x: Any, shape: tuple[Any, ...], index: Callable[[GridIndex], Any], one_buffer: bool = False) -> Blocked:
    """Cuts an array into blocks of `shape`. A single buffer saves VMEM, but the next block cannot load early."""
    mode = pl.Buffered(1) if one_buffer else None
    return Blocked(x, pl.BlockSpec(shape, lambda *steps: index(GridIndex(*steps[:4])), pipeline_mode=mode))


def pad(x: jax.Array, axis: int, multiple: int, value: float = 0) -> jax.Array:
    if not (missing := -x.shape[axis] % multiple):
        return x
    return jnp.pad(x, [(0, missing * (i == axis)) for i in range(x.ndim)], constant_values=value)


def cleared(x: jax.Array, ids: jax.Array | None) -> jax.Array:
    """Puts zeros in the padded tokens, since a weight of 0 times NaN is NaN."""
    return x if ids is None else jnp.where(ids[:, :1, :, None] < 0, 0, x)


def pad_heads(x: jax.Array, multiple: int) -> jax.Array:
    """Pads the length, and the head size to whole registers. Mosaic has no float16, so that runs as float32."""
    x = x.astype(jnp.float32) if x.dtype == jnp.float16 else x
    return pad(pad(x, 2, multiple), 3, HEAD_MULTIPLE)
