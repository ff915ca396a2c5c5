"""The parts of a step's estimate, on programs and rows that are small enough to work out by hand."""

import base64

import numpy as np
import pytest

from megattn.bench.workloads import Workload
from megattn.config.schema import MeshConfig
from megattn.estimator.hlo import Program, take_inventory
from megattn.estimator.step.analytical import AnalyticalSchedule, temporary_bytes
from megattn.estimator.step.costs import Costs, Replay
from megattn.estimator.step.kernel_time import (
    Documents,
    Visits,
    context_pieces,
    documents_of,
    fitted_prices,
    sample_rows,
    shares_of,
)
from megattn.hardware.chips import find_slice
from megattn.layers.config import AttentionConfig
from megattn.training.run_config import load_config

MIB = 2**20
X, SHARD = "bf16[4096,4096]{1,0:T(8,128)(2,1)}", "bf16[64,4096]{1,0:T(8,128)(2,1)}"  # 32 MiB, and a 64th of that
ALL = "channel_id=1, replica_groups=[1,64]<=[64]"
BODY = base64.b64encode(b"\0megattn_forward\0").decode()
KERNEL = f'custom_call_target="tpu_custom_call", backend_config={{"custom_call_config":{{"body":"{BODY}"}}}}'
# On v6e:8x8 a chip sends along two links of 90 GB/s, and a message makes 16 hops.
GATHER = 16e-6 + 32 * MIB * 63 / 64 / 180e9
REDUCE = 16e-6 + 2 * 32 * MIB * 63 / 64 / 180e9
MATMUL, PASS = 2 * 4096**3 / (0.8 * 918e12), 32 * MIB / (0.7 * 1.64e12)


def cycles(count):
    return f'backend_config={{"window_config":{{"estimated_cycles":"{count}"}}}}'


def module(entry, **others):
    def computation(name, lines):
        return f"%{name} () -> () {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n\n"

    parts = [computation(name.replace("_", "-"), lines) for name, lines in others.items()]
    inputs = [f"%x = {X} parameter(0)", f"%w = {SHARD} parameter(1)"]
    return "HloModule step, is_scheduled=true\n\n" + "".join(parts) + "ENTRY " + computation("main", inputs + entry)


A, B = f"%a = {X} parameter(0)", f"%b = {X} parameter(1)"
PRODUCT = [A, B, f"ROOT %c = {X} convolution(%a, %b), dim_labels=bf_io->bf"]
CHAINED = f'%g = {X} all-gather(%s), {ALL}, dimensions={{0}}, frontend_attributes={{chain_id="0"}}'
SCHEDULES = {
    "the compiler's cycles, or else a roofline": (
        module(
            [
                f"%f = {X} fusion(%x, %x), kind=kOutput, calls=%product, {cycles(1_750_000)}",
                f"%g = {X} fusion(%x, %f), kind=kOutput, calls=%product, {cycles(2**63 - 1)}",
                f"%h = {X} copy(%g), {cycles(0)}",
                "%i = bf16[4096,4096]{1,0:T(8,128)(2,1)S(1)} negate(%h)",
            ],
            product=PRODUCT,
        ),
        {"matmuls": 1e-3 + MATMUL, "elementwise": 3 * PASS},
    ),
    "a window that stands for summed heads": (
        module(
            [
                "%q = bf16[32,4096,128]{2,1,0} bitcast(%x)",
                "%o = bf16[1,4096,4096]{2,1,0} convolution(%q, %q), window={size=32}, dim_labels=0bf_0oi->0bf",
            ]
        ),
        {"matmuls": MATMUL},
    ),
    "slices and updates in place": (
        module(
            [f"%f = {X} fusion(%x, %x), kind=kLoop, calls=%shift"],
            shift=[
                *(A, B, "%n = s32[] constant(0)"),
                f"%s = {SHARD} dynamic-slice(%b, %n, %n), dynamic_slice_sizes={{64,4096}}",
                f"ROOT %u = {X} dynamic-update-slice(%a, %s, %n, %n)",
            ],
        ),
        {"elementwise": 2 * PASS / 64},
    ),
    "blocking collectives": (
        module(
            [f"%r = {X} all-reduce(%x), {ALL}", f"%s = {SHARD} fusion(%x), kind=kCustom, calls=%all-reduce-scatter"],
            all_reduce_scatter=[A, f"%r = {X} all-reduce(%a), {ALL}", f"ROOT %s = {SHARD} slice(%r), slice={{[0:64]}}"],
        ),
        {"exposed_collectives": REDUCE + GATHER},
    ),
    "asynchronous pairs queue on the links": (
        module(
            [
                f'%s = (({X}), {X}, s32[]) call-start(%x), async_execution_thread="sparsecore", to_apply=%offloaded',
                f"%t = ({SHARD}, {X}) all-gather-start(%w), {ALL}, dimensions={{0}}",
                f"%f = {X} fusion(%x, %x), kind=kOutput, calls=%product",
                f"%e = {X} all-gather-done(%t)",
                f"%d = {X} call-done(%s)",
                f"%c = ({X}, {X}, u32[]) copy-start(%x)",
                f"%k = {X} copy-done(%c)",
            ],
            product=PRODUCT,
            offloaded=[A, f"ROOT %r = {X} all-reduce(%a), {ALL}"],
        ),
        {"matmuls": MATMUL, "exposed_collectives": REDUCE + GATHER - MATMUL, "elementwise": 0.7 * PASS},
    ),
    "a chain advances only in its own fusions": (
        module(
            [
                f"%async-collective-start = ({SHARD}, {X}) fusion(%w), kind=kCustom, calls=%ends",
                f"%f = {X} fusion(%x, %x), kind=kOutput, calls=%product",
                f"%g = {X} fusion(%x, %x, %w), kind=kOutput, calls=%carrier, {cycles(175_000)}",
                f"%async-collective-done = {X} fusion(%w), kind=kCustom, calls=%ends",
            ],
            product=PRODUCT,
            ends=[f"%s = {SHARD} parameter(0)", CHAINED],
            carrier=[f"%s = {SHARD} parameter(2)", CHAINED, *PRODUCT],
        ),
        {"matmuls": MATMUL + 1e-4, "exposed_collectives": GATHER - 1e-4},
    ),
    "a loop of kernels": (
        module(
            [f"%l = {X} while(%x), condition=%below, body=%layer"],
            below=["%n = s32[]{:T(128)} constant(7)"],
            layer=[A, f"ROOT %k = {X} custom-call(%a), {KERNEL}"],
        ),
        {"kernels": 7 * 0.002},
    ),
}


