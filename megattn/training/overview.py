"""The lines with which a run starts: its model, its back end, its files, its documents and its tokens."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from megattn.backends import choice
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.settings import Settings
from megattn.layers.self_attention import SparseSelfAttention
from megattn.models.gpt import GPT
from megattn.parallel import split_of
from megattn.training.data import Data
from megattn.training.runtimes.base import Runtime

_FILES_SHOWN = 20  # This limits only the files that were read. Every file that was left out is named.


def overview(model: GPT, data: Data, runtime: Runtime) -> Iterator[str]:
    yield f"Training {sum(p.numel() for p in model.parameters()):,} parameters on {runtime}"
    layers = (module for module in model.modules() if isinstance(module, SparseSelfAttention))
    yield from dict.fromkeys(f"Attention back end: {_backend(layer, runtime)}" for layer in layers)

    read = data.ledger.read
    yield from (f"Read {path}: {contents}" for path, contents in read[:_FILES_SHOWN])
    if len(read) > _FILES_SHOWN:
        yield f"Read {len(read) - _FILES_SHOWN:,} more files, which makes {len(read):,}"
    was_read = {path for path, _ in read}  # A file that its folder leaves out may also be named by itself.
    yield from (f"Left out {path}: {why}" for path, why in data.ledger.left_out.items() if path not in was_read)

    training, validation = data.rows.store, data.held_out.store
    yield (
        f"{training.size:,} tokens to train on, and {validation.size:,} held out, "
        f"in {len(training.starts):,} and {len(validation.starts):,} documents"
    )
    if data.remark is not None:
        yield data.remark


def _backend(layer: SparseSelfAttention, runtime: Runtime) -> str:
    """Returns the back end that the layer trains with. For `auto`, it asks about a call like the layer's own."""
    config = layer.config
    if config.backend != "auto":
        return config.backend
    settings = Settings(
        layer.mask,
        softcap=config.softcap,
        dropout=config.attention_dropout,
        needs_lse=config.learnable_sinks,
        tiling=config.tiling,
        split=None if layer.sharding is None else split_of(layer.sharding),
    )
    shape = 1, config.num_attention_heads, runtime.config.data.seq_length, config.head_size
    x = torch.empty(shape, device="meta", requires_grad=True)
    chosen = choice.explain(Call(settings, Operands(x, x, x)), runtime.device.type)
    return f"{chosen.backend}, which auto takes because {chosen.reason}"
