"""The kernels as one differentiable JAX function."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from megattn.core.operands import Operands, Shape, check_shapes, split_segment_ids
from megattn.core.settings import Settings, check_mask, check_scale, check_softcap, check_tiling
from megattn.core.tiling import Tiling
from megattn.hardware.chips import INTERPRETER, find_chip
from megattn.hardware.environment import offline_tpu
from megattn.masks import Mask
from megattn.masks.by_document import array_ranks, by_document, counts_tokens
from megattn.masks.queries import has_mods
from megattn.masks.selection import Selected, selected_in, with_chosen
from megattn.pallas.jax_compat import older_mosaic_ir
from megattn.pallas.passes import backward, forward
from megattn.pallas.problem import Outputs, Problem, id_words


@offline_tpu
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask | None = None,
    segment_ids: jax.Array | tuple[jax.Array, jax.Array] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    *,
    chip: str | None = None,
    tiling: Tiling | None = None,
    interpret: Any = None,
) -> jax.Array:
    """`megattn.attention` for JAX arrays, on one device. Under a mesh, call it inside `jax.shard_map`.

    Args:
        chip: The TPU to lower for, present or not: "v4", "v5e", "v5p", "v6e" or "tpu7x". The default is the TPU that
            JAX finds, or with none Pallas's interpreter.
        interpret: True, or a `pltpu.InterpretParams`, runs the kernels in the interpreter, laid out as for `chip`.
    """
    check_shapes(q.shape, k.shape, v.shape)
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise TypeError(f"q, k and v must all be bfloat16, float16 or float32, got {q.dtype}, {k.dtype} and {v.dtype}")
    settings = Settings(
        check_mask(mask, q.shape, k.shape),
        check_scale(scale, q.shape[3]),
        check_softcap(softcap),
        tiling=check_tiling(tiling),
    )
    if has_mods(settings.mask):
        raise TypeError(f"{settings.mask} holds a torch function, which only megattn.attention can trace")
    ids = () if segment_ids is None else id_words(*split_segment_ids(segment_ids, q.shape, k.shape))
    if not (q.size and k.size):
        return jnp.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    arrays: list[Any] = [jnp.broadcast_to(x, (q.shape[0], *x.shape[1:])) for x in (q, k, v, *ids)]

    if chip is None and jax.default_backend() == "tpu":
        chip = jax.devices()[0].device_kind
    interpret = chip is None if interpret is None else interpret
    target = INTERPRETER if chip is None else find_chip(chip)
    if not interpret:
        older_mosaic_ir.keep()  # the caller's jax.jit lowers the kernels later, so the switch cannot end with this call
    operands = Operands(*arrays)
    if settings.mask is not None and (parts := selected_in(settings.mask)):
        settings = settings._replace(mask=with_chosen(settings.mask, parts))
        operands = operands._replace(selection=_selection(parts, q.shape, k.shape))
    if ids and settings.mask is not None and counts_tokens(settings.mask):
        q_ids, k_ids = operands.q_ids, operands.k_ids
        mask, added = by_document(settings.mask, q_ids[:, 0], k_ids[:, 0], array_ranks(q_ids, k_ids, jnp), 0)
        captured, kinds = zip(*added, strict=True)
        settings, operands = settings._replace(mask=mask, captured=kinds), operands._replace(captured=captured)
    return _attend(Problem(settings, target, q.shape[1], q.shape[2], k.shape[2], interpret=interpret), operands)


def _selection(parts: list[Selected], q: Shape, k: Shape) -> jax.Array:
    columns = []
    for part in parts:
        if not isinstance(x := part.indices, jax.Array | np.ndarray):
            raise TypeError(f"selected's indices must be a JAX or numpy array here, got {type(x).__name__}")
        part.check_shape(q[0], k[1], q[2])
        columns.append(
            jnp.asarray(part.starts(x if x.dtype == np.int64 else x.astype(np.int32), q[2], k[2]), jnp.int32)
        )
    groups = max(x.shape[1] for x in columns)
    return jnp.concatenate([jnp.broadcast_to(x, (q[0], groups, *x.shape[2:])) for x in columns], 3)


_forward, _backward = (jax.jit(one_pass, static_argnums=0) for one_pass in (forward, backward))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(problem: Problem, operands: Operands) -> jax.Array:
    return _attend_forward(problem, operands)[0]


def _attend_forward(problem: Problem, operands: Operands) -> tuple[jax.Array, tuple[Operands, Outputs]]:
    outputs = _forward(problem, operands)
    return outputs.out, (operands, outputs)


def _attend_backward(problem: Problem, saved: tuple[Operands, Outputs], d_out: jax.Array) -> tuple[Operands]:
    operands, outputs = saved
    gradients = _backward(problem, operands, problem.saved(outputs, d_out))
    return (Operands(*gradients[:3])._replace(captured=(None,) * len(operands.captured)),)


_attend.defvjp(_attend_forward, _attend_backward)
