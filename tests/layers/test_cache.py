"""A layer that takes its tokens a few at a time, against the same layer given all of them at once."""

import copy
import itertools
import random

import pytest
import torch
from layer_kinds import KINDS, make_layer
from torch.testing import assert_close

from megattn import masks

PIECES = [3, 1, 1, 9, 0, 1, 2, 1, 1]
HIDDEN = torch.randn(3, sum(PIECES), 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([[4] * 4 + [0] * 12 + [7] * 3, [-1] * 4 + [1] * 15, [2] * 8 + [-1] * 7 + [2] * 3 + [-1]])


def spans():
    return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(PIECES, initial=0)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("given", ["nothing", "segment_ids", "position_ids"])
@torch.no_grad()
def test_each_piece_equals_the_end_of_a_whole_pass(kind, given):
    """Padding takes no place in a cache, so the whole pass leaves it out."""
    layer = make_layer(kind).double()
    positions = torch.tensor([[*range(4), *range(12), *range(3)], [*range(5, 24)], [*range(0, 38, 2)]])
    ids = {"nothing": {}, "segment_ids": {"segment_ids": IDS}, "position_ids": {"position_ids": positions}}[given]
    real, cache = (0 if given == "segment_ids" else -1) <= IDS, layer.new_cache(3, 19)
    for span in spans():
        got = layer(HIDDEN[:, span], cache=cache, **{name: x[:, span] for name, x in ids.items()})
        for row in range(3):
            kept, new = real[row, : span.stop].nonzero()[:, 0], real[row, span]
            want = layer(HIDDEN[row, None, kept], **{name: x[row, None, kept] for name, x in ids.items()})
            assert_close(got[row, new], want[0, len(kept) - new.sum() :])
    assert cache.lengths.tolist() == real.sum(1).tolist()


@pytest.mark.parametrize(("kind", "backend"), [("window", "pallas"), ("latent", "reference"), ("llama 4", "blockwise")])
def test_gradients_flow_through_the_cache(kind, backend):
    layer, hidden = make_layer(kind, backend=backend), HIDDEN.float().requires_grad_()
    cache = layer.new_cache(3, 32)
    got = torch.cat([layer(x, cache=cache) for x in hidden.split([18, 1], 1)], 1)
    leaves, want = [hidden, *layer.parameters()], make_layer(kind, backend="reference")
    wanted = torch.autograd.grad(want(hidden).sin().sum(), [hidden, *want.parameters()])
    assert_close(torch.autograd.grad(got.sin().sum(), leaves), wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "numbers"),
    [("plain", 100 * 2 * 16), ("window", 5 * 2 * 16), ("latent", 100 * (10 + 4)), ("llama 4", 6 * 2 * 16)],
)
def test_a_cache_is_no_larger_than_it_needs_to_be(kind, numbers):
    assert make_layer(kind).new_cache(1, 100).nbytes == 4 * numbers
    with torch.autocast("cpu"):
        assert make_layer(kind).new_cache(1, 100).nbytes == 2 * numbers


@pytest.mark.parametrize("kind", ["plain", "window"])
@torch.no_grad()
def test_overflow_is_refused_and_loses_nothing(kind):
    layer = make_layer(kind).double()
    cache = layer.new_cache(3, 10)
    layer(HIDDEN[:, :9], cache=cache)
    with pytest.raises(ValueError, match="a row 11 long, but the cache's max_length is 10"):
        layer(HIDDEN[:, 9:11], cache=cache)
    assert_close(layer(HIDDEN[:, 9:10], cache=cache), layer(HIDDEN[:, :10])[:, 9:])
    layer(HIDDEN[:, :2], torch.full((3, 2), -1), cache=cache)  # Padding still fits.


FORKS = {"fork": lambda x: x.fork(), "copy": copy.copy, "deepcopy": copy.deepcopy}
FORKS["in a list"] = lambda cache: copy.deepcopy([cache])[0]


@pytest.mark.parametrize("kind", ["window", "indexer"])
@pytest.mark.parametrize("way", FORKS)
@torch.no_grad()
def test_a_fork_goes_its_own_way(way, kind):
    layer = make_layer(kind).double()
    cache = layer.new_cache(3, 19)
    layer(HIDDEN[:, :7], cache=cache)
    fork, got = FORKS[way](cache), {7: [], 12: []}
    for step in range(4):
        for first, own in ((7, cache), (12, fork)):
            got[first].append(layer(HIDDEN[:, first + step, None], cache=own))
    for first, outputs in got.items():
        assert_close(torch.cat(outputs, 1), layer(torch.cat([HIDDEN[:, :7], HIDDEN[:, first : first + 4]], 1))[:, 7:])


