"""What the conformance suite leaves of `flex`. Its unfused form reads no tile lists, so they are tested here."""

import math
import operator
import random

import oracle
import pytest
import stand_ins
import torch
from shared_cases import every_lookup, odd_lengths_and_every_mask
from torch.nn.attention.flex_attention import create_block_mask

import megattn
from megattn import masks
from megattn.backends.custom_op import OpJob
from megattn.backends.flex import kernel
from megattn.backends.flex import tiles as _tiles
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.serialization import serialize
from megattn.core.settings import Settings, Shard
from megattn.core.traced_call import with_mods


def attend(case, function=megattn.attention):
    mask_mod, score_mod = case.mods(**case.captured) if case.mods else (None, None)
    mask = case.mask
    if mask_mod:
        mask = masks.from_mod(mask_mod) if mask is None else mask & masks.from_mod(mask_mod)
    return function(*case.tensors()[:3], mask, case.ids, score_mod=score_mod, backend="flex", **case.options)


def packed(length, size, **fields):
    ids = torch.stack([torch.arange(length) // size, torch.arange(length) // (2 * size) - 1])
    return oracle.causal_case(q_len=length, k_len=length, ids=(ids, ids), stats=False, **fields)


def cells_of(counts, indices):
    listed = torch.arange(indices.shape[-1]) < counts[..., None]
    return torch.zeros(indices.shape, dtype=torch.bool).scatter(-1, indices.long(), listed)


def listed_tiles(case, monkeypatch):
    """The partial and the full tiles that FlexAttention is given."""
    given = []

    def record(q, k, v, lists, operands):
        given.extend(lists)
        return q.new_zeros(*q.shape[:3], v.shape[3]), None, None

    monkeypatch.setattr(kernel, "_compiled", lambda *_: record)
    attend(case)
    partial, full, partial_by_key, full_by_key = map(cells_of, given[::2], given[1::2])
    assert torch.equal(partial_by_key, partial.mT) and torch.equal(full_by_key, full.mT)
    assert all(x.is_contiguous() and x.dtype == torch.int32 for x in given)
    return partial, full


def true_tiles(case):
    visible = case.visible()
    if case.mods and (mask_mod := case.mods(**case.captured)[0]):
        visible = visible & oracle.on_all_pairs(mask_mod, (case.batch, case.heads, case.q_len, case.k_len))
    return tiles_of(visible)


def tiles_of(visible):
    """Those with some visible pair, and those with no other."""
    padded = torch.nn.functional.pad(visible, (0, -visible.shape[3] % 128, 0, -visible.shape[2] % 128))
    tiles = padded.unflatten(3, (-1, 128)).unflatten(2, (-1, 128))
    return tiles.any((3, 5)), tiles.all((3, 5))


@pytest.mark.parametrize("seed", range(60))
def test_the_lists_hold_every_live_tile_once_and_call_no_partial_one_full(seed, monkeypatch):
    case = every_lookup(q_len=300, k_len=600) if seed == 0 else oracle.random_case(seed)
    (partial, full), (some, every) = listed_tiles(case, monkeypatch), true_tiles(case)
    assert not (partial & full).any()
    assert ((partial | full) >= some).all() and (full <= every).all()


@pytest.mark.parametrize("as_mod", [False, True], ids=["segment ids", "captured by a mask_mod"])
def test_packed_documents_get_the_tiles_of_create_block_mask(as_mod, monkeypatch):
    ids = torch.stack([torch.arange(2000) // 300, torch.arange(2000) // 777])

    def same_document(b, h, q_idx, kv_idx):
        return (q_idx >= kv_idx) & (ids[b, q_idx] == ids[b, kv_idx])

    fields = {"mods": lambda: (same_document, None)} if as_mod else {"ids": (ids, ids), "mask": masks.causal()}
    partial, full = listed_tiles(oracle.Case(q_len=2000, k_len=2000, **fields), monkeypatch)
    want = create_block_mask(same_document, 2, None, 2000, 2000, "cpu")
    assert torch.equal(partial, cells_of(want.kv_num_blocks, want.kv_indices))
    assert torch.equal(full, cells_of(want.full_kv_num_blocks, want.full_kv_indices))


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod])
def test_a_divisor_whose_range_in_a_tile_starts_at_0(divide, monkeypatch):
    odd = torch.arange(256) % 2

    def mask_mod(b, h, q_idx, kv_idx):
        return divide(q_idx - kv_idx, odd[kv_idx] + (kv_idx + 1) % 2) < 1  # the divisor is always 1

    case = oracle.Case(mods=lambda: (mask_mod, None))
    (partial, full), (some, every) = listed_tiles(case, monkeypatch), true_tiles(case)
    assert ((partial | full) >= some).all() and (full <= every).all()


def test_new_documents_are_filtered_with_no_read_to_the_host():
    """Meta tensors have no values to read."""
    x, ids = torch.empty(2, 4, 1000, 16, device="meta"), torch.empty(2, 1000, dtype=torch.int64, device="meta")
    call = Call(Settings(masks.window(300)), Operands(x, x, x, ids, ids))
    assert [tuple(x.shape) for x in _tiles.tables(call)] == [(2, 1, 8), (2, 1, 8, 8)] * 4


@pytest.mark.stacks("xla", "torch-tpu")
def test_the_compiled_kernel_equals_the_oracle_and_serves_new_documents():
    def check(case):
        oracle.assert_close({"out": attend(case)}, {"out": oracle.expected(case)["out"]}, case.dtype)

    case = every_lookup(q_len=300, k_len=420, stats=False)
    ids = oracle.random_ids(random.Random(3), 2, 420).long()
    case.ids = ids[:, -300:], ids
    check(case)
    with torch.compiler.set_stance("fail_on_recompile"):
        ids = torch.arange(420).repeat(2, 1) // 256
        case.ids = ids[:, -300:], ids
        check(case)
        q, k, v = case.tensors()[:3]  # NaN in a visited tile would reach the output, even with weights of 0
        v[:, :, :256] = math.nan
        out = attend(case, lambda *x, **options: megattn.attention(q, k, v, *x[3:], **options))
    assert out[:, :, 256:].isfinite().all()


def test_odd_lengths_and_a_mask_for_each_head():
    with stand_ins.flex_as_on_cuda():
        oracle.check(odd_lengths_and_every_mask(), backend="flex")


def test_gradients_and_sinks_in_eager_mode_with_nothing_replaced():
    case = packed(300, 100, sinks=torch.linspace(-1, 2, 4), options={"softcap": 2.0})
    if torch.__version__ < "2.13":
        oracle.check(case, backend="flex")
    else:
        with pytest.raises(ValueError, match="'flex' has no backward pass on cpu"):
            oracle.check(case, backend="flex")


def test_a_hidden_pair_sends_a_captured_tensor_no_nan():
    def with_guard(guard):
        def build(gain):
            return None, lambda s, b, h, i, j: s * gain[h] * torch.log(guard(1.0 + i - j))

        return oracle.causal_case(batch=1, q_len=40, k_len=40, captured={"gain": torch.ones(4)}, mods=build)

    with stand_ins.flex_as_on_cuda():
        got = oracle.actual(with_guard(lambda x: x), backend="flex")
    oracle.assert_close(got, oracle.expected(with_guard(lambda x: x.clamp(min=1))), torch.float32)


@pytest.mark.stacks("xla", "torch-tpu")
def test_a_callers_torch_compile_takes_two_configurations_into_one_graph():
    cases = [odd_lengths_and_every_mask(), packed(200, 70, options={"softcap": 2.0})]
    cases[0].sinks = None
    arguments = [(*case.tensors()[:3], case.mask, case.ids, None, case.options.get("softcap")) for case in cases]

    def both(first, second):
        return megattn.attention(*first, backend="flex"), megattn.attention(*second, backend="flex")

    for case, out in zip(cases, torch.compile(both, backend="aot_eager", fullgraph=True)(*arguments), strict=True):
        oracle.assert_close({"out": out}, {"out": oracle.expected(case)["out"]}, case.dtype)


def test_the_table_op_declares_its_shapes_rightly():
    case = odd_lengths_and_every_mask()
    for ids in (case.ids, (None, None)):
        names, tensors = Operands(*case.tensors()[:3], *ids).flatten()
        job = serialize(OpJob(Settings(case.mask), names, "flex"))
        torch.library.opcheck(_tiles._tables_op, (job, tensors), test_utils="test_faketensor")


def test_tables_made_in_inference_mode_serve_training_later():
    case = oracle.Case(q_len=131, k_len=131, mask=masks.blocks([[1, 0], [1, 1]], 70))
    case.predicate = lambda h, i, j: j // 70 <= i // 70
    with stand_ins.flex_as_on_cuda():
        with torch.inference_mode():
            attend(case, megattn.attention_with_stats)
        oracle.check(case, backend="flex")


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (megattn.attention, torch.zeros(1, 1, 8, 16, dtype=torch.float64), "no float64: use backend='auto'"),
        (megattn.attention_with_stats, torch.zeros(1, 1, 8, 16), "no row maxima on cpu"),
        (megattn.attention, torch.zeros(1, 1, 8, 16, device="meta"), "no kernel for meta"),
    ],
)
def test_what_it_lacks_is_refused_by_name(function, x, words):
    with pytest.raises(ValueError, match=words):
        function(x, x, x, backend="flex")


