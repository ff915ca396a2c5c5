"""What a shared prompt saves, beside repeating it for each completion."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megattn import masks
from megattn.bench.cpu import HEAD_DIM, HEADS, KV_HEADS, race
from megattn.bench.jobs import Job, Passes, measure
from megattn.bench.table import Check
from megattn.bench.workloads import Workload
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.settings import Settings
from megattn.core.trees import on_paths
from megattn.functional import attention

PROMPT, COMPLETIONS, EACH = 2048, 16, 256
_SPEEDUPS = {"v5e": 3.0, "v6e": 3.0, "CPU": 2.7}


def tree(prompt: int = PROMPT, count: int = COMPLETIONS, each: int = EACH) -> tuple[Tensor, Tensor]:
    ids = torch.arange(count + 1).repeat_interleave(torch.tensor([prompt] + [each] * count))
    return ids[None], torch.tensor([[-1] + [0] * count])


def job(work: Workload, ids: Tensor, parents: Tensor, chip: str, timed: bool) -> Job:
    x, settings = torch.empty(1, 1, work.length, 1), Settings(work.mask(), work.head_dim**-0.5, work.softcap)
    call = on_paths(Call(settings, Operands(x, x, x, ids, ids)), None, None, (ids, ids), parents)
    passes = Passes(call.settings, tuple(x.numpy() for x in call.operands.captured))
    return Job(work, chip, timed, segment_ids=call.operands.k_ids.numpy(), passes=passes)


def compare(chips: list[str], timed: bool) -> list[Check]:
    (ids, parents), repeated = tree(), Workload(batch=COMPLETIONS, length=PROMPT + EACH)
    shared = replace(repeated, batch=1, length=ids.shape[1])
    shares = {x: measure(job(shared, ids, parents, x, timed)).ms / measure(Job(repeated, x, timed)).ms for x in chips}
    name = f"a prompt of {PROMPT:,} with {COMPLETIONS} completions of {EACH}, over repeating it"
    return [
        Check(
            f"{where}{', timed' * (where == 'CPU')}: {name}", share, "x", 1 / x if (x := _SPEEDUPS.get(where)) else None
        )
        for where, share in (shares | {"CPU": _on_the_cpu(ids, parents)}).items()
    ]


def _on_the_cpu(ids: Tensor, parents: Tensor) -> float:
    """The repeated rows are laid out beforehand, and go to torch's fused kernel."""
    generator, index = torch.Generator().manual_seed(0), torch.arange(ids.shape[1])
    *qkv, cotangent = (
        torch.randn(1, n, len(index), HEAD_DIM, generator=generator) for n in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    paths = torch.cat([index[:PROMPT].expand(COMPLETIONS, -1), index[PROMPT:].view(COMPLETIONS, EACH)], 1)
    *rows, of_rows = (x[0][:, paths].transpose(0, 1).contiguous() for x in (*qkv, cotangent))
    repeated = partial(attention, mask=masks.causal(), backend="blockwise")
    shared = partial(repeated, segment_ids=ids, segment_parents=parents)
    torch.testing.assert_close(shared(*qkv)[0][:, paths].transpose(0, 1), repeated(*rows), atol=1e-4, rtol=1e-4)
    return race([shared], qkv, cotangent, False)[0] / race([repeated], rows, of_rows, False)[0]