def seconds(kind, text, *options):
    program = Program(text)
    spent = kind(Costs(program, find_slice("v6e-64")), {"forward": 0.002}, *options).run(program.entry)
    return {name: value for name, value in spent.items() if value}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_replay_of_a_tpu_schedule(name):
    text, want = SCHEDULES[name]
    assert seconds(Replay, text) == pytest.approx(want)


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("blocking collectives", {"all-reduce": 32 * MIB, "reduce-scatter": MIB // 2}),
        ("asynchronous pairs queue on the links", {"all-reduce": 32 * MIB, "all-gather": 32 * MIB}),
        ("a chain advances only in its own fusions", {"all-gather": 32 * MIB}),
    ],
)
def test_each_form_of_a_collective_counts_once(name, want):
    inventory = take_inventory(SCHEDULES[name][0])
    assert inventory.collective_bytes == want and set(inventory.collectives.values()) == {1}


def dot(name, left, right):
    return f"%{name} = {X} dot(%{left}, %{right}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"


def test_a_chain_of_elementwise_operations_is_one_pass_or_part_of_a_matmul():
    wide = "f32[4096,4096]{1,0}"
    chain = [f"%c = {wide} convert(%x)", f"%m = {wide} multiply(%c, %c)", f"%y = {X} convert(%m)"]
    assert seconds(AnalyticalSchedule, module(chain), ()) == pytest.approx({"elementwise": 2 * PASS})
    fused = [*chain, dot("d", "y", "x"), f"%s = {X} add(%d, %x)"]
    assert seconds(AnalyticalSchedule, module(fused), ()) == pytest.approx({"matmuls": MATMUL})


def test_a_collective_overlaps_only_what_does_not_wait_for_it():
    lines = [dot("d", "x", "x"), dot("e", "d", "x"), dot("g", "x", "d"), f"%r = {X} all-reduce(%g), {ALL}"]
    text = module([*lines, f"ROOT %t = ({X}, {X}) tuple(%e, %r)"])
    assert seconds(AnalyticalSchedule, text, ())["exposed_collectives"] == pytest.approx(REDUCE)
    assert seconds(AnalyticalSchedule, text, ["all-reduce"])["exposed_collectives"] == pytest.approx(REDUCE - MATMUL)


def test_all_reduces_over_two_axes_are_priced_as_one():
    axis = "channel_id=1, replica_groups=[8,8]<=[64]"
    text = module([f"%r = {X} all-reduce(%x), {axis}", f"%s = {X} all-reduce(%r), {axis}"])
    assert seconds(AnalyticalSchedule, text, ()) == pytest.approx({"exposed_collectives": REDUCE})


def test_memory_counts_what_is_alive_at_once():
    """`kept` lives through the loop, which carries one buffer, and holds its own two at most."""
    pair, result = f"({X}, {X})", f"ROOT %t = ({X}) tuple(%f)"
    layer = [f"%p = {pair} parameter(0)", f"%a = {X} get-tuple-element(%p), index=0", dot("b", "a", "a")]
    layer += [dot("c", "b", "b"), dot("d", "c", "c"), f"ROOT %t = {pair} tuple(%d, %a)"]
    entry = [
        dot("dead", "x", "x"),
        dot("kept", "dead", "x"),
        dot("carry", "kept", "x"),
        f"%i = {pair} tuple(%carry, %x)",
    ]
    entry += [f"%l = {pair} while(%i), condition=%below, body=%layer", f"%e = {X} get-tuple-element(%l), index=0"]
    text = module([*entry, dot("f", "e", "kept"), result], below=["%n = s32[] constant(3)"], layer=layer)
    assert temporary_bytes(Program(text)) == 4 * 32 * MIB


