"""What FlexAttention cannot do on each kind of device, and the options that keep its CUDA kernels within limits."""

from __future__ import annotations

import functools

import torch
from packaging.version import Version
from torch import Tensor

from megattn.backends.interface import TRANSFORMS
from megattn.common.imports import installed
from megattn.core.call import Call
from megattn.core.schedule import CACHE_SIZE
from megattn.core.serialization import deserialize, serialize
from megattn.core.settings import Settings
from megattn.core.torch_compat import is_transformed
from megattn.formulas.graph import Formula
from megattn.masks.bands import Causal, Chunked, Prefix, Window
from megattn.masks.base import Both, Either
from megattn.masks.heads import PerHead
from megattn.masks.mask_mod import Traced
from megattn.masks.queries import formulas_in, parts

MOST_ROW_BYTES = 2048  # Beyond this, even the smallest blocks overflow an H100's shared memory.
_TUNED_HEAD_SIZES = (64, 128, 256)  # Inductor gives all other sizes one default, which suits only small heads.
_BLOCK_BYTES = 32 << 10
_LEAST_BLOCK = 16
_DECODING_ROWS = 128
# torch's Metal lowering has few operators and computes them all in float32, which holds integers up to 2**24.
_METAL_INTEGERS = 1 << 24
_METAL_MASKS = (Causal, Window, Chunked, Prefix, Both, Either, PerHead, Traced)
_METAL_OPERATIONS = {
    "bool": {"lt", "le", "eq", "ne", "and_", "or_"},
    "int": {"batch", "head", "query", "key", "constant", "add", "sub", "neg", "abs", "mod", "minimum", "maximum"},
    "float": {"score", "captured", "constant", "cast", "where", "add", "sub", "mul", "truediv", "neg", "abs"}
    | {"minimum", "maximum", "exp", "exp2", "log", "sqrt", "tanh", "sin", "cos"},
}


def row_bytes(q: Tensor, v: Tensor) -> int:
    """Returns the size of one token's head in the kernel, which pads it to a power of two."""
    size = 1
    while size < max(q.shape[3], v.shape[3]):
        size *= 2
    return size * q.dtype.itemsize


def kernel_options(q: Tensor, k: Tensor, v: Tensor, reads_pairs: bool) -> dict[str, int | bool]:
    """If a mod reads a value for each pair, every stage of the pipeline would hold a whole tile of those."""
    return _blocks(q, k, v) | ({"fwd_num_stages": 1, "bwd_num_stages": 1} if reads_pairs else {})


def _blocks(q: Tensor, k: Tensor, v: Tensor) -> dict[str, int | bool]:
    if row_bytes(q, v) >= 512 and not (q.shape[3] in _TUNED_HEAD_SIZES and v.shape[3] <= q.shape[3]):
        rows = _BLOCK_BYTES // row_bytes(q, v)
        half = max(rows // 2, _LEAST_BLOCK)
        forward = {"fwd_BLOCK_M": rows, "fwd_BLOCK_N": half, "fwd_num_stages": 2 if rows > _LEAST_BLOCK else 1}
        backward = {f"bwd_BLOCK_{name}": half for name in ("M1", "N1", "M2", "N2")}
        return {"FORCE_USE_FLEX_ATTENTION": True, **forward, **backward, "bwd_num_stages": 1}
    # The decoding kernel holds a group's queries in one block, and Inductor picks it even if they exceed a tile.
    if q.shape[2] < _DECODING_ROWS and q.shape[2] * (q.shape[1] // k.shape[1]) > _DECODING_ROWS:
        return {"FORCE_USE_FLEX_ATTENTION": True}
    return {}


def unsupported(call: Call, device_type: str) -> str | None:
    """Returns what FlexAttention lacks for this call on such a device, or None if it can take the call."""
    settings = call.settings
    if (missing := _missing_kernel(device_type)) is not None:
        return missing
    if is_transformed():
        return TRANSFORMS
    if device_type == "cuda":
        fits = row_bytes(call.q, call.v) <= MOST_ROW_BYTES
        return None if fits else "room in shared memory for heads of this size"
    if settings.needs_max:
        return f"row maxima on {device_type}"
    if call.needs_gradient() and _is_torch_2_13():
        return f"backward pass on {device_type}"
    return _unsupported_on_metal(call) if device_type == "mps" else None


@torch.compiler.assume_constant_result
def _missing_kernel(device_type: str) -> str | None:
    if device_type == "cuda":
        return _missing_on_cuda()
    if device_type == "mps":
        return None if _is_torch_2_13() else "kernel for mps before torch 2.13"
    return None if device_type == "cpu" else f"kernel for {device_type}"


@functools.cache
def _missing_on_cuda() -> str | None:
    if not installed("triton"):
        return "kernel for cuda without Triton"
    return None if _capability() >= (8, 0) else "kernel for a GPU below compute capability 8.0"


def _capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability()


@torch.compiler.assume_constant_result
def _is_torch_2_13() -> bool:
    """Says whether torch is 2.13 or newer. That release brought the Metal kernel, and refuses gradients on the CPU."""
    return Version(torch.__version__).release >= (2, 13)


def _unsupported_on_metal(call: Call) -> str | None:
    if call.settings.needs_lse:
        return "lse, which sinks need too, on mps"
    if call.q.shape[0] > 1 and 0 in (call.k.stride(0), call.v.stride(0)):
        return "batch broadcast on mps"
    if max(call.q.shape[2], call.k.shape[2]) > _METAL_INTEGERS // 2:
        return "exact positions at this length on mps"
    if any(x.shape[2] * x.shape[3] > 1 for x in call.operands.captured):
        return "captured tensors that vary along the tokens on mps"  # each new length would be compiled again
    return _missing_in_metal(serialize(call.settings))


@torch.compiler.assume_constant_result
def _missing_in_metal(settings: str) -> str | None:
    return _unlowered(deserialize(settings))


@functools.lru_cache(CACHE_SIZE)
def _unlowered(settings: Settings) -> str | None:
    for part in parts(settings.mask):
        if not isinstance(part, _METAL_MASKS):
            return f"mask {part} on mps"
    formulas: list[Formula | None] = [settings.score_mod, *formulas_in(settings.mask)]
    for node in (node for formula in formulas if formula is not None for node in formula.nodes):
        if node.op not in _METAL_OPERATIONS[node.kind]:
            return f"{node.kind} operation {node.op!r} in a mod on mps"
        if node.op == "constant" and node.kind == "int" and abs(node.value) > _METAL_INTEGERS // 4:
            return f"exact integer {node.value} in a mod on mps"
    return None
