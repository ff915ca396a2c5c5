"""Modules in the style of nanoGPT and minGPT: `c_attn`, causal attention, `c_proj`."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from megattn import masks
from megattn.functional import attention
from megattn.layers import direct
from megattn.parallel.layout import Layout
from megattn.swap import _adapters

_HEADS = ("n_head", "n_heads", "num_heads")
_ATTENTION_DROPOUT, _OUTPUT_DROPOUT = ("attn_dropout", "attn_drop"), ("resid_dropout", "resid_drop")
_SHORT_PROBE, _LONGEST_PROBE = 96, 4096


class NanoGPT(_adapters.ByForward):
    def matches(self, module: nn.Module) -> bool:
        return all(isinstance(getattr(module, name, None), nn.Module) for name in ("c_attn", "c_proj"))

    def forward_for(self, module: nn.Module) -> _adapters.Forward:
        return functools.partial(_adapters.with_attend, forward)

    def check(self, label: str, module: Any) -> None:
        """Many models borrow these names and add RoPE, a window or another scale, so the names alone prove nothing."""
        super().check(label, module)
        if fault := _structural_fault(module) or _numerical_fault(module):
            raise ValueError(f"{label} has c_attn and c_proj, but {fault}: {_fix(module)}")


def forward(module: Any, attend: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if any(value is not None for value in (*args, *kwargs.values())):
        given = [name for name, value in kwargs.items() if value is not None] or "more positional arguments"
        raise TypeError(f"a swapped {type(module).__name__} takes only its input, got {given}: {_fix(module)}")
    heads = _first(module, _HEADS)
    if direct.suits(module.c_attn, x):
        q, k, v = (each.transpose(1, 2) for each in direct.to_heads(module.c_attn, Layout(), x, 1, [heads] * 3))
    else:
        q, k, v = rearrange(module.c_attn(x), "b s (qkv h d) -> qkv b h s d", qkv=3, h=heads).unbind()
    y = direct.from_heads(
        module.c_proj, Layout(), attend(q, k, v, mask=masks.causal(), dropout=_rate(module)).transpose(1, 2)
    )
    output_dropout = _first(module, _OUTPUT_DROPOUT)
    return y if output_dropout is None else output_dropout(y)  # type: ignore[no-any-return]


def _fix(module: nn.Module) -> str:
    return f"describe it with megattn.swap.register({type(module).__name__}, forward)"


def _first(module: nn.Module, names: tuple[str, ...]) -> Any:
    for name in names:
        if hasattr(module, name):
            return getattr(module, name)
    return None


def _rate(module: Any) -> float:
    """nanoGPT keeps its rate twice, and reads the plain number when it calls torch's fused attention."""
    dropout, plain = _first(module, _ATTENTION_DROPOUT), getattr(module, "dropout", None)
    if isinstance(plain, float) and (dropout is None or getattr(module, "flash", False)):
        return plain
    return float(getattr(dropout, "p", dropout) or 0.0)


def _structural_fault(module: nn.Module) -> str | None:
    known = ("c_attn", "c_proj", *_ATTENTION_DROPOUT, *_OUTPUT_DROPOUT)
    parts = [name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))]
    if others := [name for name in parts if name not in known]:
        return f"also {', '.join(others)}"
    if not isinstance(_first(module, _HEADS), int):
        return f"none of {', '.join(_HEADS)}"
    _, _, *rest = inspect.signature(type(module).forward).parameters.values()
    if required := [p.name for p in rest if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]:
        return f"its forward also needs {', '.join(required)}"
    for name, mask in _square_buffers(module).items():
        if not mask.is_meta and not any(_is_triangle(x) for x in (mask.cpu() != 0, mask.cpu() == 0)):
            return f"its buffer {name} is no causal mask"
    return None


def _square_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in module.named_buffers(recurse=False) if x.dim() > 1 and x.shape[-1] == x.shape[-2]}


def _is_triangle(x: Tensor) -> bool:
    return torch.equal(x, torch.ones_like(x).tril())


def _numerical_fault(module: nn.Module) -> str | None:
    """Runs both forwards on the CPU, with stand-ins for the projections, whose weights may be zero or far away."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        try:
            width, stand_in = _width(module), _stand_in(module)
            x = torch.randn(1, _probe_length(module, width), width, generator=torch.Generator().manual_seed(0))
            want = type(module).forward(stand_in, x)
        except Exception as error:  # the user's code, which can fail in any way
            return f"a trial of its forward on [batch, length, width] failed ({error!r})"
        got = forward(stand_in, lambda q, k, v, mask, dropout: attention(q, k, v, mask, backend="blockwise"), x)
    if not isinstance(want, Tensor) or want.shape != got.shape:
        return "its forward does not return one tensor shaped like its input"
    return None if torch.allclose(got, want.to(got.dtype), atol=1e-3) else "it computes more than causal attention"


def _width(module: Any) -> int:
    sizes: Any = getattr(module.c_attn, "in_features", None), getattr(module.c_attn, "out_features", None)
    width, qkv = sorted(module.c_attn.weight.shape) if None in sizes else sizes
    if qkv != 3 * width:
        raise ValueError(f"c_attn maps {width} features to {qkv}, not to three times as many")
    return int(width)


def _probe_length(module: nn.Module, width: int) -> int:
    """Long enough to cross a window whose size the module keeps, and no longer than its mask."""
    sizes = {name: value for name, value in vars(module).items() if type(value) is int}
    windows = [size + 8 for name, size in sizes.items() if size != width or "win" in name]
    limits = [x.shape[-1] for x in _square_buffers(module).values()]
    limits += [size for name, size in sizes.items() if name == "block_size" or name.startswith("max_")]
    return min(max([_SHORT_PROBE, *windows]), _LONGEST_PROBE, *limits)


def _stand_in(module: nn.Module) -> nn.Module:
    def on_cpu(x: Tensor | None) -> Tensor | None:
        return x if x is None else torch.ones(x.shape).tril() if x.is_meta else x.cpu()

    parts: dict[str, Any] = {
        name: copy.deepcopy(part).eval() for name, part in module.named_children() if "drop" in name
    }
    parts["c_attn"] = lambda x: torch.cat([4 * x, x.roll(1, -1), x.roll(2, -1)], -1)
    parts["c_proj"] = lambda y: y.flip(-1)
    buffers = {name: on_cpu(x) for name, x in module.named_buffers(recurse=False)}
    stand_in = copy.copy(module)
    vars(stand_in).update(training=False, _modules=parts, _buffers=buffers)
    return stand_in
