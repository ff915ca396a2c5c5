"""Finds the layers that can take an override at the least cost, by measuring the model on the user's own batches."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from megattn.masks.base import whole_number
from megattn.swap.api import arguments_in, evaluating, planned
from megattn.swap.family import Plan, is_library_model, parameters_of, reached_by_ids, tensors_in
from megattn.swap.layer import KEEP_THE_RESULT, changes_the_result, merged_overrides
from megattn.swap.plan import Layers, Site, apply_overrides, apply_plan, choose_sites
from megattn.swap.replay import Replay

_TOKENS_KEPT = 256  # of each prediction of the unchanged model. All other tokens count as one.


class Cost(NamedTuple):
    """What a change does to the model's predictions, in nats for each token."""

    divergence: float  # KL from the unchanged model. For outputs other than logits, the relative squared error.
    added_loss: float  # on the next token. It is NaN for a model that predicts none.


@dataclass(frozen=True)
class LayerChoice:
    layers: list[Any]  # as `swap_attention` takes them
    cost: Cost  # of changing all of those
    alone: dict[Any, Cost]  # of changing each candidate alone

    def __str__(self) -> str:
        lines = [
            f"{n!s:>3}  divergence {x.divergence:.4f}, loss {x.added_loss:+.4f}{', chosen' * (n in self.layers)}"
            for n, x in self.alone.items()
        ]
        together = f"divergence {self.cost.divergence:.4f}, loss {self.cost.added_loss:+.4f}"
        return "\n".join([*lines, f"The {len(self.layers)} chosen layers together: {together}"])


def choose_layers(
    model: nn.Module,
    batches: Sequence[Any],
    count: int | None = None,
    *,
    max_loss: float | None = None,
    layers: Layers = None,
    probes: Sequence[Any] = (),
    progress: bool = True,
    **overrides: Any,
) -> LayerChoice:
    """Chooses the layers to give these overrides to. The model is left as it was.

    Each round takes most of the cheapest layers that are still needed, and measures their rivals again beside them.

    Args:
        batches: Each is what `swap_attention` takes as `check`, or has `segment_ids` too. With `labels`, only the
            predictions of labelled tokens count.
        count: How many layers to choose.
        max_loss: In place of `count`, chooses as many as add at most this loss on the batches.
        layers: The candidates. None is every layer.
        probes: More batches, such as tests of retrieval. Their divergence is added to rank the layers.
    """
    if not isinstance(batches, list | tuple) or not batches:
        raise TypeError(f"batches must be a list of one or more batches, got {type(batches).__name__}")
    if (count is None) == (max_loss is None):
        raise ValueError(f"count is {count} and max_loss is {max_loss}: give one of the two")
    if not changes_the_result(merged_overrides({}, overrides)):
        raise ValueError("no override changes the result: give one such as mask=megattn.masks.window(63)")
    sites, before, after = planned(model, layers, overrides)
    candidates = [x for x in choose_sites(sites, layers) if layers is not None or x.module in reached_by_ids(model)]
    if count is not None and whole_number("count", count, 1) > len(candidates):
        raise ValueError(f"count is {count}, but only {len(candidates)} layers can be chosen")
    neutral = {name: x for name, x in overrides.items() if name in KEEP_THE_RESULT}
    unchanged: Plan = {name: merged_overrides(before.get(name, {}), neutral if name in after else {}) for name in after}

    with evaluating(model), tqdm(desc="Trying layers", total=0, unit="run", disable=not progress) as bar:
        try:
            apply_plan(model, sites, unchanged)
            trials = _Trials(model, sites, unchanged, after, [*batches, *probes], len(batches), bar)
            chosen, cost, alone = _search(trials, candidates, count, max_loss)
        finally:
            apply_plan(model, sites, before)
    is_numbered = all(x.number is not None and choose_sites(sites, x.number) == [x] for x in candidates)
    labels = {x.name: x.number if is_numbered else x.name for x in candidates}
    costs = {labels[x.name]: each.cost for x, each in zip(candidates, alone, strict=True)}
    return LayerChoice([labels[x.name] for x in candidates if x in chosen], cost, costs)


