"""A layer that takes its tokens a few at a time, against the same layer given all of them at once."""

import copy
import itertools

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


@torch.no_grad()
def test_a_copy_of_a_cache_goes_its_own_way():
    layer = make_layer("window").double()
    cache = layer.new_cache(3, 19)
    layer(HIDDEN[:, :7], cache=cache)
    fork = copy.deepcopy(cache)
    for token in HIDDEN[:, 10:14].split(1, 1):
        layer(token, cache=fork)
    assert_close(layer(HIDDEN[:, 7:8], cache=cache), layer(HIDDEN[:, :8])[:, 7:])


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
        (lambda: make_layer("plain", causal=False).new_cache(1, 8), "needs a causal layer"),
        (lambda: make_layer("plain", mask=masks.causal() | masks.prefix(3)).new_cache(1, 8), "needs a causal layer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