@pytest.mark.parametrize("way", FORKS)
def test_the_prompts_gradient_is_the_sum_over_its_forks_and_its_repeated_rows(way):
    layer, hidden = make_layer("plain").double(), HIDDEN.clone().requires_grad_()
    cache = layer.new_cache(3, 19)
    layer(hidden[:, :7], cache=cache)
    fork, rows = FORKS[way](cache), [2, 2, 0]
    fork.reorder(rows)
    got = layer(hidden[:, 7:9], cache=cache) + layer(hidden[:, 9:11], cache=fork)
    want = layer(hidden[:, :9])[:, 7:] + layer(torch.cat([hidden[rows, :7], hidden[:, 9:11]], 1))[:, 7:]
    assert_close(*(torch.autograd.grad(x.sin().sum(), [hidden, *layer.parameters()]) for x in (got, want)))


@torch.no_grad()
def test_a_cache_that_is_copied_with_its_layer_belongs_to_the_copy():
    layer = make_layer("plain").double()
    layer.cache = layer.new_cache(3, 19)
    layer(HIDDEN[:, :7], cache=layer.cache)
    twin = copy.deepcopy(layer)
    assert_close(twin(HIDDEN[:, 7:9], cache=twin.cache), layer(HIDDEN[:, :9])[:, 7:])
    assert layer.cache.lengths.tolist() == [7] * 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_random_documents_forks_and_reorderings_equal_whole_passes(kind, seed):
    """Documents resume, also after all their tokens have left a window. Selectors and chunks take only whole ones."""
    layer, rng = make_layer(kind).double(), random.Random(seed)
    cache, hidden, ids = layer.new_cache(2, 80), HIDDEN[:2, :0], IDS[:2, :0]
    for step in range(8):
        if rng.random() < 0.5:
            rows = rng.choices(range(len(ids)), k=rng.randint(1, 4))
            cache = rng.choice(list(FORKS.values()))(cache)
            cache.reorder(rng.choice([list, torch.tensor])(rows))
            hidden, ids = hidden[rows], ids[rows]
        count, names = (
            rng.choice([1, 2, 9]),
            [step] if layer.config.selector or layer.config.chunk_size else [0, 0, 1, 2],
        )
        new = torch.tensor([[rng.choice([*names, *names, -1])] * count for _ in ids])
        hidden, ids = torch.cat([hidden, torch.randn(len(ids), count, 32).double()], 1), torch.cat([ids, new], 1)
        got = layer(hidden[:, -count:], new, cache=cache)
        for row in (new[:, 0] >= 0).nonzero()[:, 0]:
            real = ids[row] >= 0
            assert_close(got[row], layer(hidden[row, None, real], ids[row, None, real])[0, -count:])
    assert cache.lengths.tolist() == (ids >= 0).sum(1).tolist()


@pytest.mark.parametrize("changes", [{"query_temperature": 0.5, "query_temperature_interval": 2}, KINDS["dynamic"]])
@torch.no_grad()
def test_a_document_that_resumes_after_it_left_a_window_keeps_counting(changes):
    layer, ids = make_layer("window", **changes).double(), torch.tensor([[0] * 7 + [1] * 8 + [0] * 4])
    cache = layer.new_cache(3, 19)
    got = [layer(x, own, cache=cache) for x, own in zip(HIDDEN.split(1, 1), ids.split(1, 1), strict=True)]
    assert_close(got[-1], layer(HIDDEN, ids)[:, -1:])


def test_an_adapter_on_the_latents_projection_is_not_bypassed():
    layer = make_layer("latent").double()
    layer.linear_kv_up_proj.register_forward_hook(lambda _, __, out: 2 * out)
    cache = layer.new_cache(3, 19)
    assert_close(torch.cat([layer(x, cache=cache) for x in HIDDEN.split(1, 1)], 1), layer(HIDDEN))


def test_misuse_is_refused():
    layer, hidden = make_layer("plain"), HIDDEN.float()
    for call, words in [
        (lambda: layer.new_cache(0, 8), "batch_size must be"),
        (lambda: layer.new_cache(1, 8.0), "max_length must be"),
        (lambda: layer.new_cache(1, 8, torch.int8), "floating-point"),
        (lambda: layer(hidden, cache=layer.new_cache(2, 32)), "2 rows, but hidden has 3"),
        (lambda: layer(hidden, cache=make_layer("plain").new_cache(3, 32)), "another layer"),
        (lambda: layer(hidden, cache={}), "new_cache"),
        (lambda: layer.new_cache(2, 8).reorder([0, 2]), "rows holds 2, but the cache's rows are 0 to 1"),
        (lambda: layer.new_cache(2, 8).reorder([-1]), "rows holds -1"),
        (lambda: layer.new_cache(2, 8).reorder([True, False]), "a 1-D tensor of at least one row number"),
        (lambda: layer.new_cache(2, 8).reorder([]), "at least one row number"),
        (lambda: make_layer("plain", causal=False).new_cache(1, 8), "needs a causal layer"),
        (lambda: make_layer("plain", mask=masks.causal() | masks.prefix(3)).new_cache(1, 8), "needs a causal layer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
