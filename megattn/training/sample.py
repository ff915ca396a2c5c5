"""Samples text from the trained model."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from megattn.models.gpt import GPT
from megattn.training.data.tokenizer import Tokenizer
from megattn.training.runtimes.base import Runtime


@torch.no_grad()
def generate(model: GPT, tokenizer: Tokenizer, runtime: Runtime) -> str:
    """Returns the prompt followed by a sampled continuation, which stops early if the model ends the document."""
    model.eval()
    config = runtime.config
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
    """Returns the logits of the token that follows `context`.

    The context is padded on the left to a fixed length, so that XLA compiles only once. Every row shard gets a copy of
    the context, so that all hosts compute the same logits.
    """
    inputs, segment_ids, position_ids = (np.full((runtime.row_shards, length), fill, np.int32) for fill in (0, -1, 0))
    used = np.s_[:, length - len(context) :]
    inputs[used], segment_ids[used], position_ids[used] = context, 0, np.arange(len(context))
    with runtime.autocast():
        logits = model(*map(runtime.place_rows, (inputs, segment_ids, position_ids)))
    logits = model.layout.whole(logits)[0, int(runtime.token_order(length).argmax())].float()
    runtime.launch()
    return logits.cpu().double()
