"""MoBA in a pretrained model, against the layer, whose selector has a reference of its own."""

import copy

import pytest
import torch
from tiny_models import LEFT_PADDING, POSITIONS, TOKENS, assert_same, build, differ, generate, swapped
from transformers import AutoModelForCausalLM

from megattn import SparseSelfAttention

MOBA = {"kind": "moba", "block_size": 2, "blocks": 2}


def with_layers(model):
    """Returns a model for one document at a time, whose attention modules run as SparseSelfAttention."""
    model = copy.deepcopy(model)
    for block in model.model.layers:
        layer = SparseSelfAttention.from_transformers(block.self_attn, selector=MOBA)
        block.self_attn.forward = lambda hidden_states, layer=layer, **_: (layer(hidden_states), None)
    return lambda tokens: model(tokens[None], use_cache=False).logits[0]


@torch.no_grad()
def test_padded_packed_and_cached_rows_give_what_each_document_gives_alone(tmp_path):
    model = build("llama")
    ours, alone = swapped(model, selector=MOBA), with_layers(model)
    assert differ(ours(TOKENS).logits, model(TOKENS).logits)
    packed = ours(TOKENS[:1], position_ids=POSITIONS, use_cache=False).logits[0]
    assert_same(packed, torch.cat([alone(x) for x in TOKENS[0].split([4, 6])]))
    for options in ({}, {"cache_implementation": "static", "disable_compile": True}):
        steps = generate(ours, **options)
        for tokens, real, logits in zip(TOKENS, LEFT_PADDING.bool(), steps, strict=True):
            taken = logits.index_fill(1, torch.tensor(2), -torch.inf).argmax(1)  # `generate` forbids the end token.
            assert_same(logits, alone(torch.cat([tokens[real], taken[:-1]]))[-4:])
    ours.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="megattn")
    assert_same(loaded(TOKENS).logits, ours(TOKENS).logits)


def test_a_window_and_a_learned_selector_are_refused():
    with pytest.raises(ValueError, match=r"a selector needs a plain causal layer, but this one's mask is window"):
        swapped(build("mistral"), selector=MOBA)(TOKENS)
    with pytest.raises(ValueError, match="a swap adds no weights"):
        swapped(build("llama"), selector=MOBA | {"kind": "indexer"})
