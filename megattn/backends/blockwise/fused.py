"""Hands plain causal or unmasked attention on a CPU to torch's fused kernel, which also keeps memory linear."""

from __future__ import annotations

import torch
from torch.nn.functional import scaled_dot_product_attention

from megattn.backends.derivatives import first_order_only
from megattn.backends.interface import unlisted_feature
from megattn.core.call import Call
from megattn.core.operands import Result
from megattn.core.torch_compat import is_fake, is_transformed
from megattn.masks.bands import Causal

_LARGEST_SCORE = 1024  # Below this, float32 holds lse to within 3e-5.
_SUPPORTS = frozenset({"mask", "shard", "backward", "float64"})  # `is_exact` narrows the masks down further


def is_exact(call: Call) -> bool:
    """Says whether torch would take its fused kernel for this call, and whether that would give the same result."""
    settings, q, v = call.settings, call.q, call.v
    plain = unlisted_feature(call, _SUPPORTS) is None and not is_transformed()
    # torch aligns a causal mask top-left, and scales after masking, so a scale that is not positive gives NaN.
    square = q.shape[2] == settings.placed(q.shape).q_len == v.shape[2]
    same_mask = settings.mask is None or (isinstance(settings.mask, Causal) and square)
    fits = plain and same_mask and settings.scale > 1e-30 and q.is_cpu and q.shape[3] == v.shape[3] and _enabled()
    return fits and (not call.needs_gradient() or _has_small_scores(call))


def _has_small_scores(call: Call) -> bool:
    """torch's backward pass rebuilds the weights from one lse, in which a large score leaves no room for the sum."""
    if torch.compiler.is_compiling() or is_fake(call.q) or not (call.q.numel() and call.k.numel()):
        return False
    longest = [float(torch.linalg.vector_norm(x.detach(), dim=3).max()) for x in (call.q, call.k)]
    return longest[0] * longest[1] * call.settings.scale < _LARGEST_SCORE


def attend(call: Call) -> Result:
    return first_order_only("blockwise", _attend, call)


def _attend(call: Call) -> Result:
    wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (call.q, call.k, call.v))
    q, k, v = (x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format) for x in wide)
    out = scaled_dot_product_attention(
        q, k, v, is_causal=call.settings.mask is not None, scale=call.settings.scale, enable_gqa=True
    )
    return Result(out.to(call.q.dtype), None, None)


@torch.compiler.assume_constant_result
def _enabled() -> bool:
    """Despite its name this switch covers the CPU. With it off, torch would hold every score."""
    return torch.backends.cuda.flash_sdp_enabled()
