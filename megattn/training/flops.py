"""Counts what a step computes: its tokens, and the FLOPs from which its MFU follows."""

from __future__ import annotations

import collections
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megattn.hardware.chips import CHIPS
from megattn.hardware.devices import tpu_chip
from megattn.layers.config import AttentionConfig
from megattn.masks.queries import reach
from megattn.models.gpt import GPT
from megattn.training.data import Data
from megattn.training.data.balance import attention_cost
from megattn.training.data.mix import MixedRows
from megattn.training.runtimes.base import Runtime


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


class Flops:
    """Counts only the matmuls that the result needs. Padding, masked pairs and recomputation add nothing."""

    def __init__(self, model: GPT) -> None:
        # A weight costs 2 FLOPs for each token in the forward pass, and twice that in the backward pass. The embedding
        # is only looked up, and stands here for the output head, which has its size.
        matrices = [p for name, p in model.blocks.named_parameters() if p.dim() == 2 and ".score_mod." not in name]
        self._per_token = 6 * (
            sum(p.numel() for p in matrices) + model.embedding.num_embeddings * model.config.hidden_size
        )
        self._per_pair = collections.Counter[float]()  # by the layers' reach, for the scores and the values
        for layer in model.config.layers():
            self._per_pair[layer_reach(layer)] += 6 * layer.num_attention_heads * (layer.head_size + layer.value_size)

    def of(self, lengths: np.ndarray) -> float:
        """Returns the FLOPs of both passes over documents of these lengths."""
        attention = sum(cost * attention_cost(lengths, [far]) for far, cost in self._per_pair.items())
        return self._per_token * int(lengths.sum()) + attention


class Meter:
    def __init__(self, model: GPT, data: Data, runtime: Runtime) -> None:
        self._rows, self._config, self._flops = data.rows, runtime.config, Flops(model)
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
