"""Attention dropout. The kept set is read from the output alone, with one-hot values."""

import math

import numpy as np
import oracle
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import megattn

RATE = 0.25
LENGTH = 256
CASE = oracle.causal_case(value_size=LENGTH, stats=False)  # one shape for all the tests, and so one trace
VISIBLE = CASE.visible().expand(CASE.batch, -1, -1, -1)
TILES = megattn.Tiling(megattn.Tiles(128, 128, 1), megattn.Tiles(128, 128, 1))


@pytest.fixture(params=["blockwise", "pallas"])
def options(request):
    """The kernel gets several tiles, so that one which repeated its pattern in each would show."""
    return {"backend": request.param, "dropout": RATE} | ({"tiling": TILES} if request.param == "pallas" else {})


def weights(device="cpu", **options):
    """Attention weights for equal scores, as multiples of what they are without dropout."""
    q, k = (torch.zeros_like(x).to(device) for x in CASE.tensors()[:2])
    v = torch.eye(LENGTH).repeat(CASE.batch, CASE.kv_heads, 1, 1).to(device)
    return megattn.attention(q, k, v, CASE.mask, **options) * torch.arange(1, LENGTH + 1).to(device)[:, None]


def assert_share(events, chance):
    """Within five standard deviations."""
    assert abs(events.double().mean() - chance) < 5 * math.sqrt(chance * (1 - chance) / events.numel())


def assert_independent(first, second):
    assert_share(first == second, RATE**2 + (1 - RATE) ** 2)


def test_the_keep_rate_and_the_scale_of_what_is_kept(options):
    torch.manual_seed(0)
    got = weights(**options)
    kept = got > 0
    assert not kept[~VISIBLE].any()
    torch.testing.assert_close(got[kept], torch.full_like(got[kept], 1 / (1 - RATE)))
    assert_share(kept[VISIBLE], 1 - RATE)
    for head in kept.flatten(0, 1):
        assert_share(head[VISIBLE[0, 0]], 1 - RATE)


def test_the_mean_of_many_draws_is_attention_without_dropout(options):
    torch.manual_seed(0)
    (q, k, v, *_), draws = CASE.tensors(), 64
    mean = sum(megattn.attention(q, k, v, CASE.mask, **options) for _ in range(draws)) / draws
    plain = oracle.dense_attention(q.double(), k.double(), torch.eye(LENGTH).double().expand_as(v), VISIBLE)[0]
    v = v.double().repeat_interleave(CASE.heads // CASE.kv_heads, 1)
    deviation = (plain**2 @ v**2 * RATE / (1 - RATE) / draws).sqrt()
    errors = (mean - plain @ v) / deviation
    assert errors.square().mean() == pytest.approx(1, abs=0.1)
    assert (mean * (plain @ v)).sum() / (plain @ v).square().sum() == pytest.approx(1, abs=0.02)


def test_gradients_match_the_oracle_given_the_same_kept_set(options):
    torch.manual_seed(1)
    kept = weights(**options) > 0
    torch.manual_seed(1)
    oracle.assert_close(oracle.actual(CASE, **options), oracle.expected(CASE, kept.double() / (1 - RATE)), CASE.dtype)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_draws_the_same_set_again(options, reentrant):
    def attend(*qkv):
        return megattn.attention(*qkv, CASE.mask, **options).square()

    gradients = []
    for run in (attend, lambda *qkv: checkpoint(attend, *qkv, use_reentrant=reentrant)):
        torch.manual_seed(0)
        qkv = [x.requires_grad_() for x in CASE.tensors()[:3]]
        (run(*qkv) + run(*qkv)).sum().backward()
        gradients.append([x.grad for x in qkv])
    torch.testing.assert_close(*gradients)


def test_calls_rows_heads_and_tiles_are_independent_and_torchs_seed_decides(options):
    torch.manual_seed(0)
    first, second = (weights(**options) > 0 for _ in range(2))  # two layers, or two steps
    assert_independent(first[VISIBLE], second[VISIBLE])
    for dim in (0, 1):
        assert_independent(first.select(dim, 0)[VISIBLE.select(dim, 0)], first.select(dim, 1)[VISIBLE.select(dim, 1)])
    corner = VISIBLE[..., :128, :128]
    assert_independent(first[..., :128, :128][corner], first[..., 128:, 128:][corner])
    torch.manual_seed(0)
    assert torch.equal(weights(**options) > 0, first)


def test_torch_xlas_checkpointing_draws_the_same_set_again():
    torch_xla = pytest.importorskip("torch_xla")
    from torch_xla.utils.checkpoint import checkpoint as xla_checkpoint

    def attend(q, k, v):
        return megattn.attention(q, k, v, CASE.mask, dropout=RATE, backend="pallas")

    q, k = (x.to("xla") for x in CASE.tensors()[:2])
    v = torch.eye(LENGTH).repeat(CASE.batch, CASE.kv_heads, 1, 1).to("xla").requires_grad_()
    out = xla_checkpoint(attend, q, k, v)  # the weights, so each key's gradient is the sum of its column
    out.sum().backward()
    torch_xla.sync()
    columns = out.detach().cpu().unflatten(1, (CASE.kv_heads, -1)).sum((2, 3))
    torch.testing.assert_close(v.grad.cpu()[..., 0], columns)


def draw_on_the_mesh():
    """Three steps of two layers and then the first again, on a mesh that splits the rows, the heads and the tokens."""
    import torch_xla
    from torch_xla.debug import metrics
    from torch_xla.distributed.spmd import Mesh

    sharding = megattn.Sharding(Mesh(np.arange(8), (2, 2, 2), ("a", "b", "c")), "a", "b", "c")
    steps = []
    for step in range(4):
        if step == 1:
            metrics.clear_all()
        if step in (0, 3):
            torch_xla.manual_seed(7)
        steps.append(torch.stack([weights("xla", dropout=RATE, backend="pallas", sharding=sharding) for _ in range(2)]))
        torch_xla.sync(wait=True)
    compiles = metrics.counter_value("UncachedCompile"), metrics.counter_value("CachedCompile")
    return compiles, np.stack([x.cpu().numpy() > 0 for x in steps])


def test_on_xla_steps_layers_and_shards_differ_with_no_recompile(spmd):
    pytest.importorskip("torch_xla")
    compiles, kept = spmd(draw_on_the_mesh)
    assert compiles == (None, 3)
    kept = torch.from_numpy(kept)[..., :128]  # [step, layer, row, head, query, key]
    assert torch.equal(kept[0], kept[3])
    seen = VISIBLE[..., :128].expand_as(kept)
    assert_share(kept[:3][seen[:3]], 1 - RATE)
    for dim, other in ((0, 1), (1, 1), (2, 1), (3, 2), (4, 128)):
        size = 128 if dim == 4 else 1
        both = seen[:3].narrow(dim, 0, size)
        assert_independent(kept[:3].narrow(dim, 0, size)[both], kept[:3].narrow(dim, other, size)[both])
