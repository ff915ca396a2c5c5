"""The kernels through their JAX entry point, laid out as on real chips, in Pallas's interpreters."""

import dataclasses
import functools

import jax
import mosaic
import numpy as np
import oracle
import pytest
import torch
from kernel_cases import SMALL, STRICT, check, packed

import megattn.pallas
from megattn import Tiles, Tiling, masks
from megattn.core import narrowing
from megattn.pallas.kernel import launch
from megattn.pallas.plan import kernel_config, tables


@pytest.fixture
def layouts(monkeypatch):
    """The layouts that were chosen. Those that `layouts.wanted` rejects are passed over, as if VMEM were too small."""

    class Chosen(list):
        wanted = staticmethod(lambda layout: True)

    chosen, candidates = Chosen(), kernel_config._candidates
    monkeypatch.setattr(kernel_config, "_candidates", lambda *x: filter(chosen.wanted, candidates(*x)))
    monkeypatch.setattr(launch, "choose", lambda *x: chosen.append(kernel_config.choose(*x)) or chosen[-1])
    yield chosen
    jax.clear_caches()


@pytest.mark.parametrize(
    ("chip", "fields"),
    [
        ("v5e", {"heads": 2, "kv_heads": 1, "head_size": 128, "value_size": 128, "dtype": torch.bfloat16}),
        ("v6e", {"heads": 2, "kv_heads": 2, "head_size": 64, "value_size": 64, "options": {"softcap": 50.0}}),
    ],
)
def test_a_chips_own_layout(chip, fields, layouts):
    case = packed(1400, **fields)
    case.ids = (torch.tensor([[0] * 1300 + [1] * 100]),) * 2  # long enough for a step that needs no mask
    check(case, chip=chip, interpret=True)
    assert [layout.length_last for layout in layouts] == [chip == "v6e"] * 2


@pytest.mark.parametrize("buffers", [2, 1, 0], ids=["resident", "one buffer", "streamed"])
def test_no_race_and_no_read_out_of_bounds(buffers, layouts, capfd):
    layouts.wanted = lambda layout: layout.key_buffers == buffers
    case = packed(1100, heads=2, kv_heads=1, head_size=16, value_size=16)
    case.q_len, case.ids = 200, (torch.tensor([[1] * 150 + [-1] * 50]), torch.tensor([[0] * 140 + [1] * 960]))
    check(case, chip="v5e", tiling=SMALL, interpret=STRICT)
    assert "RACE" not in capfd.readouterr().out
    assert [layout.key_buffers for layout in layouts] == [buffers] * 2


@pytest.mark.parametrize("buffers", [2, 0], ids=["resident", "streamed"])
def test_two_cores_share_one_kv_head_without_a_race(buffers, layouts, capfd):
    layouts.wanted = lambda layout: layout.key_buffers == buffers
    cores = dataclasses.replace(STRICT, num_cores_per_device=2, random_seed=0)
    check(packed(300, heads=4, kv_heads=1, head_size=128, value_size=128), chip="v4", tiling=SMALL, interpret=cores)
    assert "RACE" not in capfd.readouterr().out
    assert [layout.split for layout in layouts] == [1, 2]


def test_the_interpreter_does_report_a_race(layouts, monkeypatch, capfd):
    """With every axis parallel, two cores add to the same sums."""
    call = launch.Launch.call
    monkeypatch.setattr(launch.Launch, "call", lambda *x, ordered, **more: call(*x, ordered=0, **more))
    layouts.wanted = lambda layout: layout.streams
    cores = dataclasses.replace(STRICT, num_cores_per_device=2, random_seed=0)
    q = np.ones((1, 1, 512, 16), np.float32)
    jax.grad(lambda x: megattn.pallas.attention(q, x, q, interpret=cores).sum())(q).block_until_ready()
    assert "RACE" in capfd.readouterr().out


