"""A packed or padded document gives what it gives alone, under every built-in mask."""

import itertools
import random

import numpy as np
import oracle
import pytest
import torch
from torch.testing import assert_close

import megattn
from megattn import masks
from megattn.backends.blockwise.plan import strips
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.placement import within_documents
from megattn.core.settings import Settings
from megattn.masks.base import on_host
from megattn.masks.queries import parts
from megattn.plot import SKIPPED, survey

STREAMING = masks.window(63) | (masks.causal() & masks.prefix(4))
BAND = np.eye(64, dtype=bool) | (np.arange(64) == 0)


def packed_row(rng, length, in_pieces):
    """Documents with padding before, between and after them. In pieces, they also have gaps, and resume."""
    cuts = sorted(rng.randint(0, length) for _ in range(rng.randint(1, 6)))
    names = [rng.choice([-1, 7, 3] if in_pieces else [-1, 2**33 + n, n]) for n in range(7)]
    return np.array(names)[np.searchsorted(cuts, np.arange(length), side="right")]


def alone(attend, ids, *tensors):
    out = torch.zeros_like(tensors[0])
    for row, name in itertools.product(range(len(ids)), ids[ids >= 0].unique()):
        if (own := (ids[row] == name).nonzero()[:, 0]).numel():
            out[row, :, own] = attend(*(x[row, None, :, own] for x in tensors))[0]
    return out


def random_call(seed, longest):
    rng = random.Random(seed)
    length = rng.randint(20, longest)
    mask, predicate = oracle.random_mask(rng, 2, length)
    has_window = any(repr(part).startswith("window") for part in parts(mask))  # A window counts a gap's places.
    ids = torch.tensor(np.stack([packed_row(rng, length, not has_window and seed % 2) for _ in range(2)]))
    tensors = torch.randn(3, 2, 2, length, 8, generator=torch.Generator().manual_seed(seed)).requires_grad_()

    def dense(q, k, v):
        visible = np.broadcast_to(predicate(*np.ogrid[:2, : q.shape[2], : q.shape[2]]), (2, q.shape[2], q.shape[2]))
        return oracle.dense_attention(q, k, v, torch.tensor(visible))[0]

    return mask, ids, tensors, alone(dense, ids, *tensors.double())


@pytest.mark.parametrize(("backend", "seeds"), [("reference", 100), ("blockwise", 100), ("pallas", 6)])
def test_random_masks_documents_and_padding_equal_each_document_alone(backend, seeds):
    for seed in range(seeds):
        mask, ids, tensors, want = random_call(seed, 400)
        got = megattn.attention(*tensors, mask, ids, backend=backend)
        gradients = [torch.autograd.grad(x.sin().sum(), tensors, retain_graph=True)[0] for x in (got, want)]
        assert_close((got, gradients[0]), (want.float(), gradients[1]), atol=1e-4, rtol=1e-4, msg=f"{seed} {mask}")


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_some_of_the_queries_give_their_part_of_the_whole_call(seed):
    mask, ids, (q, k, v), want = random_call(seed, 100)
    mask_of_last = megattn.attention(q[:, :, -7:], k, v, mask, (ids[:, -7:], ids))
    assert_close(mask_of_last, want[:, :, -7:].float())
    rows, offsets = torch.arange(2)[:, None], torch.tensor([3, 11])
    places = offsets[:, None] + torch.arange(7)
    some, wanted = (x[rows, :, places].transpose(1, 2) for x in (q, want.float()))
    assert_close(megattn.attention(some, k, v, mask, (ids[rows, places], ids), q_offset=offsets), wanted)


@pytest.mark.parametrize("seed", [0, 5, 9])
def test_jax_arrays_count_by_document_too(seed):
    jax = pytest.importorskip("jax")
    from megattn import pallas

    mask = [masks.chunked(9), STREAMING, masks.blocks(np.random.default_rng(0).random((70, 70)) < 0.5, 3)][seed % 3]
    ids = torch.tensor(np.stack([packed_row(random.Random(seed + row), 200, False) for row in range(2)]))
    q, k, v = tensors = torch.randn(3, 2, 2, 200, 8, requires_grad=True)
    want = alone(lambda *x: megattn.attention(*x, mask, backend="reference"), ids, q, k, v)[:, :, 50:]

    def attend(x):
        return pallas.attention(x[0, :, :, 50:], x[1], x[2], mask, (ids[:, 50:].numpy(), ids.numpy()))

    got, pull = jax.vjp(attend, tensors.detach().numpy())
    assert_close(torch.tensor(np.asarray(got)), want)
    assert_close(torch.tensor(np.asarray(pull(got)[0])), torch.autograd.grad(want, tensors, want)[0], atol=1e-4, rtol=0)


def test_a_mask_mod_and_a_block_mask_keep_the_rows_indices():
    from torch.nn.attention.flex_attention import create_block_mask

    def first(b, h, q_idx, kv_idx):
        return kv_idx < 130

    (q, k, v), ids = torch.randn(3, 1, 2, 256, 8), torch.tensor([[0] * 100 + [1] * 156])
    visible = (ids == ids.T) & (torch.arange(256) < 130)
    for mask in (masks.from_mod(first), masks.from_block_mask(create_block_mask(first, 1, 1, 256, 256, "cpu"))):
        assert_close(megattn.attention(q, k, v, mask, ids), oracle.dense_attention(q, k, v, visible)[0])


