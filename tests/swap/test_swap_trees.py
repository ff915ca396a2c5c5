"""Swapped models and the layer on trees of segments, and log_probs, which builds those from plain sequences."""

import pickle

import numpy as np
import pytest
import torch
from forests import assert_close, path_by_path, random_forests, with_gradients
from tiny_models import FAMILIES, assert_same, build, swapped
from transformers import AutoModel, DynamicCache

import megattn
from megattn import AttentionConfig, SparseSelfAttention, masks
from megattn.swap.scoring import merge
from megattn.swap.segment_ids import context_in

IDS, PARENTS = random_forests(0, 2, 41, count=12)
TOKENS = torch.randint(3, 64, (2, 41), generator=torch.Generator().manual_seed(0))
TREE = {"segment_ids": IDS, "segment_parents": PARENTS}


def results(model, logits):
    logits = logits[IDS >= 0]
    names, weights = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(logits.sin().mean(), weights, materialize_grads=True)
    return {"logits": logits.detach()} | dict(zip(names, gradients, strict=True))


@pytest.mark.parametrize("family", [*FAMILIES, "llama4_text", "gemma4_text"])
def test_each_path_equals_the_stock_model(family):
    changes = {"attn_temperature_tuning": True, "floor_scale": 4, "no_rope_layers": [1, 0]}
    ours = swapped(stock := build(family, **changes if family == "llama4_text" else {}))
    want = path_by_path(lambda x: stock(x).logits, IDS, PARENTS, TOKENS)
    assert_same(results(ours, ours(TOKENS, **TREE).logits), results(stock, want))


def test_overrides_recomputation_padding_and_a_cache():
    mask = masks.window(3) | (masks.causal() & masks.prefix(2))
    model = swapped(build("llama"), mask=mask)
    want = results(model, path_by_path(lambda x: model(x).logits, IDS, PARENTS, TOKENS))
    model.train().gradient_checkpointing_enable()
    tree = TREE | {"segment_ids": IDS.clamp(min=0), "attention_mask": (IDS >= 0).long()}
    assert_same(results(model, model(TOKENS, **tree, use_cache=False).logits), want)
    cache, model, parts = DynamicCache(), model.eval(), []
    for start, stop in ((0, 25), (25, 26), (26, 41)):
        given = TREE | {"segment_ids": IDS[:, :stop], "past_key_values": cache}
        parts.append(model(TOKENS[:, start:stop], **given).logits)
    assert_same(torch.cat(parts, 1)[IDS >= 0], want["logits"])