def test_streaming_under_a_mask_with_gaps(layouts):
    layouts.wanted = lambda layout: layout.streams
    check(oracle.random_case(4, q_len=300, k_len=1300, sinks=None), interpret=True)


@pytest.mark.parametrize(("buffers", "size"), [(2, 128), (0, 16)], ids=["resident", "streamed"])
def test_padding_is_cleared_in_vmem(buffers, size, layouts, capfd):
    layouts.wanted = lambda layout: layout.key_buffers == buffers
    ids = torch.tensor([[-1] * 130 + [0] * 150 + [-1] * 3 + [1] * 217 + [-1] * 12])
    case = oracle.causal_case(batch=1, heads=4, kv_heads=1, q_len=512, k_len=512, head_size=size, value_size=size)
    case.ids, case.in_padding, case.dtype = (ids, ids), np.nan, torch.bfloat16
    check(case, chip="v4", tiling=SMALL, interpret=dataclasses.replace(STRICT, num_cores_per_device=2, random_seed=0))
    assert "RACE" not in capfd.readouterr().out


def test_bfloat16_with_huge_scores_gives_the_winning_key_its_whole_gradient():
    case = oracle.causal_case(batch=1, heads=1, kv_heads=1, q_len=128, k_len=128, dtype=torch.bfloat16, gain=2.0**30)
    q, k, v, d_out, _ = (jax.numpy.asarray(x.float().numpy(), "bfloat16") for x in case.tensors())
    (d_v,) = jax.vjp(lambda v: megattn.pallas.attention(q, k, v, case.mask), v)[1](d_out)
    got, want = torch.tensor(np.asarray(d_v, np.float32)), oracle.expected(case)["d_v"]
    oracle.assert_close({"d_v": got}, {"d_v": want}, case.dtype)


@pytest.mark.parametrize("chip", ["v4", "v6e"])
def test_mosaic_lays_out_packed_documents_without_libtpu(chip):
    def gradients(x, ids):
        return jax.grad(lambda x: megattn.pallas.attention(x, x, x, masks.causal(), ids, chip=chip).sum())(x)

    shapes = jax.ShapeDtypeStruct((1, 2, 512, 128), "float32"), jax.ShapeDtypeStruct((1, 512), "int32")
    assert ["tpu.matmul" in text for text in mosaic.laid_out(chip, gradients, *shapes)] == [True, True]


WIDE = {"head_size": 128, "value_size": 128, "dtype": torch.bfloat16}


@pytest.mark.parametrize(
    ("buffers", "kv_heads", "softcap"),
    [(2, 1, None), (2, 2, 30.0), (0, 1, 30.0)],
    ids=["group", "two KV heads", "streamed"],
)
def test_filling_a_wide_matrix_unit(buffers, kv_heads, softcap, layouts, capfd):
    layouts.wanted = lambda layout: layout.key_buffers == buffers
    case = packed(700, heads=2, kv_heads=kv_heads, **WIDE, in_padding=np.nan, options={"softcap": softcap})
    case.q_len, case.ids = (
        200,
        (torch.tensor([[-1] * 5 + [1] * 195]), torch.tensor([[0] * 130 + [1] * 560 + [-1] * 10])),
    )
    check(case, chip="v6e", tiling=SMALL, interpret=STRICT)
    assert "RACE" not in capfd.readouterr().out
    assert [(x.ones_under_values, x.turned_sums) for x in layouts] == [(True, False), (False, True)]


