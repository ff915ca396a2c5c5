"""Counts what a step computes: its tokens, and the FLOPs from which its MFU follows."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from megattn.common.imports import load_function
from megattn.hardware.chips import CHIPS
from megattn.hardware.devices import tpu_chip
from megattn.layers.config import AttentionConfig
from megattn.masks.queries import reach
from megattn.models.gpt import GPT
from megattn.training.data import Data
from megattn.training.data.mix import MixedRows
from megattn.training.runtimes.base import Runtime

_SAMPLED_PAIRS = 1 << 20


class Work(NamedTuple):
    targets: int  # the tokens that have a loss
    counts: dict[str, int]  # the numbers of tokens, under their names in the metrics
    flops: float
    peak: float | None  # the FLOP/s that all the devices together are rated at, if that is known


def layer_reach(layer: AttentionConfig) -> float:
    """Returns how many earlier keys a query of this layer may see at most. A mask_mod is not looked into."""
    if layer.selector is not None:  # On average, half of a query's own block is still to come.
        return layer.selector.keys - (layer.selector.block_size + 1) / 2
    return reach(replace(layer, mask_mod=None, first_tokens=None).build_mask()) + (layer.first_tokens or 0)


def _visible_shares(layer: AttentionConfig, length: int) -> np.ndarray:
    """Returns the share of the pairs at each distance that a layer computes. A mask_mod is run on a sample of them."""
    distances = torch.arange(int(min(layer_reach(layer) + 1, length)))[:, None]
    if layer.mask_mod is None:
        return np.ones(len(distances))
    shape, random = (len(distances), max(_SAMPLED_PAIRS // len(distances), 1)), torch.Generator().manual_seed(0)
    keys = torch.randint(1 << 40, shape, generator=random) % (length - distances)
    heads = torch.randint(layer.num_attention_heads, shape, generator=random)
    try:
        allowed = load_function("mask_mod", layer.mask_mod)(torch.zeros_like(keys), heads, keys + distances, keys)
        return torch.as_tensor(allowed).cpu().expand(shape).double().mean(1).numpy()
    except (RuntimeError, IndexError, TypeError, ValueError):  # The layer reports what is wrong with a mod.
        return np.ones(len(distances))


class Flops:
    """Counts only the matmuls that the result needs. Padding, masked pairs and recomputation add nothing."""

    def __init__(self, model: GPT, length: int) -> None:
        # A weight costs 2 FLOPs for each token in the forward pass, and twice that in the backward pass. The embedding
        # is only looked up, and stands here for the output head, which has its size.
        matrices = [p for name, p in model.blocks.named_parameters() if p.dim() == 2 and ".score_mod." not in name]
        self._per_token = 6 * (
            sum(p.numel() for p in matrices) + model.embedding.num_embeddings * model.config.hidden_size
        )
        at_distance, pattern = np.zeros(length), model.config.pattern()
        shares = [_visible_shares(layer, length) for layer in pattern]
        for number, layer in enumerate(model.config.layers()):
            own = shares[number % len(pattern)]
            at_distance[: len(own)] += own * 6 * layer.num_attention_heads * (layer.head_size + layer.value_size)
        # Token n of a document has the distances up to n, and a document of n tokens has the tokens before n.
        self._of_attention = np.concatenate([[0], at_distance.cumsum().cumsum()])

    def of(self, lengths: np.ndarray) -> float:
        """Returns the FLOPs of both passes over documents of these lengths."""
        return self._per_token * int(lengths.sum()) + float(self._of_attention[lengths].sum())


class Meter:
    def __init__(self, model: GPT, data: Data, runtime: Runtime) -> None:
        self._rows, self._config, self._flops = data.rows, runtime.config, Flops(model, runtime.config.data.seq_length)
        self._has_prompts = runtime.config.data.has_conversations
        chip, rated = CHIPS.get(tpu_chip(runtime.device.type) or ""), runtime.config.train.peak_tflops
        each = rated * 1e12 if rated else None if chip is None else chip.flops
        self._peak = None if each is None else each * runtime.config.mesh.size

    def work(self, first: int) -> Work:
        """Describes the step that starts at row `first`, without reading its rows."""
        rows, size = self._rows, self._config.train.batch_size
        pieces = [rows.document_lengths(index) for index in range(first, first + size)]
        lengths, targets = np.concatenate(pieces), rows.count_targets(first, size)
        counts = {"tokens": int(lengths.sum())} | ({"loss_tokens": targets} if self._has_prompts else {})
        if isinstance(rows, MixedRows):
            counts |= {f"tokens/{name}": 0 for name in rows.sets}
            for index, piece in enumerate(pieces, first):
                counts[f"tokens/{rows.locate(index)[0]}"] += int(piece.sum())
        return Work(targets, counts, self._flops.of(lengths), self._peak)