@pytest.mark.parametrize("mask", [STREAMING, masks.causal() & masks.chunked(100), masks.blocks(BAND, 128)], ids=str)
def test_tiles_are_still_skipped(mask):
    """A query sees at most 256 keys, which may touch 6 key blocks. A causal mask would show it 2,000 in 16."""
    ids = np.repeat([-1, 0, 1], [77, 4000, 4115])
    tiles = survey(on_host(mask, 0, 0, 8192, 8192), (ids, ids), 128).tiles
    assert (tiles != SKIPPED).sum(1).mean() < 7
    q, ids = torch.zeros(1, 8, 8192, 8), torch.tensor(ids)[None]
    call = within_documents(Call(Settings(mask), Operands(q, q, q, ids, ids)), (ids, ids))
    assert sum(strip.height * span.width for strip in strips(call) for span in strip.spans) / 8192 < 6 * 128


@pytest.mark.parametrize("changes", [{"window_size": (5, 0), "first_tokens": 2}, {"chunk_size": 6}])
@torch.no_grad()
def test_a_layer_and_its_cache_count_by_document(changes):
    layer = megattn.SparseSelfAttention(megattn.AttentionConfig(16, 2, **changes))
    hidden, ids = torch.randn(2, 40, 16), torch.tensor([[0] * 9 + [1] * 31, [-1] * 9 + [0] * 31])
    cache, want = layer.new_cache(2, 40), layer(hidden[:, 9:])
    pieces = [
        layer(hidden[:, :20], ids[:, :20], cache=cache),
        *(layer(x, cache=cache) for x in hidden[:, 20:].split(1, 1)),
    ]
    assert_close(layer(hidden, ids)[:, 9:], want)
    assert_close(torch.cat(pieces, 1)[:, 9:], want)


def test_first_tokens_join_the_window():
    config = megattn.AttentionConfig(16, 2, window_size=(1, 0), first_tokens=2)
    assert config.build_mask().to_dense(6).tolist() == [
        [j <= i and (i - j <= 1 or j < 2) for j in range(6)] for i in range(6)
    ]
    with pytest.raises(ValueError, match="first_tokens is 2, which needs a window_size"):
        megattn.AttentionConfig(16, 2, first_tokens=2)


def test_chunks_can_count_along_the_row_as_earlier_runs_did():
    layer = megattn.SparseSelfAttention(megattn.AttentionConfig(16, 2, chunk_size=6, chunk_by_document=False))
    hidden, ids = torch.randn(1, 12, 16), torch.tensor([[0] * 4 + [1] * 8])
    assert_close(layer(hidden, ids)[:, 6:], layer(hidden[:, 6:]))


@torch.no_grad()
def test_a_cache_refuses_a_document_that_resumes_without_its_chunk():
    layer = megattn.SparseSelfAttention(megattn.AttentionConfig(16, 2, chunk_size=4))
    hidden, ids, cache = (
        torch.randn(1, 14, 16),
        torch.tensor([[0] * 4 + [1] * 3 + [2] * 5 + [1, 0]]),
        layer.new_cache(1, 20),
    )
    layer(hidden[:, :12], ids[:, :12], cache=cache)
    with pytest.raises(ValueError, match="resumes in the middle of a chunk"):
        layer(hidden[:, 12:13], ids[:, 12:13], cache=cache)
    assert_close(layer(hidden[:, 13:], ids[:, 13:], cache=cache), layer(hidden, ids)[:, 13:])


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_a_cache_keeps_only_the_window_and_the_latest_documents_first_tokens(seed):
    random = np.random.default_rng(seed)
    left, first = random.integers(0, 6).item(), random.integers(1, 6).item()
    layer = megattn.SparseSelfAttention(megattn.AttentionConfig(16, 2, window_size=(left, 0), first_tokens=first))
    ids = torch.tensor(np.where(random.random((3, 50)) < 0.1, -1, (random.random((3, 50)) < 0.1).cumsum(1)))
    hidden, cache = torch.randn(3, 50, 16), layer.new_cache(3, 50)
    edges = [0, *np.flatnonzero(random.random(49) < (0.2, 0.8)[seed % 2]) + 1, 50]
    got = torch.cat([layer(hidden[:, a:b], ids[:, a:b], cache=cache) for a, b in itertools.pairwise(edges)], 1)
    for row, real in enumerate(ids >= 0):
        assert_close(got[row, real], layer(hidden[row, None, real], ids[row, None, real])[0])
    assert cache.nbytes == 3 * (left + 1 + first) * 2 * 16 * 4


@torch.no_grad()
def test_a_cache_refuses_a_document_that_resumes_without_its_first_tokens():
    layer = megattn.SparseSelfAttention(megattn.AttentionConfig(16, 2, window_size=(3, 0), first_tokens=2))
    hidden, cache = torch.randn(1, 8, 16), layer.new_cache(1, 20)
    ids = torch.tensor([[0, 0, 1, 0, 1, 1, 0, 1]])
    assert_close(
        torch.cat([layer(hidden[:, a:b], ids[:, a:b], cache=cache) for a, b in ((0, 3), (3, 4))], 1),
        layer(hidden, ids)[:, :4],
    )
    layer(hidden[:, 4:6], ids[:, 4:6], cache=cache)
    with pytest.raises(ValueError, match="resumes after another has begun"):
        layer(hidden[:, 6:7], ids[:, 6:7], cache=cache)
