"""What the two passes share outside their kernels: padding, the grid, block specs and the pallas_call itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from megattn.core.operands import Operands
from megattn.formulas.graph import Captured
from megattn.pallas.jax_compat import use_x64
from megattn.pallas.kernel.block_layouts import layout_words
from megattn.pallas.plan.kernel_config import HEAD_MULTIPLE, STREAM_SLOTS, KernelConfig, choose
from megattn.pallas.plan.tables import Plan, make_plan
from megattn.pallas.problem import Problem

Ref = Any  # a Pallas reference inside a kernel


class Queries(NamedTuple):
    """The inputs that are cut into blocks of queries."""

    q: Ref
    ids: Ref  # or None
    words: tuple[Ref, ...]  # of each block layout in the mask
    captured: tuple[Ref, ...]


class Keys(NamedTuple):
    """The arrays that run along the keys. The gradients are float32 sums, which only the backward pass has."""

    k: Ref
    v: Ref
    ids: Ref  # or None
    dk: Ref = None
    dv: Ref = None


class Blocked(NamedTuple):
    """An array or its shape, and how the grid cuts it."""

    array: Any
    block_spec: pl.BlockSpec


@dataclass(frozen=True)
class Launch:
    """One pass over one device's operands.

    The grid is (batch row, owner, turn, block of queries). An owner holds some KV heads and their gradients, and
    takes their query heads in turns, a tile of heads at a time.
    """

    problem: Problem
    config: KernelConfig
    plan: Plan
    padded: Operands

    @classmethod
    def prepare(cls, problem: Problem, operands: Operands, backward: bool) -> Launch:
        config = choose(problem, operands, backward)
        q, k, v, q_ids, k_ids = operands[:5]
        padded = operands._replace(
            q=_pad_heads(q, config.query_block),
            k=_pad_heads(k, config.key_multiple),
            v=_pad_heads(v, config.key_multiple),
        )
        if q_ids is not None and k_ids is not None:
            # Padding gets a different id on each side, so that equality alone decides.
            q_ids = pad(jnp.where(q_ids[:, :1] < 0, -1, q_ids), 2, config.query_block, -1)
            k_ids = pad(jnp.where(k_ids[:, :1] < 0, -2, k_ids), 2, config.key_multiple, -2)
            padded = padded._replace(q_ids=q_ids, k_ids=k_ids)
        return cls(problem, config, make_plan(problem, config, padded), padded)

    @property
    def grid(self) -> tuple[int, int, int, int]:
        (batch, heads, q_len, _), config = self.padded.q.shape, self.config
        kv_head_blocks = self.padded.k.shape[1] // config.kv_heads * config.split
        return batch, kv_head_blocks, heads // (kv_head_blocks * config.heads), q_len // config.query_block

    def orient(self, x: jax.Array) -> jax.Array:
        """Between [..., length, head size] and the order that the kernel uses."""
        return x.mT if self.config.length_last else x

    def oriented(self, *shape: Any) -> tuple[Any, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.config.length_last else shape

    def by_queries(self, x: jax.Array) -> Blocked:
        """An input [B, H, Sq, head size]."""
        x = _pad_heads(x, self.config.query_block)
        return Blocked(self.orient(x), self.query_output(x.shape[3]).block_spec)

    def query_output(self, size: int) -> Blocked:
        config, q_head_blocks = self.config, self.grid[2]
        return Blocked(
            jax.ShapeDtypeStruct(self.oriented(*self.padded.q.shape[:3], size), self.padded.q.dtype),
            pl.BlockSpec(
                self.oriented(None, config.heads, config.query_block, size),
                lambda b, kv_head_block, q_head_block, query_block, *_: self.oriented(
                    b, kv_head_block * q_head_blocks + q_head_block, query_block, 0
                ),
            ),
        )

    def statistic(self, x: jax.Array | None = None) -> Blocked:
        """One float32 per query, [B, H, 1, Sq]: an input, or without `x` an output."""
        (batch, heads, q_len, _), config, q_head_blocks = self.padded.q.shape, self.config, self.grid[2]
        return Blocked(
            jax.ShapeDtypeStruct((batch, heads, 1, q_len), jnp.float32) if x is None else pad(x, 3, config.query_block),
            pl.BlockSpec(
                (None, config.heads, 1, config.query_block),
                lambda b, kv_head_block, q_head_block, query_block, *_: (
                    b,
                    kv_head_block * q_head_blocks + q_head_block,
                    0,
                    query_block,
                ),
            ),
        )

    def by_keys(self, x: Any, shared_by: int) -> Blocked:
        """An oriented array of whole KV heads, each of which serves `shared_by` owners."""
        query_block = (None, self.config.kv_heads, *x.shape[2:])
        return self._key_side(
            x,
            query_block,
            lambda b, kv_head_block, *_: (b, kv_head_block // shared_by if shared_by > 1 else kv_head_block, 0, 0),
        )

    def _key_side(self, x: Any, query_block: tuple[int | None, ...], index: Callable[..., Any]) -> Blocked:
        if self.config.streams:
            return Blocked(x, pl.BlockSpec(memory_space=pl.ANY))
        mode = pl.Buffered(1) if self.config.key_buffers == 1 else None
        return Blocked(x, pl.BlockSpec(query_block, index, pipeline_mode=mode))

    def queries(self) -> Queries:
        def rows(x: jax.Array, per_row: bool) -> Blocked:
            shape = (None, x.shape[1], self.config.query_block)
            return Blocked(
                x,
                pl.BlockSpec(
                    shape, lambda b, kv_head_block, q_head_block, query_block, *_: (b if per_row else 0, 0, query_block)
                ),
            )

        ids = self.padded.q_ids
        words = layout_words(self.problem, self.plan)
        return Queries(
            self.by_queries(self.padded.q),
            None if ids is None else rows(ids, True),
            tuple(rows(x[None], False) for x in words),
            tuple(map(self.captured, self.plan.captured, self.problem.settings.captured)),
        )

    def captured(self, x: Any, kind: Captured) -> Blocked:
        """A captured input or its gradient. Only what runs along the queries is cut into blocks."""
        (rows, heads, *shape), q_head_blocks = x.shape, self.grid[2]
        axis = {"pair": 0, "query": 1}.get(kind.along)

        def index(b: Any, kv_head_block: Any, q_head_block: Any, query_block: Any, *_: Any) -> tuple[Any, ...]:
            outer = b if rows > 1 else 0, kv_head_block * q_head_blocks + q_head_block if heads > 1 else 0
            return *outer, *(query_block if n == axis else 0 for n in range(2))

        inner = (self.config.query_block if n == axis else size for n, size in enumerate(shape))
        mode = pl.Buffered(1) if kind.along == "diagonal" and self.config.sheared else None
        return Blocked(x, pl.BlockSpec((None, min(heads, self.config.heads), *inner), index, pipeline_mode=mode))

    def keys(self) -> Keys:
        k, v = (self.by_keys(self.orient(x), self.config.split) for x in (self.padded.k, self.padded.v))
        ids = self.padded.k_ids
        return Keys(k, v, None if ids is None else self._key_side(ids, (None, *ids.shape[1:]), lambda b, *_: (b, 0, 0)))

    def key_scratch(self, *lead: int, length: int, dtype: Any) -> list[Any]:
        """VMEM shaped like `length` keys of k, and of v."""
        shapes = (self.oriented(*lead, self.config.kv_heads, length, x.shape[3]) for x in self.padded[1:3])
        return [pltpu.VMEM(shape, dtype) for shape in shapes]

    def stream_scratch(self, backward: bool) -> tuple[Keys, Any] | None:
        """The buffers and semaphores of a streamed pass."""
        if not self.config.streams:
            return None
        chunk, ids = self.config.slice_sizes[0], self.padded.k_ids
        k, v = self.key_scratch(STREAM_SLOTS, length=chunk, dtype=self.padded.k.dtype)
        sums = self.key_scratch(STREAM_SLOTS, length=chunk, dtype=jnp.float32) if backward else []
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
        with use_x64(False):  # a TPU's indices are 32 bits wide
            return shapes[2].unflatten(run(*tables, *(x.array for x in ins)))


def pad(x: jax.Array, axis: int, multiple: int, value: float = 0) -> jax.Array:
    if not (missing := -x.shape[axis] % multiple):
        return x
    return jnp.pad(x, [(0, missing * (i == axis)) for i in range(x.ndim)], constant_values=value)


def _pad_heads(x: jax.Array, multiple: int) -> jax.Array:
    """Pads the length, and the head size to whole registers. Mosaic has no float16, so that runs as float32."""
    x = x.astype(jnp.float32) if x.dtype == jnp.float16 else x
    return pad(pad(x, 2, multiple), 3, HEAD_MULTIPLE)
