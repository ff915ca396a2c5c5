"""Puts formulas in place of a call's mods, both in eager mode and under torch.compile."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megattn.core import torch_compat
from megattn.core.call import Call
from megattn.formulas.graph import Captured, Formula
from megattn.formulas.tracing.binding import Binding, fitted
from megattn.formulas.tracing.grid import nan_unless
from megattn.formulas.tracing.tape import Playback, Tape, fetched, stored
from megattn.masks.queries import mods_in, with_traced_mods

_FOUND = types.ModuleType("megattn_traced_mods")  # torch.compile can follow an object that it finds as an attribute
_latest = threading.local()


class _Formulas(NamedTuple):
    mask_mods: tuple[tuple[Formula, bool], ...]  # in the order of `mods_in`
    score_mod: Formula | None
    captured: tuple[Captured, ...]
    has_checks: bool  # whether the device has to check some captured value


def with_mods(call: Call, score_mod: Any) -> Call:
    """Returns the call with a formula in place of each mod, and with the tensors that those formulas read."""
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function (score, b, h, q_idx, kv_idx), got {type(score_mod).__name__}")
    if not (call.q.numel() and call.k.numel()):
        return call
    if torch.compiler.is_dynamo_compiling():
        try:
            return _inside_the_graph(call, score_mod)
        except Exception:  # The mod needs the real tracer, which will also name any fault in it.
            pass
    return _outside_the_graph(call, score_mod)


@torch.compiler.disable(
    reason="this mod cannot be traced inside a graph: run it without torch.compile to see any error"
)
def _outside_the_graph(call: Call, score_mod: Any) -> Call:
    return _with_formulas(call, *_trace(_sizes(call), call.q, mods_in(call.settings.mask), score_mod))


def _inside_the_graph(call: Call, score_mod: Any) -> Call:
    tensors: list[Tensor] = []
    sizes, device, dtype = _sizes(call), call.q.device, torch.promote_types(call.q.dtype, torch.float32)
    mask_tapes = tuple([Tape(4, tensors, device, dtype).record(mod) for mod in mods_in(call.settings.mask)])
    score_tape = None if score_mod is None else Tape(5, tensors, device, dtype).record(fitted(score_mod, sizes))
    results = _play(stored((mask_tapes, score_tape)), sizes, torch.empty((), device=device, dtype=dtype), tensors)
    name = _latest_formulas()
    if not name:
        return _outside_the_graph(call, score_mod)  # this graph break also discards the failed `_play`
    formulas = getattr(_FOUND, name)
    return _with_formulas(call, formulas, results[1:], results[0] if formulas.has_checks else None)


@torch.compiler.allow_in_graph
def _play(key: str, sizes: Sequence[int], like: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """Returns whether the checks on captured values passed, and then the captured inputs.

    torch.compile runs this at once on fake tensors, to learn the results' shapes. That run leaves the formulas behind.
    """
    mask_tapes, score_tape = fetched(key)
    mask_mods = [Playback(tape, tensors) for tape in mask_tapes]
    try:
        _latest.formulas, captured, passed = _trace(
            sizes, like, mask_mods, score_tape and Playback(score_tape, tensors)
        )
    except (ValueError, TypeError, AttributeError):
        if not torch_compat.is_fake(like):
            raise
        _latest.formulas, captured, passed = None, [], None
    return [like.new_ones((), dtype=torch.bool) if passed is None else passed, *captured]


@torch.compiler.assume_constant_result
def _latest_formulas() -> str:
    """Returns the attribute of `_FOUND` that holds what `_play` just found, or "" if it failed."""
    if _latest.formulas is None:
        return ""
    name = "formulas_" + stored(_latest.formulas)
    vars(_FOUND).setdefault(name, _latest.formulas)
    return name


def _sizes(call: Call) -> tuple[int, ...]:
    return *call.q.shape[:3], call.k.shape[2]


def _trace(
    sizes: Sequence[int], like: Tensor, mask_mods: Sequence[Callable[..., Any]], score_mod: Any
) -> tuple[_Formulas, Sequence[Tensor], Tensor | None]:
    dtype = torch.promote_types(like.dtype, torch.float32)
    binding = Binding(sizes, like.device, dtype, trains_all=torch_compat.is_transformed())
    masks = tuple(map(binding.mask_mod, mask_mods))
    score = None if score_mod is None else binding.score_mod(score_mod)
    passed = binding.checks.passed
    return _Formulas(masks, score, tuple(binding.captured), passed is not None), binding.tensors, passed


def _with_formulas(call: Call, formulas: _Formulas, captured: Sequence[Tensor], passed: Tensor | None) -> Call:
    mask, remaining = call.settings.mask, list(formulas.mask_mods)
    if mask is not None and remaining:
        mask = with_traced_mods(mask, lambda _: remaining.pop(0))
    call = call.with_settings(mask=mask, score_mod=formulas.score_mod, captured=formulas.captured)
    return call.with_operands(v=nan_unless(passed, call.v), captured=tuple(captured))
