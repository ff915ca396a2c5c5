"""Evaluates formulas on torch tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megattn.formulas.graph import Captured, Library

# These are slices of the batch rows, heads, queries and keys. Unless a diagonal is read, a tensor may list the queries.
Region = tuple[slice, slice, Any, slice]


def torch_library(device: torch.device, dtype: torch.dtype, integers: torch.dtype = torch.int32) -> Library:
    dtypes = {"bool": torch.bool, "int": integers, "float": dtype}
    on_xla: dict[str, Callable[..., Tensor]] = {
        "exp2": lambda x: torch.exp(x * math.log(2)),  # torch_xla would compute it on the host
        # torch_xla computes >> and << with powers of two, which rounds negative numbers the wrong way.
        "rshift": lambda x, bits: torch.bitwise_right_shift(x, bits).to(x.dtype),
        "lshift": lambda x, bits: torch.bitwise_left_shift(x, bits).to(x.dtype),
    }
    return Library(
        torch,
        cast=lambda x, kind: x.to(dtypes[kind]),
        constant=lambda value, kind: torch.full((1,), value, dtype=dtypes[kind], device=device),
        special={"detach": torch.detach} | (on_xla if device.type == "xla" else {}),
    )


def captured_part(x: Tensor, captured: Captured, region: Region, k_len: int) -> Tensor:
    """Returns the values of a captured input within `region`, as a 4-D tensor that broadcasts against the region."""
    part = x[_index(x, captured, region, k_len)]
    if captured.along != "diagonal":
        return part
    # We lay one copy of the diagonals per query end to end, and read the copies back in rows that are one element
    # longer. Each row then starts one diagonal later than the row before.
    queries, keys, width = region[2].stop - region[2].start, region[3].stop - region[3].start, part.shape[3]
    copies = F.pad(part.expand(-1, -1, queries, -1).flatten(2), (0, queries))
    return copies.unflatten(2, (queries, width + 1))[..., :keys].flip(3)


def add_to_part(total: Tensor, captured: Captured, region: Region, k_len: int, term: Tensor) -> None:
    """Adds `term` into the part of `total` that `region` reads. This is the transpose of `captured_part`.

    `term` must have the region's full shape.
    """
    part = total[_index(total, captured, region, k_len)]
    if captured.along == "diagonal":
        queries, width = term.shape[2], part.shape[3]
        term = F.pad(term.flip(3), (0, queries)).flatten(2)[..., :-queries].unflatten(2, (queries, width))
    part.add_(term.sum_to_size(part.shape))


def _index(x: Tensor, captured: Captured, region: Region, k_len: int) -> tuple[slice, ...]:
    rows, heads, queries, keys = region
    if captured.along == "diagonal":
        keys = slice(queries.start - keys.stop + k_len, queries.stop - keys.start + k_len - 1)
    wanted = zip((rows, heads, queries, keys), x.shape, strict=True)
    return tuple(part if size > 1 else slice(None) for part, size in wanted)