def test_a_shard_sees_the_indices_of_the_whole_call():
    """As a rank of a DeviceMesh calls it: the second row, the last two heads, and queries that start inside a tile."""
    case = every_lookup(
        q_len=300, k_len=420, mask=masks.window(150), predicate=lambda h, i, j: (j <= i) & (i - j <= 150)
    )
    mask_mod, score_mod = case.mods(**case.captured)
    q, k, v = case.tensors()[:3]
    whole = with_mods(Call(Settings(case.mask & masks.from_mod(mask_mod), 0.25, 5.0), Operands(q, k, v)), score_mod)
    captured = tuple(x[len(x) // 2 :, x.shape[1] // 2 :] for x in whole.operands.captured)
    settings = whole.settings._replace(shard=Shard(1, 2, 100, 4, 300), needs_lse=True)
    call = Call(settings, Operands(q[1:, 2:, 100:], k[1:, 1:], v[1:, 1:], captured=captured))
    visible = case.visible() & oracle.on_all_pairs(mask_mod, (2, 4, 300, 420))
    (some, every), lists = tiles_of(visible[1:, 2:, 100:]), _tiles.tables(call)
    partial, full = cells_of(*lists[:2]), cells_of(*lists[2:4])
    assert ((partial | full) >= some).all() and (full <= every).all() and not (partial | full).all()
    out = kernel.attend(call).out
    oracle.assert_close({"out": out}, {"out": oracle.expected(case)["out"][1:, 2:, 100:]}, case.dtype)
