"""Measures what a mean loss hides: the loss by position, retrieval by depth and length, speed and the cache's size."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megattn.common.tables import markdown
from megattn.data.retrieval import DEPTHS, Haystacks
from megattn.data.rows import NO_TARGET, Batch, Rows
from megattn.models.base import Model
from megattn.models.gpt import GPT
from megattn.training.objectives import Objective
from megattn.training.runtimes.base import Runtime
from megattn.training.step import microbatches_of


class Profile(NamedTuple):
    loss: float
    by_position: dict[str, float]  # by the range of positions in a document
    retrieval: dict[int, list[float]]  # for each length and depth, the share of the numbers that were recalled
    tokens_per_second: float  # of reading the longest row, without the output head
    cache_bytes: int | None  # for that row. A class of transformers runs without a cache.


@torch.no_grad()
def profile(model: Model, rows: Rows, count: int, tests: Mapping[int, Haystacks], runtime: Runtime) -> Profile:
    """Measures the loss on the first `count` rows. A number is recalled if the model gives it over half the chance."""
    model.eval()
    edges = [0, *(1 << n for n in range(4, max((rows.length - 1).bit_length(), 4))), rows.length]
    sums = np.zeros((2, len(edges) - 1))
    for batch in microbatches_of(rows, count, runtime):
        groups = np.where(batch.targets == NO_TARGET, -1, np.searchsorted(edges, batch.position_ids, "right") - 1)
        sums += _sums(model, batch, groups, len(edges) - 1, runtime)
    by_position = {f"{a}-{b - 1}": x / n for a, b, x, n in zip(edges, edges[1:], *sums, strict=False) if n}

    retrieval, size = {}, runtime.row_shards
    for length, (batch, needles) in tests.items():
        groups = np.where(needles < 0, -1, needles + len(DEPTHS) * (np.arange(len(needles)) % size)[:, None])
        parts = (slice(first, first + size) for first in range(0, len(needles), size))
        losses = [
            _sums(model, Batch(*(x[own] for x in batch)), groups[own], size * len(DEPTHS), runtime)[0] for own in parts
        ]
        retrieval[length] = (np.reshape(losses, (-1, len(DEPTHS))) < math.log(2)).mean(0).tolist()

    longest = max(tests)
    inputs, _, *ids = (runtime.place_rows(x[:size]) for x in tests[longest].batch)
    times = []
    with runtime.autocast():
        for _ in range(2):  # A lazy device compiles in the first.
            start = time.perf_counter()
            model(inputs, *ids, finish=lambda x, _: runtime.own_tokens(x).sum()).item()
            times.append(time.perf_counter() - start)
        cache = sum(x.nbytes for x in model.new_caches(size, longest)) // size if isinstance(model, GPT) else None
    return Profile(sums[0].sum() / sums[1].sum(), by_position, retrieval, size * longest / min(times), cache)


def _sums(model: Model, batch: Batch[np.ndarray], groups: np.ndarray, count: int, runtime: Runtime) -> np.ndarray:
    """Returns the summed loss and the number of targets of each group."""
    objective, (inputs, targets, *ids) = Objective(runtime), map(runtime.place_rows, batch)
    wanted, own = (objective.cut(model, x) for x in (targets, runtime.place_rows(groups.astype(np.int32))))

    def of_chunk(number: int, logits: Tensor) -> Tensor:
        is_in = runtime.own_tokens(own[number])[..., None] == torch.arange(count, device=runtime.device)
        losses = runtime.token_losses(logits, wanted[number])[..., None]
        return torch.stack([torch.where(is_in, losses, 0).sum((0, 1)), is_in.float().sum((0, 1))])

    with runtime.autocast():
        total = runtime.total(model(inputs, *ids, finish=functools.partial(objective.in_chunks, model, of_chunk)))
    return total.cpu().double().numpy()


def report(profiles: Mapping[str, Profile]) -> str:
    def rows(each: Profile) -> Iterator[tuple[str, str]]:
        yield "Loss", f"{each.loss:.4f}"
        yield from ((f"  at positions {name}", f"{x:.4f}") for name, x in each.by_position.items())
        for length, shares in each.retrieval.items():
            yield f"Retrieval from {length:,} tokens", f"{np.mean(shares):.0%}"
            yield "  by depth, from the start", " ".join(f"{x:.0%}" for x in shares)
        yield f"Tokens/s in reading {max(each.retrieval):,}, timed", f"{each.tokens_per_second:,.0f}"
        yield "Cache for those, in MiB", "-" if each.cache_bytes is None else f"{each.cache_bytes / 2**20:,.1f}"

    columns = zip(*map(rows, profiles.values()), strict=True)
    return markdown([["", *profiles], *([cells[0][0], *(x for _, x in cells)] for cells in columns)])


def draw(profiles: Mapping[str, Profile], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * (1 + len(profiles)), 4), layout="constrained")
    losses, *grids = figure.subplots(1, 1 + len(profiles))
    for axes, (name, each) in zip(grids, profiles.items(), strict=True):
        losses.plot(list(each.by_position), list(each.by_position.values()), "o-", label=name)
        shares = np.array(list(each.retrieval.values())).T
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, column), x in np.ndenumerate(shares):
            axes.text(column, row, f"{x:.0%}", ha="center", va="center", color="white" if x > 0.6 else "black")
        axes.set_xticks(range(len(each.retrieval)), map(str, each.retrieval))
        axes.set_yticks(range(len(DEPTHS)), (f"{depth:.0%}" for depth in DEPTHS))
        axes.set(title=f"Retrieval: {name}", xlabel="tokens", ylabel="depth, from the start")
    losses.set(title="Loss by position", xlabel="position in the document", ylabel="nats per token")
    losses.tick_params("x", rotation=45)
    losses.legend()
    figure.savefig(path, dpi=110)
