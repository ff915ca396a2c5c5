"""What a run minimises: the loss of each next token, the divergence from a teacher, or DPO's loss."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megattn.data.rows import NO_TARGET, Batch, PreferenceRows
from megattn.models.base import Model
from megattn.training.runtimes.base import Runtime

LossOf = Callable[[int, Tensor], Tensor]  # takes a chunk's number and its logits, and returns their summed loss


class Losses(NamedTuple):
    """A microbatch's share of a step."""

    sums: dict[str, Tensor]  # over its targets, by their names in the metrics. Only `loss` has a gradient.
    of_indexers: Tensor | None = None  # these rows' part of the whole batch's indexer loss


class Objective:
    """The cross-entropy of each target token."""

    frozen: Model | None = None  # a second model, which the loss consults

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def losses(self, model: Model, batch: Batch[np.ndarray]) -> Losses:
        inputs, targets, *ids = map(self.runtime.place_rows, batch)
        wanted = self.cut(model, targets)
        return self.run(model, inputs, ids, lambda n, logits: self.runtime.token_losses(logits, wanted[n]).sum())

    def total(self, part: Tensor) -> Tensor:
        """Adds up the processes' parts of one of the sums."""
        return self.runtime.total(part)

    def run(self, model: Model, inputs: Tensor, ids: list[Tensor], loss_of: LossOf) -> Losses:
        with self.runtime.autocast():
            finish = functools.partial(self.in_chunks, model, loss_of)
            loss, of_indexers = model(inputs, *ids, return_indexer_loss=True, finish=finish)
        share = len(inputs) / self.runtime.config.train.batch_size
        return Losses({"loss": loss}, None if of_indexers is None else of_indexers * share)

    def cut(self, model: Model, x: Tensor) -> list[Tensor]:
        """Cuts [B, S, ...] into the chunks of `train.loss_chunks`."""
        count = self.runtime.config.train.loss_chunks
        return [x] if count == 1 else model.layout.cut_tokens(x, count)

    def in_chunks(self, model: Model, loss_of: LossOf, normed: Tensor, weight: Tensor) -> Tensor:
        """Sums the chunks' losses. Only one chunk's logits exist at a time."""
        chunks = self.cut(model, normed)

        def of_chunk(number: int, chunk: Tensor, weight: Tensor) -> Tensor:
            logits = model.logits(chunk, weight)
            with torch.autocast(self.runtime.device.type, enabled=False):
                return loss_of(number, logits)

        if torch.is_grad_enabled() and len(chunks) > 1:
            return _WithGradients.apply(of_chunk, self.runtime.in_turn, weight, *chunks)  # type: ignore[no-any-return]
        total = of_chunk(0, chunks[0], weight)
        for number, chunk in enumerate(chunks[1:], 1):
            self.runtime.in_turn([total, chunk])
            total = total + of_chunk(number, chunk, weight)
        return total


class Distillation(Objective):
    """Mixes the cross-entropy with the KL divergence of the model's predictions from a teacher's."""

    frozen: Model

    def __init__(self, runtime: Runtime, teacher: Model, share: float, temperature: float) -> None:
        super().__init__(runtime)
        self.frozen, self._share, self._temperature = teacher, share, temperature

    def losses(self, model: Model, batch: Batch[np.ndarray]) -> Losses:
        runtime, teacher = self.runtime, self.frozen
        inputs, targets, *ids = map(runtime.place_rows, batch)
        with torch.no_grad(), runtime.autocast():  # FSDP frees the gathered head when its model returns.
            normed, head = teacher(inputs, *ids, finish=lambda x, w: (x, w.clone() if runtime.hosts.count > 1 else w))
        wanted, chunks, parts = self.cut(model, targets), self.cut(teacher, normed), list[Tensor]()

        def loss_of(number: int, logits: Tensor) -> Tensor:
            with torch.no_grad(), runtime.autocast():
                if len(chunks) > 1:
                    runtime.in_turn([logits.detach(), chunks[number]])
                theirs = runtime.own_tokens(teacher.logits(chunks[number], head))
            size = min(theirs.shape[2], logits.shape[2])  # The two may pad one vocabulary differently.
            theirs, ours = (self._softened(x[..., :size]) for x in (theirs, runtime.own_tokens(logits)))
            each = (theirs.exp() * (theirs - ours)).sum(2) * self._temperature**2
            kl = torch.where(runtime.own_tokens(wanted[number]) == NO_TARGET, 0, each).sum()
            cross_entropy = runtime.token_losses(logits if self._share < 1 else logits.detach(), wanted[number]).sum()
            parts.append(torch.stack([kl, cross_entropy]).detach())
            return self._share * kl + (1 - self._share) * cross_entropy

        found = self.run(model, inputs, ids, loss_of)
        kl, cross_entropy = torch.stack(parts).sum(0)
        return found._replace(sums=found.sums | {"kl": kl, "cross_entropy": cross_entropy})

    def _softened(self, logits: Tensor) -> Tensor:
        return (logits.float() if self._temperature == 1 else logits.float() / self._temperature).log_softmax(2)