def test_a_loop_gets_a_buffer_for_each_place_that_starts_from_the_same_zeros():
    def program(*zeros):
        kind = f"({', '.join([X] * len(zeros))})"
        entry = ["%n = bf16[] constant(0)", *(f"%{name} = {X} broadcast(%n)" for name in dict.fromkeys(zeros))]
        entry += [f"%i = {kind} tuple(%{', %'.join(zeros)})", f"%l = {kind} while(%i), condition=%below, body=%layer"]
        entry += [f"%e = {X} get-tuple-element(%l), index=0", "ROOT " + dot("f", "e", "x")]
        return module(entry, below=["%n = s32[] constant(3)"], layer=[f"ROOT %p = {kind} parameter(0)"])

    shared, apart = program("a", "a", "a"), program("a", "b", "c")
    assert temporary_bytes(Program(shared)) == temporary_bytes(Program(apart)) == 3 * 32 * MIB
    assert seconds(AnalyticalSchedule, shared, ()) == pytest.approx(seconds(AnalyticalSchedule, apart, ()))


def layer_of(work):
    window = work.window and (work.window - 1, 0)
    return AttentionConfig(work.heads * work.head_dim, work.heads, work.kv_heads, window_size=window)


def test_a_line_through_some_rows_prices_the_others():
    """The stand-in kernel takes 3 seconds for a tile, and 2 for each block of 128 keys that holds a visible pair."""

    def kernel(ids):
        visible = np.tril(ids[:, None] == ids).reshape(16, 128, 16, 128)
        return {"forward": 3 * 16 + 2 * visible.any((1, 3)).sum()}

    config, layer = load_config("tiny", ["data.seq_length=2048"]), layer_of(Workload())
    rows = sample_rows(config, layer, documents_of(config, "web"))
    assert len(rows) == 5 and fitted_prices(layer, rows, list(map(kernel, rows))) == {"forward": pytest.approx((3, 2))}

    ring = load_config("tiny", ["data.seq_length=8192", "mesh.context=4", "mesh.context_strategy=ring"])
    rows = sample_rows(ring, layer, documents_of(ring, "one"))
    assert fitted_prices(layer, rows, list(map(kernel, rows))) == {"forward": pytest.approx((3, 2))}


@pytest.mark.parametrize("window", [None, 700])
def test_each_hop_of_a_ring_gets_the_tiles_that_hold_a_visible_pair(window):
    mesh, lengths = (
        MeshConfig(context=4, context_strategy="ring", context_chunk_size=256),
        np.array([300, 2500, 90, 1206]),
    )
    ids, back = np.repeat(np.arange(4), lengths), np.arange(4096)[:, None] - np.arange(4096)
    visible = (ids[:, None] == ids) & (back >= 0) & (back < (window or 4096))
    held = [np.concatenate(pieces) for pieces in context_pieces(mesh, 4096)]
    want = [
        [visible[np.ix_(held[shard], held[shard - hop])].reshape(8, 128, 8, 128).any((1, 3)).sum() for hop in range(4)]
        for shard in range(4)
    ]
    layer = layer_of(Workload(heads=1, kv_heads=1, window=window))
    assert Visits(layer, mesh, 4096).of_row(lengths).tolist() == want


def test_a_ring_makes_no_call_for_a_hop_that_the_window_rules_out():
    layer, ring = layer_of(Workload(window=100)), MeshConfig(context=8, context_strategy="ring")
    assert Visits(layer, ring, 8192).of_row(np.array([8192])).shape == (8, 3)


def test_every_chip_waits_for_the_slowest_of_each_part():
    keys = ["data.seq_length=512", "train.batch_size=4", "train.accumulation_steps=2", "mesh.data=2"]
    keys += ["train.precision=bfloat16"]
    whole, halves = np.array([512]), np.array([256, 256])  # They visit 10 and 6 blocks.
    layer, documents = layer_of(Workload(heads=1, kv_heads=1)), Documents("", [[whole, halves, halves, whole]])
    assert shares_of(load_config("tiny", keys), layer, documents) == (10, 8, 4)
    assert shares_of(load_config("tiny", [*keys, "train.balance_rows=true"]), layer, documents) == (8, 8, 4)


def test_finer_chunks_spread_long_documents_over_a_ring():
    def shares(*keys):
        config = load_config("llama3_8b_128k", ["mesh.context_strategy=ring", "mesh.data=1", *keys])
        documents = documents_of(config, "long")
        assert {row.sum() for rows in documents.steps for row in rows} == {131072}
        return shares_of(config, config.model.attention, documents._replace(steps=documents.steps[:8]))

    coarse, fine = shares(), shares("mesh.context_chunk_size=512")
    assert fine.mean == pytest.approx(coarse.mean) and fine.slowest < 0.6 * coarse.slowest