class _Result(NamedTuple):
    rank: float  # the divergence, with that on the probes
    cost: Cost


def _search(
    trials: _Trials, candidates: list[Site], count: int | None, max_loss: float | None
) -> tuple[list[Site], Cost, list[_Result]]:
    chosen, rivals = list[Site](), candidates
    now, *alone = trials.measure(chosen, rivals)
    if max_loss is not None and not (least := min(x.cost.added_loss for x in alone)) <= max_loss:
        fix = "it predicts no next token, so give a count" if math.isnan(least) else f"the cheapest adds {least:.2g}"
        raise ValueError(f"no layer can be changed within max_loss {max_loss}: {fix}")
    found, spare = alone, list[Site]()
    while True:
        order = sorted(range(len(rivals)), key=lambda n: found[n].rank)
        if max_loss is None:
            needed = (count or 0) - len(chosen)
        else:  # The first round's costs do not add up exactly, so each later one looks at what is really left.
            order = [n for n in order if found[n].cost.added_loss <= max_loss]
            added = np.cumsum([max(found[n].cost.added_loss - now.cost.added_loss, 0) for n in order])
            needed = int((added <= max_loss - now.cost.added_loss).sum())
        if not needed:
            return chosen, now.cost, alone
        taken, queue = max(2 * needed // 3, 1), [rivals[n] for n in order] + spare
        if max_loss is None and needed == len(queue):
            taken = needed
        while True:
            width = 2 * (needed - taken) + (max_loss is not None or needed > taken)
            then, *rest = trials.measure(chosen + queue[:taken], queue[taken : taken + width])
            if max_loss is None or then.cost.added_loss <= max_loss or taken == 1:
                break
            taken //= 2
        chosen, rivals, spare = chosen + queue[:taken], queue[taken : taken + width], queue[taken + width :]
        now, found = then, rest


class _Trials:
    def __init__(
        self,
        model: nn.Module,
        sites: list[Site],
        unchanged: Plan,
        changed: Plan,
        batches: list[Any],
        own: int,
        bar: Any,
    ) -> None:
        """The batches after the first `own` are probes."""
        self._model, self._sites, self._unchanged, self._changed = model, sites, unchanged, changed
        self._batches, self._own, self._bar = batches, own, bar
        self._replay = Replay(model, [site.module for site in sites])
        self._references: list[_Reference] = []

    def measure(self, chosen: list[Site], rivals: list[Site]) -> list[_Result]:
        """Returns the result of changing the chosen layers, and then of changing each rival too."""
        self._bar.total += len(self._batches) * (1 + len(rivals))
        sums = np.zeros((len(self._batches), 1 + len(rivals), 3))
        for number, batch in enumerate(self._batches):
            run = functools.partial(self._run, batch)
            for place, rival in enumerate([None, *rivals]):
                names = [site.name for site in (chosen if rival is None else [*chosen, rival])]
                apply_overrides(self._model, self._sites, self._unchanged | {x: self._changed[x] for x in names})
                output = self._replay.record(run) if rival is None else self._replay.start_at(rival.module, run)
                if number == len(self._references):
                    if not number:
                        self._replay.verify(run, output)
                    self._references.append(_Reference(self._model, batch, output))
                sums[number, place] = self._references[number].compare(output)
                self._bar.update()
        texts, probes = sums[: self._own].sum(0), sums[self._own :].sum(0)
        if not (texts[:, 2].all() and np.isfinite(sums[..., 0]).all()):
            raise ValueError("the batches give no finite output to compare: check their padding, labels and dtype")
        pairs = zip((texts[:, :2] / texts[:, 2:]).tolist(), probes[:, 0] / probes[:, 2].clip(1), strict=True)
        return [_Result(cost[0] + probe, Cost(*cost)) for cost, probe in pairs]

    def _run(self, batch: Any) -> Any:
        args, kwargs = arguments_in(batch, "each of batches")
        kwargs.pop("labels", None)
        if is_library_model(self._model) and "use_cache" in parameters_of(self._model):
            kwargs.setdefault("use_cache", False)
        return self._model(*args, **kwargs)


class _Reference:
    """What the unchanged model gave for one batch. Shapes do not depend on the tokens."""

    def __init__(self, model: nn.Module, batch: Any, output: Any) -> None:
        (args, given), values = arguments_in(batch, "each of batches"), _main(output)
        self._weights, self._targets = torch.ones(values.shape[:-1], device=values.device), None
        sizes = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
        self._are_logits = "logits" in output if isinstance(output, Mapping) else values.shape[-1] in sizes

        def of_tokens(x: Any) -> bool:
            return isinstance(x, Tensor) and x.dim() == 2 and x.shape[1:] == values.shape[1:-1]

        marked: list[Any] = [given.get(name) for name in ("attention_mask", "segment_ids", "labels")]
        real, ids, labels = marked
        tokens = next(tensors_in((args, given.get("input_ids"))), None) if labels is None else labels
        if labels is not None and not (of_tokens(labels) and self._are_logits):
            raise ValueError(f"labels must be [batch, length] for logits, but the output is {tuple(values.shape)}")
        for marks in filter(of_tokens, [real, ids if ids is None else ids >= 0]):
            self._weights = self._weights * torch.as_tensor(marks, device=values.device)
        if self._are_logits and tokens is not None and of_tokens(tokens) and not tokens.is_floating_point():
            following = tokens.to(values.device).roll(-1, 1)
            counts = (following >= 0) & (
                torch.arange(following.shape[1], device=values.device) < following.shape[1] - 1
            )
            counts = counts if ids is None else counts & (ids == ids.roll(-1, 1)).to(values.device)
            self._weights, self._targets = self._weights * self._weights.roll(-1, 1) * counts, following.clamp(min=0)
        self._values = values
        if self._are_logits:
            self._kept = values.topk(min(_TOKENS_KEPT, values.shape[-1])).indices
            self._values, self._losses = self._summary(values)

    def compare(self, output: Any) -> list[float]:
        """Returns the sums of the divergence and of the added loss, and the number of tokens."""
        values, added = _main(output), torch.full_like(self._weights, math.nan)
        if self._are_logits:
            chances, losses = self._summary(values)
            divergence = (self._values * (self._values.log() - chances.log())).sum(-1)
            added = added if self._targets is None else losses - self._losses
        else:
            divergence = (values - self._values).square().sum(-1) / self._values.square().sum(-1).clamp(min=1e-30)
        each = (torch.where(self._weights > 0, x, 0).sum() for x in (divergence, added, self._weights))
        return torch.stack(list(each)).tolist()

    def _summary(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the chance of each kept token and of all others, and the loss."""
        total = logits.logsumexp(-1, keepdim=True)
        kept = (logits.gather(-1, self._kept) - total).exp()
        chances = torch.cat([kept.clamp(min=1e-30), (1 - kept.sum(-1, keepdim=True)).clamp(min=1e-6)], -1)
        return chances, (total if self._targets is None else total - logits.gather(-1, self._targets[..., None]))[
            ..., 0
        ]


def _main(output: Any) -> Tensor:
    """Returns the logits, or else the first output that has a value for each of several features."""
    found = tensors_in(output["logits"] if isinstance(output, Mapping) and "logits" in output else output)
    if (values := next((x for x in found if x.is_floating_point() and x.dim() > 1), None)) is None:
        raise ValueError("choose_layers found no floating-point tensor of two or more dimensions among the outputs")
    return values.float()