@pytest.mark.parametrize("softcap", [None, 50.0])
def test_summing_rounded_weights_keeps_the_error_within_twice_plain_attentions(softcap, layouts):
    case = oracle.causal_case(
        batch=1, heads=2, kv_heads=1, q_len=512, k_len=512, **WIDE, stats=False, options={"softcap": softcap}
    )
    *inputs, d_out, _ = case.tensors()
    q, k, v = (x.clone().requires_grad_() for x in inputs)
    scores = q @ k.mT * 128**-0.5
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~case.visible(), -np.inf)
    out = scores.softmax(-1, dtype=torch.float32).bfloat16() @ v
    plain = out, *torch.autograd.grad(out, (q, k, v), d_out)

    *arrays, d_out = (jax.numpy.asarray(x.float().numpy(), "bfloat16") for x in (*inputs, d_out))
    options = {"softcap": softcap, "chip": "v6e", "tiling": SMALL, "interpret": True}
    out, pull = jax.vjp(lambda *x: megattn.pallas.attention(*x, case.mask, **options), *arrays)
    exact = oracle.expected(case)
    for name, ours, theirs in zip(("out", "d_q", "d_k", "d_v"), (out, *pull(d_out)), plain, strict=True):
        assert (torch.tensor(np.asarray(ours, np.float64)) - exact[name]).norm() < 2 * (theirs - exact[name]).norm(), (
            name
        )
    assert layouts[0].ones_under_values


