"""Context parallelism on torch_xla's virtual devices. The functions without `test_` run in the SPMD process."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
import torch
from shared_cases import SMALL, every_lookup, odd_lengths_and_every_mask
from xla_meshes import SHUFFLED, kernel_operands, make_mesh, xs

import megattn
from megattn import masks
from megattn.core.schedule import Axis, schedule
from megattn.core.split import STRATEGIES, Split
from megattn.estimator.step.compiler import compile_graph
from megattn.hardware import devices, xla_compat


def windowed_documents():
    ids = torch.tensor([[0] * 700 + [1] * 900 + [2] * 448, [4] * 30 + [2] * 1990 + [-1] * 28])
    case = oracle.Case(2, 4, 1, 2048, 2048, head_size=16, value_size=16, ids=(ids, ids), options={"softcap": 20.0})
    case.mask, case.predicate = masks.window(199), lambda h, i, j: (j <= i) & (i - j < 200)
    return case


@functools.cache
def expected(make_case):
    return oracle.expected(make_case())


def check_case(make_case, axes, strategy, backend="pallas", order=None, balanced=False, **options):
    roles = {"batch": "data", "heads": "tensor", "sequence": "context"}
    roles = {role: axis for role, axis in roles.items() if axis in axes}
    sharding = megattn.Sharding(make_mesh(order, **axes), **roles, strategy=strategy, balanced=balanced)
    case = make_case()
    assert (sharding.token_order(case.q_len) != np.arange(case.q_len)).any() == balanced
    oracle.assert_close(
        oracle.actual(case, "xla", backend=backend, sharding=sharding, **options), expected(make_case), case.dtype
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("balanced", [False, True], ids=["natural", "balanced"])
def test_windows_and_documents(spmd, strategy, balanced):
    order = None if balanced else SHUFFLED
    spmd(check_case, windowed_documents, {"data": 2, "context": 4}, strategy, order=order, balanced=balanced)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_odd_lengths_and_every_mask_on_all_three_axes(spmd, strategy):
    spmd(check_case, odd_lengths_and_every_mask, {"context": 2, "data": 2, "tensor": 2}, strategy, tiling=SMALL)


def lowest_biases_and_nan_in_padding():
    ids, bias = torch.tensor([[-1] * 70 + [0] * 400 + [-1] * 42]), torch.zeros(512)
    bias[:200], bias[200:400] = torch.finfo(torch.float32).min, -1e30
    case = oracle.causal_case(batch=1, heads=2, kv_heads=2, q_len=512, k_len=512, head_size=16, value_size=16)
    case.ids, case.in_padding, case.captured = (ids, ids), np.nan, {"bias": bias}
    case.mods = lambda bias: (None, lambda s, b, h, i, j: s + bias[j])
    return case


@pytest.mark.parametrize(("strategy", "backend"), [*[(x, "pallas") for x in STRATEGIES], ("all_gather", "blockwise")])
def test_extreme_values_across_shards(spmd, strategy, backend):
    spmd(check_case, lowest_biases_and_nan_in_padding, {"data": 1, "spare": 4, "context": 2}, strategy, backend)


def mods_and_documents():
    case = every_lookup(q_len=300, k_len=530)
    ids = oracle.random_ids(random.Random(3), 2, 530)
    case.ids = ids[:, -300:], ids
    return case


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_mods_see_global_indices_and_their_tensors_get_whole_gradients(spmd, strategy):
    order = SHUFFLED if strategy == "ulysses" else None
    spmd(check_case, mods_and_documents, {"context": 2, "data": 2, "tensor": 2}, strategy, order=order, tiling=SMALL)


def test_mods_on_a_plain_torch_back_end(spmd):
    axes = {"context": 2, "data": 2, "tensor": 2}
    spmd(check_case, mods_and_documents, axes, "all_gather", "blockwise", order=SHUFFLED)


def check_random_mesh(seed):
    rng = random.Random(seed)
    sizes = rng.choice([(2, 2, 2), (1, 4, 2), (2, 1, 4), (1, 2, 4)])
    axes = dict(rng.sample(list(zip(("data", "tensor", "context"), sizes, strict=True)), 3))
    case = oracle.random_case(seed, batch=2, heads=8, kv_heads=rng.choice([1, 2, 4]))
    check_case(lambda: case, axes, STRATEGIES[seed % 3], order=rng.sample(range(8), 8))


@pytest.mark.parametrize("seed", range(3))
def test_random_cases_on_random_meshes(spmd, seed):
    spmd(check_random_mesh, seed)


def causal_documents():
    ids = torch.tensor([[0] * 1500 + [1] * 548])
    return oracle.causal_case(batch=1, heads=2, kv_heads=1, q_len=2048, k_len=2048, head_size=16, ids=(ids, ids))


def test_a_ring_of_eight_makes_every_hop(spmd):
    spmd(check_case, causal_documents, {"context": 8}, "ring", order=SHUFFLED)


def check_fine_chunks(strategy):
    sharding = megattn.Sharding(
        make_mesh(None, spare=4, context=2), None, None, "context", strategy, True, chunk_size=128
    )
    ids = torch.tensor([[0] * 300 + [1] * 1000 + [2] * 200 + [-1] * 36])
    case = oracle.causal_case(batch=1, heads=2, kv_heads=1, q_len=1536, k_len=1536, head_size=16, ids=(ids, ids))
    case.mask, case.predicate = masks.window(700), lambda h, i, j: (j <= i) & (i - j <= 700)
    case.mods = lambda: (None, lambda s, b, h, i, j: s + (j - i) / 200)
    assert (sharding.token_order(1536)[::128] // 128).tolist() == [0, 3, 4, 7, 8, 11, 1, 2, 5, 6, 9, 10]
    oracle.assert_close(
        oracle.actual(case, "xla", backend="pallas", sharding=sharding), oracle.expected(case), case.dtype
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_shard_can_hold_many_small_chunks(spmd, strategy):
    spmd(check_fine_chunks, strategy)


@pytest.mark.parametrize(
    ("length", "chunk"), [(4096, 256), (3072, 256), (2560, 640), (1536, 384), (512, 128), (500, 500)]
)
def test_a_length_that_the_chunk_size_does_not_suit_gets_longer_chunks(length, chunk):
    split = Split(("x",), (2,), (0, 1), sequence=("x",), balanced=True, chunk_size=256)
    order = split.token_order(length)
    assert sorted(order) == list(range(length)) and np.argmax(np.r_[np.diff(order), 0] != 1) + 1 == chunk
    assert order.tolist() == [token for shard in (0, 1) for piece in split.pieces(shard, length) for token in piece]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"chunk_size": 100, "balanced": True}, "multiple of 128"), ({"chunk_size": 128}, "balanced=True")],
)
def test_a_chunk_size_that_cannot_be_honoured_is_refused(options, words):
    mesh = SimpleNamespace(axis_names=("x",), mesh_shape=(2,), device_ids=(0, 1))
    with pytest.raises(ValueError, match=words):
        megattn.Sharding(mesh, sequence="x", **options)


def short_documents():
    ids = torch.tensor([[0] * 300 + [1] * 212, [2] * 500 + [-1] * 12])
    return oracle.causal_case(q_len=512, k_len=512, ids=(ids, ids))


def test_a_plain_torch_back_end_in_balanced_order(spmd):
    spmd(check_case, short_documents, {"data": 2, "context": 2, "tensor": 2}, "all_gather", "blockwise", balanced=True)


def test_the_causal_load_is_balanced_over_eight_shards():
    split = Split(("context",), (8,), tuple(range(8)), sequence=("context",), balanced=True)
    work = []
    for tokens in split.token_order(32768).reshape(8, 2, -1):
        queries = Axis(tuple(range(piece[0], piece[-1] + 1) for piece in tokens), 256)
        work.append(schedule(masks.causal(), queries, Axis.whole(32768, 128), 0).live_tiles)
    assert max(work) <= 1.1 * np.mean(work)


def export_ring(mask):
    mesh = make_mesh(context=8)
    q, k, v = (torch.zeros(1, 2, 32768, 128, dtype=torch.bfloat16).to("xla") for _ in range(3))
    for x in (q, k, v):
        xs.mark_sharding(x, mesh, (None, None, "context", None))
    tiling = megattn.Tiling(megattn.Tiles(256, 128, 1))  # small, to compile quickly
    with devices.lowering_for("v5e"):
        sharding = megattn.Sharding(mesh, sequence="context", strategy="ring", balanced=True)
        return xla_compat.export_graph([megattn.attention(q, k, v, mask, sharding=sharding, tiling=tiling)])


@pytest.mark.libtpu
def test_the_ring_skips_hops_that_the_mask_rules_out(spmd):
    hlo = compile_graph(spmd(export_ring, masks.window(100)), "v5e:2x4").hlo
    assert kernel_operands(hlo) == [["1,2,4096,128"] * 3] * 3  # its own keys, and those of each neighbour
    assert hlo.count(" collective-permute-start(") == 4
    assert " while(" not in hlo


@pytest.mark.libtpu
def test_the_ring_overlaps_its_transfers_and_gathers_nothing(spmd):
    hlo = compile_graph(spmd(export_ring, masks.causal()), "v5e:2x4").hlo
    assert " all-gather" not in hlo
    (loop,) = (part for part in hlo.split("\n\n") if "tpu_custom_call" in part and "ENTRY" not in part)
    before_the_kernel = loop[: loop.index("tpu_custom_call")]
    assert before_the_kernel.count(" collective-permute-start(") == 2  # the next hop's k and v
    assert " collective-permute-done(" not in before_the_kernel
