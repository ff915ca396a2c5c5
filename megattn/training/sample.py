"""Draws text from the trained model."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from megattn.training.model import GPT
from megattn.training.runtime import Runtime
from megattn.training.schema import RunConfig
from megattn.training.tokenizer import Tokenizer


@torch.no_grad()
def generate(model: GPT, tokenizer: Tokenizer, config: RunConfig, runtime: Runtime) -> str:
    """The prompt and its continuation, up to the end of the document."""
    model.eval()
    settings, random = config.sample, torch.Generator().manual_seed(config.seed)
    tokens = [tokenizer.separator, *tokenizer.encode([settings.prompt])[0].tolist()]
    length = min(config.data.seq_length, len(tokens) + settings.tokens)
    for _ in range(settings.tokens):
        logits = _next_logits(model, tokens[-length:], length, runtime)[: tokenizer.vocab_size]
        if settings.temperature:
            token = int(torch.multinomial((logits / settings.temperature).softmax(0), 1, generator=random))
        else:
            token = int(logits.argmax())
        if token == tokenizer.separator:
            break
        tokens.append(token)
    return tokenizer.decode(tokens[1:])


def _next_logits(model: GPT, context: list[int], length: int, runtime: Runtime) -> Tensor:
    """Pads on the left to one shape, with a row for each batch shard, so that XLA compiles once."""
    shape = (1 if runtime.sharding is None else runtime.sharding.batch_shards, length)
    inputs, segment_ids, position_ids = (np.full(shape, fill, np.int32) for fill in (0, -1, 0))
    used = np.s_[0, length - len(context) :]
    inputs[used], segment_ids[used], position_ids[used] = context, 0, np.arange(len(context))
    with runtime.autocast():
        logits = model(*map(runtime.place_rows, (inputs, segment_ids, position_ids)))[0, -1].float()
    runtime.launch()
    return logits.cpu().double()
