"""Modules in the style of minGPT, which write their softmax by hand: `c_attn`, causal attention, `c_proj`."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from megattn import masks
from megattn.functional import attention
from megattn.integrations.references import references
from megattn.layers import projections
from megattn.masks.base import MAX_LENGTH
from megattn.parallel.layout import Layout
from megattn.swap.family import Wanted
from megattn.swap.layer import layer_of
from megattn.swap.registered import ByForward, Forward, with_attend

_HEADS = ("n_head", "n_heads", "num_heads")
_ATTENTION_DROPOUT, _OUTPUT_DROPOUT = ("attn_dropout", "attn_drop"), ("resid_dropout", "resid_drop")
_FIRST_PROBE = 1024  # tokens


class NanoGPT(ByForward):
    def matches(self, module: nn.Module) -> bool:
        """One that calls SDPA keeps its own forward. nanoGPT names it, and has `flash` to say whether it is called."""
        has_parts = all(isinstance(getattr(module, name, None), nn.Module) for name in ("c_attn", "c_proj"))
        return has_parts and (getattr(module, "flash", None) is False or not references(module))

    def forward_for(self, module: nn.Module) -> Forward:
        return functools.partial(with_attend, forward)

    def check(self, label: str, module: Any) -> None:
        """Many models borrow these names and add RoPE, a window or another scale, so the names alone prove nothing."""
        super().check(label, module)
        if fault := _structural_fault(module) or _numerical_fault(module, _probe_length(module)):
            raise ValueError(f"{label} has c_attn and c_proj, but {fault}: {_fix(module)}")

    def apply(self, model: nn.Module, wanted: Wanted) -> None:
        super().apply(model, wanted)
        for module in wanted:
            if (layer := layer_of(module)) is not None:
                length = _probe_length(module)
                layer.probed = math.inf if length == _mask_length(module) else length


def forward(module: Any, attend: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if any(value is not None for value in (*args, *kwargs.values())):
        given = [name for name, value in kwargs.items() if value is not None] or "more positional arguments"
        raise TypeError(f"a swapped {type(module).__name__} takes only its input, got {given}: {_fix(module)}")
    if (layer := layer_of(module)) is not None and x.shape[1] > layer.probed:
        _probe_further(module, x.shape[1])
    heads = _first(module, _HEADS)
    if projections.suits(module.c_attn, x):
        q, k, v = (each.transpose(1, 2) for each in projections.to_heads(module.c_attn, Layout(), x, 1, [heads] * 3))
    else:
        q, k, v = rearrange(module.c_attn(x), "b s (qkv h d) -> qkv b h s d", qkv=3, h=heads).unbind()
    y = projections.from_heads(
        module.c_proj, Layout(), attend(q, k, v, mask=masks.causal(), dropout=_rate(module)).transpose(1, 2)
    )
    output_dropout = _first(module, _OUTPUT_DROPOUT)
    return y if output_dropout is None else output_dropout(y)  # type: ignore[no-any-return]


@torch.compiler.disable(reason="the swap must try a module at this length: call the model once without torch.compile")
def _probe_further(module: nn.Module, length: int) -> None:
    """A module's own pattern may show only on long inputs. The probe's length doubles, so that it is seldom needed."""
    layer, length = layer_of(module), max(min(1 << (length - 1).bit_length(), _limit(module)), length)
    assert layer is not None
    with ThreadPoolExecutor(1) as pool:  # The thread is free of whatever traces this call.
        if fault := pool.submit(_numerical_fault, module, length).result():
            raise ValueError(
                f"on {length} tokens, a {type(module).__name__} cannot be swapped: {fault}; {_fix(module)}"
            )
    layer.probed = math.inf if length == _mask_length(module) else length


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


def _numerical_fault(module: nn.Module, length: int) -> str | None:
    """Runs both forwards on the CPU, with stand-ins for the projections, whose weights may be zero or far away."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        try:
            width, stand_in = _width(module), _stand_in(module)
            x = torch.randn(1, length, width, generator=torch.Generator().manual_seed(0))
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


def _mask_length(module: nn.Module) -> int | None:
    return min((x.shape[-1] for x in _square_buffers(module).values()), default=None)


def _limit(module: nn.Module) -> int:
    """Returns the longest input that the module says it takes. A longer one is probed too, when it comes."""
    sizes = [x for name, x in vars(module).items() if type(x) is int and (name == "block_size" or name[:4] == "max_")]
    return min(_mask_length(module) or MAX_LENGTH, *sizes, MAX_LENGTH)


def _probe_length(module: nn.Module) -> int:
    return min(_FIRST_PROBE, _limit(module))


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
    vars(stand_in).update(training=False, _modules=parts, _buffers=buffers, _megattn=None)
    return stand_in
