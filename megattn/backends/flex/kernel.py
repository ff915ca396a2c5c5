"""Calls FlexAttention, compiled once for each configuration."""

from __future__ import annotations

import functools
import hashlib
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from megattn.backends.derivatives import first_order_only
from megattn.backends.flex import limits, tiles
from megattn.backends.flex import mods as _mods
from megattn.backends.flex.mods import Shift, Stage
from megattn.core import torch_compat
from megattn.core.call import Call
from megattn.core.operands import Result
from megattn.core.schedule import CACHE_SIZE
from megattn.core.serialization import deserialize, serialize

_LEAST_HEAD_SIZE = 16  # of Triton's matrix product
# With narrower heads on AVX2, the CPU's kernel writes past its scores if the keys number 8 more than a multiple of 16.
_LEAST_ON_CPU = 24
_MOST_VARIANTS = 64  # of one configuration: dtypes, head counts, strides, and lengths of one tile or several
_TRACEABLE = types.ModuleType("megattn_flex_mods")
_serial = itertools.count()


def attend(call: Call) -> Result:
    return first_order_only("flex", _attend, call)


def _attend(call: Call) -> Result:
    settings, tables = call.settings, tiles.tables(call)
    may_be_large = settings.score_mod is not None or (call.q.dtype == torch.float32 and settings.softcap is None)
    if not may_be_large or not (settings.needs_lse or call.needs_gradient()):
        return _run(call, tables, "only", {})
    with torch.no_grad():  # Only lse is wanted, so the values can be as narrow as the kernel allows.
        narrow = call.v[..., :_LEAST_HEAD_SIZE].contiguous()
        first = call.with_operands(v=narrow, captured=tuple([x.detach() for x in call.operands.captured]))
        shift = Shift.from_first_run(
            _run(first.with_settings(needs_lse=True, needs_max=False), tables, "first", {}).lse
        )
    return shift.undo(_run(call, tables, "second", {"amount": shift.amount, "factor": shift.factor}))


def _run(call: Call, tables: list[Tensor], stage: Stage, more: dict[str, Tensor]) -> Result:
    settings, device_type = call.settings, call.q.device.type
    fused = device_type != "cpu" or (_cpu_has_kernel() and not (settings.needs_lse or call.needs_gradient()))
    form, operands = _mods.operands_of(call, tables[tiles.LISTS :])
    form, options = (
        form._replace(stage=stage),
        (settings.scale, settings.needs_lse, settings.needs_max, form.reads_pairs()),
    )
    arguments: tuple[Any, ...] = *_prepared(call, fused), tables[: tiles.LISTS], {**operands, **more}
    if torch.compiler.is_compiling():
        out, lse, row_max = _flex(getattr(_TRACEABLE, _made_traceable(serialize(form))), *options, *arguments)
    else:
        with torch_compat.recompile_limit(_MOST_VARIANTS):
            out, lse, row_max = _compiled(form, options, fused)(*arguments)
    return Result(out[..., : call.v.shape[3]].to(call.q.dtype), lse, None if row_max is None else row_max.detach())


def _prepared(call: Call, fused: bool) -> list[Tensor]:
    """Returns q, k and v as the kernel needs them. Unfused, they become float32, or the scores would be rounded."""
    tensors = [call.q, call.k, call.v] if fused else [x.float() for x in (call.q, call.k, call.v)]
    least = _LEAST_ON_CPU if fused and call.q.is_cpu else _LEAST_HEAD_SIZE
    tensors = [F.pad(x, (0, least - x.shape[3])) if x.shape[3] < least else x for x in tensors]
    q, k, v = (x if torch.is_grad_enabled() else x.detach() for x in tensors)
    # The CPU's kernel refuses one tensor in two roles.
    return [q, k.clone() if k is q else k, v.clone() if v is q or v is k else v]


def _flex(
    mods: _mods.Mods,
    scale: float,
    needs_lse: bool,
    needs_max: bool,
    reads_pairs: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lists: list[Any],
    operands: dict[str, Tensor],
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return mods.mask(b, h, q_idx, kv_idx, operands)

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return mods.score(score, b, h, q_idx, kv_idx, operands)

    layout: list[Any] = [(q.shape[2], k.shape[2]), *lists, (tiles.TILE, tiles.TILE), mask_mod]
    wanted = flex.AuxRequest(lse=needs_lse, max_scores=needs_max)
    options: Any = limits.kernel_options(q, k, v, reads_pairs) if _is_on_cuda(q) else None
    blocks = flex.BlockMask(*layout)
    result: Any = flex.flex_attention(
        q, k, v, score_mod, blocks, scale, True, kernel_options=options, return_aux=wanted
    )
    return result[0], result[1].lse, result[1].max_scores


def _is_on_cuda(x: Tensor) -> bool:
    return x.is_cuda


@torch.compiler.assume_constant_result
def _made_traceable(form: str) -> str:
    """Stores the mods as an attribute of a module, and returns its name.

    A caller's torch.compile can follow a function that it finds as an attribute, but not one that it is given as a
    constant.
    """
    name = "mods_" + hashlib.sha256(form.encode()).hexdigest()
    if not hasattr(_TRACEABLE, name):
        setattr(_TRACEABLE, name, _mods.recorded(deserialize(form)))
    return name


@functools.lru_cache(CACHE_SIZE)
def _compiled(form: _mods.Form, options: tuple[float, bool, bool, bool], fused: bool) -> Callable[..., Any]:
    """torch.compile keeps its variants, and counts them, by code object. So each configuration gets its own."""
    mods = _mods.recorded(form)

    def run(*arguments: Any) -> Any:
        return _flex(mods, *options, *arguments)

    code = run.__code__.replace(co_name=f"flex_{next(_serial)}")
    own = types.FunctionType(code, run.__globals__, closure=run.__closure__)
    return torch.compile(own, fullgraph=True, backend="inductor" if fused else "eager")


@torch.compiler.assume_constant_result
def _cpu_has_kernel() -> bool:
    return sys.platform != "darwin" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