class Preferences(Objective):
    """DPO (Rafailov et al., 2023). A pair's gap is the chosen answer's log-probability less the rejected one's."""

    frozen: Model

    def __init__(self, runtime: Runtime, reference: Model) -> None:
        super().__init__(runtime)
        self.frozen = reference

    def losses(self, model: Model, batch: Batch[np.ndarray]) -> Losses:
        runtime, beta = self.runtime, self.runtime.config.train.dpo_beta
        inputs, targets, ids, positions = map(runtime.place_rows, batch)
        parents = torch.from_numpy(PreferenceRows.parents(inputs.shape[1])).to(runtime.device)
        pairs, wanted = torch.arange(parents.shape[1] // 3, device=runtime.device), self.cut(model, targets)
        own_ids = [runtime.own_tokens(x)[..., None] for x in self.cut(model, ids)]

        def signs(number: int) -> Tensor:
            """Returns [B, tokens, pairs], with 1 for a token of the chosen answer and -1 for one of the rejected."""
            return (own_ids[number] == 3 * pairs + 1).float() - (own_ids[number] == 3 * pairs + 2).float()

        def gaps_of(which: Model, normed: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            """Also returns the last chunk's token losses."""
            gaps = torch.zeros(len(inputs), len(pairs), device=runtime.device)
            for number, chunk in enumerate(self.cut(which, normed)):
                if number:
                    runtime.in_turn([gaps, chunk])
                losses = runtime.token_losses(which.logits(chunk, weight), wanted[number])
                gaps = gaps - (losses.detach()[..., None] * signs(number)).sum(1)
            return runtime.over_tokens(gaps), losses

        def finish(normed: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            """Returns the margins, and a sum of weighted token losses that has the gradient of their loss."""
            with torch.set_grad_enabled(torch.is_grad_enabled() and len(wanted) == 1):
                gaps, losses = gaps_of(model, normed, weight)
            margins = beta * (gaps - before)
            slopes = beta * torch.sigmoid(-margins)[:, None]

            def weighted(number: int, losses: Tensor) -> Tensor:
                return (losses * (slopes * signs(number)).sum(2)).sum()

            def loss_of(number: int, logits: Tensor) -> Tensor:
                return weighted(number, runtime.token_losses(logits, wanted[number]))

            is_chunked = torch.is_grad_enabled() and len(wanted) > 1
            return margins, self.in_chunks(model, loss_of, normed, weight) if is_chunked else weighted(-1, losses)

        with runtime.autocast():
            with torch.no_grad():
                of_reference = functools.partial(gaps_of, self.frozen)
                before, _ = self.frozen(inputs, ids, positions, segment_parents=parents, finish=of_reference)
            margins, weighted = model(inputs, ids, positions, segment_parents=parents, finish=finish)
        is_pair = 3 * pairs <= ids.amax(1, keepdim=True)
        each = {"loss": F.softplus(-margins), "margin": margins, "accuracy": (margins > 0).float()}
        sums = {name: torch.where(is_pair, x, 0).sum() for name, x in each.items()}
        return Losses(sums | {"loss": sums["loss"] + (weighted - weighted.detach())})

    def total(self, part: Tensor) -> Tensor:
        return self.runtime.total_of_rows(part)


class _WithGradients(torch.autograd.Function):
    """Finds a chunk's gradients while its logits exist. Recomputing the logits would cost one more large matmul."""

    @staticmethod
    def forward(
        ctx: Any,
        loss_of: Callable[[int, Tensor, Tensor], Tensor],
        in_turn: Callable[[list[Tensor]], None],
        weight: Tensor,
        *chunks: Tensor,
    ) -> Tensor:
        losses, gradients = list[Tensor](), list[Tensor]()
        head = [weight := weight.detach().requires_grad_()] if ctx.needs_input_grad[2] else []  # It may be frozen.
        for number, chunk in enumerate(chunks):
            chunk = chunk.detach().clone()
            if losses:
                in_turn([chunk, losses[-1], *gradients[: len(head)], gradients[-1]])
            with torch.enable_grad():
                loss = loss_of(number, chunk.requires_grad_(), weight)
            with torch.autocast(chunk.device.type, enabled=False):
                *of_head, of_chunk = torch.autograd.grad(loss, (*head, chunk))
            of_head = [gradients[0] + x if gradients else x for x in of_head]
            gradients = [*of_head, *gradients[len(head) :], of_chunk]
            losses.append(loss.detach())
        ctx.save_for_backward(*gradients)
        return torch.stack(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        none = [None] * (2 if ctx.needs_input_grad[2] else 3)
        return *none, *((gradient.float() * scale).to(gradient.dtype) for gradient in ctx.saved_tensors)