def test_other_code_restarts_a_table_or_takes_positions_or_is_refused():
    from x_transformers import Decoder, TransformerWrapper

    def of(**options):
        layers = Decoder(dim=32, depth=1, heads=2, attn_flash=True, **options)
        return TransformerWrapper(num_tokens=64, max_seq_len=64, attn_layers=layers)

    for stock in (of(), of(rotary_pos_emb=True)):
        want = path_by_path(stock.eval(), IDS, PARENTS, TOKENS)
        assert_same(swapped(stock)(TOKENS, **TREE)[IDS >= 0], want[IDS >= 0])
    hidden = torch.nn.Sequential(of(rotary_pos_emb=True))
    with pytest.raises(ValueError, match=r"cannot share prefixes: .* counts positions along the row"):
        swapped(hidden)(TOKENS, **TREE)


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (lambda: swapped(build("llama")), {"segment_ids": None}, "needs a tensor of segment_ids"),
        (lambda: swapped(build("llama")), {"attention_mask": torch.ones(2, 1, 41, 41).bool()}, "4-D attention_mask"),
        (lambda: swapped(build("llama"), [0]), {}, "is not swapped"),
        (lambda: swapped(build("qwen3_next")), {}, "carries state"),
        (lambda: swapped(build("bert", auto=AutoModel, intermediate_size=8)), {}, "see later keys"),
        (lambda: swapped(build("llama"), selector={"kind": "moba", "block_size": 4, "blocks": 2}), {}, "a selector"),
        (
            lambda: swapped(
                build("llama", max_position_embeddings=10, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
            ),
            {},
            "would not stay apart",
        ),
    ],
)
def test_what_would_not_follow_the_paths_is_refused(make, changes, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        model(TOKENS, **TREE | changes)


def test_a_pickle_keeps_its_trial_and_one_without_asks_for_it():
    model = swapped(build("llama"))
    assert_same(pickle.loads(pickle.dumps(model))(TOKENS, **TREE).logits, model(TOKENS, **TREE).logits)
    del context_in(model.model).trees
    with pytest.raises(ValueError, match="swap_attention"):
        model(TOKENS, **TREE)
    megattn.swap_attention(model)(TOKENS, **TREE)


@pytest.mark.parametrize(
    "options",
    [
        {"window_size": (5, 0), "first_tokens": 2, "softcap": 2.0, "learnable_sinks": True, "qk_layernorm": True},
        {"chunk_size": 8, "score_mod": "alibi", "query_temperature": 0.5, "query_temperature_interval": 4},
    ],
)
def test_the_layer(options):
    layer = SparseSelfAttention(AttentionConfig(hidden_size=32, num_attention_heads=4, num_query_groups=2, **options))
    layer, x = layer.double(), torch.randn(2, 41, 32, dtype=torch.float64, requires_grad=True)
    got, want = layer(x, IDS, segment_parents=PARENTS), path_by_path(layer, IDS, PARENTS, x)
    assert_close(*(with_gradients(out[IDS >= 0], x, *layer.parameters()) for out in (got, want)), torch.float64)
    with pytest.raises(ValueError, match="does not work with a cache"):
        layer(x, IDS, segment_parents=PARENTS, cache=layer.new_cache(2, 64))


def random_sequences(seed, count=14):
    """Some are equal, some are prefixes of others, and one is a single token."""
    random, found = np.random.default_rng(seed), [[5]]
    while len(found) < count:
        stem = found[random.integers(len(found))]
        found.append(
            stem[: random.integers(len(stem) // 2, len(stem) + 2)] + random.integers(3, 9, random.integers(7)).tolist()
        )
    return [x for x in found if x]


def alone(model, tokens, temperature=1.0):
    every = (model(torch.tensor([tokens])).logits[0, :-1] / temperature).log_softmax(1)
    return every[range(len(every)), tokens[1:]], -(every.exp() * every).sum(1)


@pytest.mark.parametrize("seed", range(20))
def test_merging_keeps_each_distinct_prefix_once(seed):
    sequences = random_sequences(seed)
    merged = merge([np.array(x) for x in sequences], None)
    assert merged.tokens.size == len({tuple(x[:n]) for x in sequences for n in range(1, len(x) + 1)})
    for merged in (merged, merge([np.array(x) for x in sequences], max(map(len, sequences)) + seed)):  # noqa: B020
        positions = megattn.path_positions(*map(torch.tensor, merged[1:3])).flatten()
        for tokens, places in zip(sequences, merged.places, strict=True):
            assert merged.tokens.ravel()[places].tolist() == tokens
            assert positions[places].tolist() == list(range(len(tokens)))


@pytest.mark.parametrize(("family", "row_length"), [("llama", None), ("gemma2", 24), ("gpt2", 30)])
def test_log_probs_equal_those_of_each_sequence_alone(family, row_length):
    ours, sequences = swapped(stock := build(family)), random_sequences(1)
    got, want = megattn.log_probs(ours, sequences, row_length=row_length), [alone(stock, x)[0] for x in sequences]
    assert [len(x) for x in got] == [len(x) - 1 for x in sequences]
    assert_close(
        with_gradients(torch.cat(got), *ours.parameters()), with_gradients(torch.cat(want), *stock.parameters())
    )


def test_log_probs_of_a_batch_that_is_padded_on_both_sides():
    ours = swapped(stock := build("llama"))
    tokens = torch.tensor([[0, 0, 7, 8, 9, 3, 0], [4, 5, 6, 8, 9, 9, 9], [0, 0, 7, 8, 4, 0, 0], [0] * 7])
    got = megattn.log_probs(ours, tokens, tokens > 0, last=3, temperature=0.7, return_entropy=True)
    want = torch.zeros(2, 4, 3)
    for row, count in enumerate((2, 3, 1)):
        want[:, row, :count] = torch.stack(alone(stock, tokens[row][tokens[row] > 0].tolist(), 0.7))[:, -count:]
    assert_same(torch.stack(got), want)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, "needs a swapped model"),
        ({"sequences": []}, "one or more integer tokens, got none"),
        ({"sequences": [1, 2, 3]}, "rows of one or more"),
        ({"sequences": [[1, -100]]}, "holds the token -100"),
        ({"sequences": [[1, 64]]}, "holds the token 64"),
        ({"attention_mask": torch.ones(1, 4)}, "sequences is a list"),
        ({"row_length": 2}, "the longest sequence needs 3"),
    ],
)
def test_log_probs_refuses_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        megattn.log_probs(**{"model": swapped(build("llama")), "sequences": [[1, 2, 3, 4]]} | arguments)
