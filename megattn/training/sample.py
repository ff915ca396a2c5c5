"""Samples text from the trained model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megattn.common.errors import InputError
from megattn.config.schema import RunConfig
from megattn.data.tokenizer import Tokenizer
from megattn.layers.cache import KVCache
from megattn.layers.rope_scaling import turns_alike
from megattn.models.base import Model
from megattn.models.gpt import GPT
from megattn.training.runtimes.base import Runtime


class Prompt(NamedTuple):
    tokens: list[int]
    shown: list[int]  # the tokens that the sample's text starts with
    stops: frozenset[int]
    limit: int  # the most tokens that the model sees at once


def prompt_of(config: RunConfig, tokenizer: Tokenizer, limit: int) -> Prompt:
    """Frames `sample.prompt` as the run framed its data: as the start of a document, or as a user's message."""
    text, chat = config.sample.prompt, config.sample.chat
    if chat and tokenizer.template is None:
        raise InputError(
            f"sample.chat is true, but data.tokenizer {config.data.tokenizer} has no chat template: "
            "set sample.chat=null"
        )
    as_text = not config.data.control_tokens
    if tokenizer.template is not None and (
        config.data.has_conversations and config.data.chat_template if chat is None else chat
    ):
        prompt = Prompt(tokenizer.prompt(text, True, as_text), [], tokenizer.stop_tokens, limit)
    else:
        shown = tokenizer.encode([text], as_text=as_text)[0].tolist()
        prompt = Prompt(tokenizer.prompt(text, False, as_text), shown, frozenset({tokenizer.separator}), limit)
    if config.sample.tokens and len(prompt.tokens) > limit:
        raise InputError(
            f"sample.prompt takes {len(prompt.tokens):,} tokens, but the model sees at most {limit:,}: shorten it, or "
            f"set data.seq_length={len(prompt.tokens) + config.sample.tokens} to run the model on longer texts"
        )
    return prompt


@torch.no_grad()
def generate(model: Model, prompt: Prompt, tokenizer: Tokenizer, runtime: Runtime) -> str:
    """Returns a document with its sampled continuation, or the answer to a message. Either may end early."""
    model.eval()
    config, tokens = runtime.config, list(prompt.tokens)
    temperature, random = config.sample.temperature, torch.Generator().manual_seed(config.seed)
    next_logits: Any = _next_logits if isinstance(model, GPT) else _without_a_cache
    for logits in next_logits(model, tokens, config.sample.tokens, prompt.limit, runtime):
        known = logits[: tokenizer.vocab_size]
        token = int(
            torch.multinomial((known / temperature).softmax(0), 1, generator=random) if temperature else known.argmax()
        )
        if token in prompt.stops:
            break
        tokens.append(token)
    if len(tokens) > prompt.limit + 1 and runtime.hosts.is_first:
        print(
            f"The text outgrew data.seq_length, so each of its last {len(tokens) - prompt.limit - 1:,} tokens was "
            f"chosen from the {prompt.limit:,} before it",
            file=sys.stderr,
        )
    return tokenizer.decode(prompt.shown + tokens[len(prompt.tokens) :])


def _next_logits(model: GPT, tokens: list[int], count: int, limit: int, runtime: Runtime) -> Iterator[Tensor]:
    """Yields the logits of the token after `tokens`, `count` times. The caller appends its choice each time.

    The model never sees more than `limit` tokens. Past that length every token's position changes with each
    step, so the caches are of no use. They are also filled anew whenever the text's length changes RoPE's frequencies,
    since each later layer's keys came from the earlier layers' old outputs.
    """
    cached = 0
    caches: list[KVCache] | None = None
    for _ in range(count):
        fits = len(tokens) <= limit
        if not all(turns_alike(layer.rope_scaling, cached, len(tokens)) for layer in model.config.pattern()):
            caches, cached = None, 0
        inputs = _placed(tokens[cached:], cached, runtime) if fits else _placed(tokens[-limit:], 0, runtime)
        with runtime.autocast():
            if fits and caches is None:
                caches = model.new_caches(len(inputs[0]), min(limit, len(tokens) + count))
            logits = model(*inputs, caches if fits else None)
        last = model.layout.whole(logits)[0, int(runtime.token_order(inputs[0].shape[1]).argmax())].float()
        last = model.layout.unsplit(last)  # torch_xla would compile anew each time that it gathers shards for the host.
        runtime.launch()
        cached = len(tokens)
        yield last.cpu().double()


def _without_a_cache(model: Model, tokens: list[int], count: int, limit: int, runtime: Runtime) -> Iterator[Tensor]:
    """Like `_next_logits`, by a whole pass for each token. Padding gives a compiler one shape."""
    width = min(limit, len(tokens) + count) if runtime.compiles else 0
    for _ in range(count):
        seen = tokens[-limit:]
        last = torch.tensor([len(seen) - 1]).to(runtime.device)
        with runtime.autocast():
            inputs = _placed(seen, 0, runtime, max(width - len(seen), 0))
            logits = model(*inputs, finish=lambda x, weight, last=last: model.logits(x.index_select(1, last), weight))
        found = model.layout.unsplit(logits[0, 0].float())
        runtime.launch()
        yield found.cpu().double()


def _placed(tokens: list[int], start: int, runtime: Runtime, padding: int = 0) -> list[Tensor]:
    """Returns the model's inputs. Every row shard gets a copy, so that all hosts compute the same logits."""
    fields = np.array([tokens, [0] * len(tokens), range(start, start + len(tokens))], np.int32)
    fields = np.hstack([fields, np.tile(np.array([[0], [-1], [0]], np.int32), padding)])
    return [runtime.place_rows(np.tile(field, (runtime.row_shards, 1))) for field in fields]