@pytest.mark.parametrize(
    ("chip", "heads", "q_len", "k_len", "size", "has_ids", "streams"),
    [
        ("v6e", 6, 1, 700, 128, False, False),
        ("v5e", 6, 5, 2048, 128, True, True),
        ("v4", 8, 32, 300, 16, True, False),
        ("v6e", 2, 3, 2048, 16, True, True),
    ],
)
def test_a_groups_few_queries_share_one_tile(chip, heads, q_len, k_len, size, has_ids, streams, layouts, capfd):
    case = oracle.causal_case(heads=heads, kv_heads=2, q_len=q_len, k_len=k_len, head_size=size, value_size=size)
    if has_ids:
        ids = torch.tensor([[0] * 100 + [1] * (k_len - 102) + [2] * 2, [3] * (k_len - 1) + [-1]])
        case.ids, case.in_padding = (ids[:, -q_len:], ids), np.nan
    q, k, v, *_ = (jax.numpy.asarray(x.numpy()) for x in case.spoiled_tensors())
    ids = case.ids and tuple(x.numpy() for x in case.ids)
    out = megattn.pallas.attention(q, k, v, case.mask, ids, chip=chip, interpret=STRICT)
    oracle.assert_close({"out": torch.tensor(np.asarray(out))}, {"out": oracle.expected(case)["out"]}, case.dtype)
    assert "RACE" not in capfd.readouterr().out
    assert [(layout.folded, layout.streams) for layout in layouts] == [(heads // 2, streams)]


def test_folded_heads_keep_their_own_mods_statistics_and_dropout(layouts):
    case = oracle.causal_case(heads=6, kv_heads=2, q_len=3, k_len=301, sinks=torch.linspace(-1, 1, 6))
    case.captured = {"by_head": torch.randn(6), "by_query": torch.randn(2, 6, 3), "by_key": torch.randn(2, 301)}
    case.mods = lambda by_head, by_query, by_key: (
        lambda b, h, i, j: (i + j) % 3 > 0,
        lambda s, b, h, i, j: (s * by_query[b, h, i] + by_key[b, j]) * by_head[h] + ((h + i + j) % 5) / 4,
    )
    oracle.check(case, backend="pallas")
    outputs = []
    for backend in ("pallas", "reference"):
        torch.manual_seed(0)
        outputs.append(megattn.attention(*case.tensors()[:3], case.mask, dropout=0.5, backend=backend))
    torch.testing.assert_close(*outputs)
    assert [layout.folded for layout in layouts] == [3, 1, 3]  # The backward pass does not fold.


def test_decoding_fetches_no_key_beyond_a_length_that_a_tensor_holds(layouts):
    q, (k, v) = torch.randn(2, 4, 1, 16), torch.randn(2, 2, 1, 1024, 16)
    for offsets in ([130, 700], [511, 0]):
        want = [
            oracle.dense_attention(q[[n]], k[[n]], v[[n]], torch.arange(1024) <= at)[0] for n, at in enumerate(offsets)
        ]
        beyond = (torch.arange(1024) // 128 > torch.tensor(offsets)[:, None] // 128)[:, None, :, None]
        spoiled = (x.masked_fill(beyond, np.nan) for x in (k, v))
        got = megattn.attention(q, *spoiled, masks.causal(), q_offset=torch.tensor(offsets), backend="pallas")
        torch.testing.assert_close(got, torch.cat(want))
    assert [(layout.folded, layout.streams) for layout in layouts] == [(4, True)]  # It was traced only once.


@pytest.mark.parametrize(("chip", "q_len"), [("v6e", 512), ("v6e", 1), ("v5e", 5), ("v4", 5)])
def test_mosaic_lays_out_bfloat16_training_and_decoding(chip, q_len):
    def gradients(q, k, ids):
        attend = functools.partial(
            megattn.pallas.attention, mask=masks.causal(), segment_ids=(ids[:, -q_len:], ids), chip=chip
        )
        return jax.grad(lambda *x: attend(*x).sum(), (0, 1, 2))(q, k, k) if q_len == 512 else attend(q, k, k)

    shapes = ((1, 2, q_len, 128), "bfloat16"), ((1, 1, 2048, 128), "bfloat16"), ((1, 2048), "int32")
    texts = mosaic.laid_out(chip, gradients, *(jax.ShapeDtypeStruct(*each) for each in shapes))
    assert ["tpu.matmul" in text for text in texts] == [True] * (1 + (q_len == 512))


def test_a_tiling_is_obeyed(layouts):
    tiling = Tiling(Tiles(256, 384, 4), Tiles(128, 128, 1))
    check(packed(520, batch=2), tiling=tiling)
    assert [(x.block_q, x.block_kv_sizes[0], x.heads) for x in layouts] == [(256, 384, 4), (128, 128, 1)]


def test_tables_that_outgrow_scalar_memory_are_coarsened(monkeypatch):
    monkeypatch.setattr(tables, "SMEM_WORDS", 40)  # four query tiles of four runs would take 69
    layout = np.indices((4, 8)).sum(0) % 2 == 0
    case = oracle.Case(batch=1, q_len=512, k_len=1024, mask=masks.blocks(layout, 128))
    case.predicate = lambda h, i, j: layout[(i - 512) // 128, j // 128]
    check(case)


def test_tiles_across_documents_are_skipped_in_each_row():
    ids = np.stack([np.arange(8192) // 512, np.zeros(8192)]).astype(np.int32)[:, None]
    start, stop = (
        narrowing.key_ranges([narrowing.shared_documents(ids, ids, 512, np)])[:2, ..., 0] // 4
    )  # in tiles of 512
    assert (np.minimum(stop, np.arange(1, 17)) - start).sum(1).tolist() == [16, 136]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"chip": "v3"}, ValueError, "supports v4, v5e, v5p, v6e, tpu7x, not 'v3'.*backend='blockwise'"),
        ({"k": np.zeros((1, 1, 8, 8), np.float16)}, TypeError, "got float32, float16 and float32"),
        ({"segment_ids": np.zeros((1, 8))}, TypeError, "must be integers that fit int64, got float64"),
        ({"tiling": Tiling(Tiles(128, 128, 3))}, ValueError, r"Tiles.heads is 3.* one of \[1, 2\]"),
        (
            {"tiling": Tiling(Tiles(4096, 4096, 2)), "chip": "v4"},
            ValueError,
            r"needs \d+ MiB of VMEM.* v4 has 16: choose smaller tiles",
        ),
    ],
)
def test_bad_input_is_refused_by_value(change, error, words):
    q, kv = np.zeros((1, 2, 8, 8), np.float32), np.zeros((1, 1, 8, 8), np.float32)
    with pytest.raises(error, match=words):
        megattn.pallas.attention(**{"q": q, "k": kv, "v": kv} | change)
