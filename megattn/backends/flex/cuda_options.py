"""Overrides Inductor's choice of a CUDA kernel and of its blocks, where that choice would fail."""

from __future__ import annotations

from torch import Tensor

MOST_ROW_BYTES = 2048  # Beyond this, even the smallest blocks overflow an H100's shared memory.
_TUNED_HEAD_SIZES = (64, 128, 256)  # Inductor gives all other sizes one default, which suits only small heads.
_BLOCK_BYTES = 32 << 10
_LEAST_BLOCK = 16
_DECODING_ROWS = 128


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
