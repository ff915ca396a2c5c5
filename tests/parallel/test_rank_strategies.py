"""The strategies ring and ulysses on a torch DeviceMesh, with real gloo processes."""

import itertools
import math

import oracle
import pytest
import torch
from ranks import on_ranks
from shared_cases import SMALL, every_lookup, odd_lengths_and_every_mask
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.profiler import profile

import megattn
from megattn import Sharding, masks
from megattn.backends import Backend, register
from megattn.parallel.collectives import RankRing

STRATEGIES = ("ring", "ulysses")


def documents(length, **fields):
    ids = torch.bucketize(torch.arange(length), torch.tensor([length // 3, length // 2 + 9]))[None]
    ids[:, -12:] = -1
    sizes = {"batch": 1, "q_len": length, "k_len": length, "head_size": 16, "value_size": 16}
    return oracle.causal_case(ids=(ids, ids), in_padding=math.nan, **sizes | fields)


def with_a_huge_bias():
    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.where((q_idx + h) % 3 == 0, score * 0 - 1e9, score)

    return documents(100, mods=lambda: (None, score_mod))


def check_values(line, square):
    for strategy in STRATEGIES:
        for mesh, heads in ((line, None), (square, "a")):
            sharding = Sharding(mesh, None, heads, "b", strategy)
            for case in (odd_lengths_and_every_mask(), every_lookup(), with_a_huge_bias(), documents(90, kv_heads=1)):
                oracle.check(case, sharding=sharding)
        balanced = Sharding(line, sequence="b", strategy=strategy, balanced=True)
        oracle.check(documents(1024, sinks=torch.linspace(-1, 1, 4)), sharding=balanced)
        oracle.check(documents(1024, dtype=torch.bfloat16, stats=False), sharding=balanced)
        fine = Sharding(square, sequence="b", strategy=strategy, balanced=True, chunk_size=128)
        oracle.check(documents(1024), sharding=fine)
        oracle.check(every_lookup(), sharding=Sharding(square, "a", None, "b", strategy), backend="reference")


def check_kernels():
    """The keys of the second shard start inside one of the kernel's blocks."""
    pair = init_device_mesh("cpu", (2,), mesh_dim_names=("b",))
    ring, pallas = Sharding(pair, sequence="b", strategy="ring"), {"backend": "pallas", "tiling": SMALL}
    layout = torch.rand(40, 40, generator=torch.Generator().manual_seed(0)).numpy() < 0.7
    mask = masks.causal() & masks.blocks(layout, 4)
    case = every_lookup(batch=1, heads=2, kv_heads=1, q_len=90, k_len=150, mask=mask)
    case.predicate = lambda h, i, j: (j <= i) & layout[oracle.rank(i) // 4, oracle.rank(j) // 4]
    oracle.check(case, sharding=ring, **pallas)
    case.stats = False  # FlexAttention has no row maxima on a CPU.
    oracle.check(case, sharding=ring, backend="flex")
    case = documents(512, heads=1, kv_heads=1, dtype=torch.bfloat16, stats=False)
    oracle.check(case, sharding=Sharding(pair, sequence="b", strategy="ring", balanced=True), **pallas)
    for options in (pallas, {"backend": "flex"}):
        oracle.check(documents(90, stats=False), sharding=Sharding(pair, sequence="b", strategy="ulysses"), **options)


def check_dropout_and_empty_shards(line):
    for strategy, length in itertools.product(STRATEGIES, (70, 5, 1)):
        torch.manual_seed(0)
        whole = torch.randn(2, 4, length, 8, dtype=torch.float64, requires_grad=True)
        x, outputs = distribute_tensor(whole.detach(), line, [Shard(2)]).requires_grad_(), []
        for q, how in ((whole, None), (x, Sharding(line, sequence="b", strategy=strategy))):
            torch.manual_seed(1)
            outputs.append(megattn.attention(q, q, q, masks.causal(), dropout=0.5, sharding=how))
            outputs[-1].square().sum().backward()
        torch.testing.assert_close([outputs[1].full_tensor(), x.grad.full_tensor()], [outputs[0], whole.grad])


def check_hops_and_refusal(line):
    q, ring, send, hops = torch.randn(1, 1, 64, 8), Sharding(line, sequence="b", strategy="ring"), RankRing.send, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RankRing, "send", lambda ring, x, *move: hops.append(move[1]) or send(ring, x, *move))
        megattn.attention(q, q, q, masks.window(16), sharding=ring)
    assert set(hops) == {1}

    class Older(Backend):
        name, supports, attend = "older", frozenset({"shard", "lse"}), None

    register(Older())
    with pytest.raises(ValueError, match="backend 'older' has no key_shard"):
        megattn.attention(q, q, q, sharding=ring, backend="older")


def peak_bytes(mesh, strategy):
    """The most that torch has allocated during both passes, beyond the inputs. The keys are what takes the memory."""
    q, k, v = (distribute_tensor(torch.ones(1, 2, n, 64), mesh, [Shard(2)]).requires_grad_() for n in (8, 32768, 32768))
    with profile(profile_memory=True) as profiler:
        megattn.attention(q, k, v, sharding=Sharding(mesh, sequence="b", strategy=strategy)).sum().backward()
    events = [x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


def check_four_ranks():
    line = init_device_mesh("cpu", (4,), mesh_dim_names=("b",))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("b", "a"))
    check_values(line, square)
    check_dropout_and_empty_shards(line)
    check_hops_and_refusal(line)
    two, four, gathered = peak_bytes(square["b"], "ring"), peak_bytes(line, "ring"), peak_bytes(line, "all_gather")
    assert four < 0.7 * two and four < gathered


def test_four_ranks_equal_the_reference(tmp_path):
    on_ranks(check_four_ranks, 4, tmp_path)


def test_pallas_and_flex_on_two_ranks_equal_the_reference(tmp_path):
    on_ranks(check_kernels, 2, tmp_path)


def check_compiled():
    torch.backends.cuda.enable_flash_sdp(False)  # Only an eager call would get torch's kernel, which rounds otherwise.
    pair = init_device_mesh("cpu", (2,), mesh_dim_names=("b",))
    for strategy in STRATEGIES:
        torch.manual_seed(0)
        sharding = Sharding(pair, sequence="b", strategy=strategy)
        layer = megattn.SparseSelfAttention(megattn.AttentionConfig(16, 2, attention_output_gate=True), sharding)
        hidden, ids = torch.randn(1, 24, 16, requires_grad=True), torch.arange(24)[None] // 9
        q = distribute_tensor(torch.randn(1, 2, 24, 8), pair, [Shard(2)]).requires_grad_()

        def attend(q, sharding=sharding):
            return megattn.attention(q, q + 1, 2 * q, masks.causal(), sharding=sharding).full_tensor()

        for function, inputs in ((layer, (hidden, ids)), (attend, (q,))):
            outputs = [each(*inputs) for each in (function, torch.compile(function, backend="aot_eager"))]
            want, got = (torch.autograd.grad(out.square().sum(), inputs[0])[0] for out in outputs)
            torch.testing.assert_close(outputs[1], outputs[0])
            torch.testing.assert_close(*(x if function is layer else x.full_tensor() for x in (got, want)))


def test_both_strategies_give_the_same_under_torch_compile(tmp_path):
    on_ranks(check_compiled, 2, tmp_path)
