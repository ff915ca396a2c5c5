"""The training run, from data to sample."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megattn._errors import InputError
from megattn.training import corpus
from megattn.training.data import NO_TARGET, Batch, PackedRows, tokenize
from megattn.training.devices import start_runtime
from megattn.training.model import GPT
from megattn.training.report import Report
from megattn.training.runtime import Runtime
from megattn.training.sample import generate
from megattn.training.schema import RunConfig, TrainConfig
from megattn.training.tokenizer import Tokenizer, load_tokenizer

_LEAST_LR = 1e-20  # capturable AdamW divides by the rate, and at 0 fills the weights with NaN


def train(config: RunConfig) -> None:
    settings, output_dir = config.train, Path(config.output_dir).expanduser()
    report = Report(output_dir, config)
    runtime = start_runtime(config)
    tokenizer = load_tokenizer(config.data.tokenizer)
    vocab_size = _vocab_size(config, tokenizer)
    store = tokenize(corpus.documents(config.data, output_dir), tokenizer)
    training, validation = store.split(config.data.validation_fraction)
    rows = PackedRows(training, config.data.seq_length, config.seed)
    held_out = PackedRows(validation, config.data.seq_length, seed=0)

    torch.manual_seed(config.seed)  # the weights are drawn on the CPU, so every device starts from the same ones
    model = runtime.place_model(GPT(config.model, vocab_size, runtime.sharding))
    optimizer = make_optimizer(model, settings, runtime)
    print(f"Training {sum(p.numel() for p in model.parameters()):,} parameters on {runtime}")
    print(f"{len(store.starts):,} documents, {training.size:,} tokens to train on and {validation.size:,} held out")

    with report:
        for step in range(1, settings.steps + 1):
            batch = rows.batch((step - 1) * settings.batch_size, settings.batch_size)
            lr = learning_rate(step, settings)
            for group in optimizer.param_groups:
                group["lr"] = runtime.scalar(max(lr, _LEAST_LR))
            loss, grad_norm = train_step(model, optimizer, batch, settings, runtime)
            runtime.launch()
            report.add_step(step, _count_targets(batch), loss=loss, grad_norm=grad_norm, lr=lr)
            if validation.size and (step % settings.eval_every == 0 or step == settings.steps):
                report.add_validation(lambda: evaluate(model, held_out, settings, runtime))
    report.summarize()
    if config.sample.tokens:
        report.add_sample(generate(model, tokenizer, config, runtime))


def make_optimizer(model: GPT, settings: TrainConfig, runtime: Runtime) -> torch.optim.AdamW:
    """Only matrices decay. `capturable` keeps Adam's step count on the device, and so out of the compiled graph."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, settings.lr, settings.betas, capturable=runtime.compiles)


def learning_rate(step: int, settings: TrainConfig) -> float:
    """Steps count from 1. The rate peaks at the warm-up's last step, or at step 1 if there is none."""
    peak = max(settings.warmup_steps, 1)
    if step <= peak:
        return settings.lr * step / peak
    done = (step - peak) / (settings.steps - peak)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[settings.schedule]
    return settings.lr * (settings.final_lr_fraction + (1 - settings.final_lr_fraction) * left)


def train_step(
    model: GPT, optimizer: torch.optim.Optimizer, batch: Batch[np.ndarray], settings: TrainConfig, runtime: Runtime
) -> tuple[Tensor, Tensor]:
    """One update. Returns the mean loss per target, and the gradient's norm before clipping, both on the device."""
    model.train()
    targets, losses = runtime.scalar(_count_targets(batch)), list[Tensor]()
    for part in zip(*(np.split(field, settings.accumulation_steps) for field in batch), strict=True):
        if losses:
            runtime.launch()  # or XLA would compile all the parts as one graph, and hold all their activations
        loss = _summed_loss(model, Batch(*part), runtime) / targets
        loss.backward()
        losses.append(loss.detach())

    grad_norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    if settings.clip_grad is not None:
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), settings.clip_grad, grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return torch.stack(losses).sum(), grad_norm


@torch.no_grad()
def evaluate(model: GPT, rows: PackedRows, settings: TrainConfig, runtime: Runtime) -> float:
    """The mean loss per target over the same rows each time, none of them twice."""
    model.eval()
    stop = min(settings.eval_batches * settings.batch_size, rows.per_epoch)
    size = settings.batch_size // settings.accumulation_steps
    total, targets = 0.0, 0
    for first in range(0, stop, size):
        batch = rows.batch(first, size, stop=stop)
        loss = _summed_loss(model, batch, runtime)
        runtime.launch()
        total, targets = total + loss.item(), targets + _count_targets(batch)
    return total / targets


def _summed_loss(model: GPT, batch: Batch[np.ndarray], runtime: Runtime) -> Tensor:
    inputs, targets, segment_ids, position_ids = map(runtime.place_rows, batch)
    with runtime.autocast():
        logits = model(inputs, segment_ids, position_ids)
    logits = logits.flatten(0, 1).float()
    return F.cross_entropy(logits, targets.flatten().long(), ignore_index=NO_TARGET, reduction="sum")


def _count_targets(batch: Batch[np.ndarray]) -> int:
    return int((batch.targets != NO_TARGET).sum())


def _vocab_size(config: RunConfig, tokenizer: Tokenizer) -> int:
    size = config.model.vocab_size or tokenizer.vocab_size
    if size < tokenizer.vocab_size:
        raise InputError(
            f"model.vocab_size {size} is below the {tokenizer.vocab_size} tokens of data.tokenizer "
            f"{config.data.tokenizer!r}: raise it, or set it to null"
        )
    return size
