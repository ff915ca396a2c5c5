"""With segment_parents, each path from a root gives what it gives alone."""

import pytest
import torch
from forests import assert_close, attention_by_path, path_by_path, random_forests, with_gradients

import megattn
from megattn import masks, mods
from megattn.backends.blockwise import passes
from megattn.backends.flex import tiles

LAYOUT = torch.rand(50, 50, generator=torch.Generator().manual_seed(0)) < 0.6
CAUSAL = masks.causal(), lambda h, i, j: j <= i
MASKS = {
    "causal": CAUSAL,
    "window and first tokens": (
        masks.window(40) | (masks.causal() & masks.prefix(4)),
        lambda h, i, j: (j <= i) & ((i - j <= 40) | (j < 4)),
    ),
    "chunks": (masks.chunked(50) & masks.causal(), lambda h, i, j: (j <= i) & (i // 50 == j // 50)),
    "blocks": (masks.blocks(LAYOUT, 16) & masks.causal(), lambda h, i, j: (j <= i) & LAYOUT[i // 16, j // 16]),
    "mod": (
        masks.from_mod(lambda b, h, i, j: (j <= i) & ((i - j) % 3 == 0)),
        lambda h, i, j: (j <= i) & ((i - j) % 3 == 0),
    ),
    "per head": (
        masks.per_head([masks.window(9), masks.causal()] * 2),
        lambda h, i, j: (j <= i) & ((i - j <= 9) | (h % 2 == 1)),
    ),
}


def inputs(length, batch=2):
    return [torch.randn(batch, heads, length, 16, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]


def compare(backend, name, seed, length=333, dtype=torch.float32, trains=True, device="cpu", **options):
    (mask, predicate), wide, (ids, parents) = MASKS[name], inputs(length), random_forests(seed, 2, length)
    sinks = [torch.randn(4, dtype=torch.float64, requires_grad=True)] * options.pop("sinks", False)
    want = attention_by_path(*wide, ids, parents, predicate, sinks=next(iter(sinks), None), **options)
    own = [x.detach().to(dtype).to(device).requires_grad_(trains) for x in wide + sinks]
    options |= {"segment_parents": parents.to(device), "sinks": own[3] if sinks else None, "backend": backend}
    got = megattn.attention(*own[:3], mask, ids.to(device), **options)
    assert_close(with_gradients(got, *own), with_gradients(want, *wide, *sinks), dtype)


@pytest.mark.parametrize("backend", ["reference", "blockwise"])
@pytest.mark.parametrize("name", MASKS)
def test_random_forests_equal_their_paths(backend, name):
    for seed in (0, 2):
        compare(backend, name, seed, dtype=torch.float64, softcap=2.0, sinks=True)


@pytest.mark.parametrize(("name", "seed"), [("causal", 0), ("window and first tokens", 1)])
def test_the_pallas_kernels(name, seed):
    compare("pallas", name, seed, 790, softcap=3.0, sinks=bool(seed))


def test_flex():
    compare("flex", "window and first tokens", 1, 700, trains=False)


def test_score_mods_see_positions_on_the_path():
    compare("blockwise", "causal", 3, dtype=torch.float64, score_mod=mods.Alibi(4))
    bias, wide, (ids, parents) = mods.RelativeBias(4).double(), inputs(100), random_forests(4, 2, 100)
    torch.nn.init.normal_(bias.weight)
    got = megattn.attention(*wide, CAUSAL[0], ids, score_mod=bias, segment_parents=parents)
    want = attention_by_path(*wide, ids, parents, CAUSAL[1], score_mod=bias)
    assert_close(*(with_gradients(x, *wide, bias.weight) for x in (got, want)), torch.float64)


@pytest.mark.parametrize("first", [None, 130, torch.tensor([130, 130])])
def test_fewer_queries_than_keys(first):
    (mask, predicate), (q, k, v), (ids, parents) = (
        MASKS["window and first tokens"],
        inputs(200),
        random_forests(5, 2, 200),
    )
    own = slice(150, 200) if first is None else slice(130, 160)
    got = megattn.attention(q[:, :, own], k, v, mask, (ids[:, own], ids), segment_parents=parents, q_offset=first)
    torch.testing.assert_close(got, attention_by_path(q, k, v, ids, parents, predicate)[:, :, own])


def test_positions_count_along_each_path_and_one_tree_serves_all_rows():
    ids, parents = random_forests(6, 3, 90)
    want = path_by_path(lambda x: torch.arange(x.shape[1])[None], ids, parents, ids)
    assert torch.equal(megattn.path_positions(ids, parents)[ids >= 0], want[ids >= 0])
    wide = inputs(90, 3)
    got = megattn.attention(*wide, CAUSAL[0], ids[:1], segment_parents=parents[:1])
    torch.testing.assert_close(got, attention_by_path(*wide, ids[:1].expand(3, -1), parents[:1], CAUSAL[1]))


def test_a_chain_may_be_as_deep_as_the_row_is_long():
    wide, ids = inputs(70), torch.arange(70)[None]
    got = megattn.attention(*wide, masks.window(5), ids, segment_parents=ids - 1)
    torch.testing.assert_close(got, megattn.attention(*wide, masks.window(5)))


def prompt_and_completions():
    return torch.cat([torch.zeros(512), torch.arange(1, 9).repeat_interleave(256)]).int()[None], torch.tensor(
        [[-1] + [0] * 8]
    )


def test_blockwise_and_flex_skip_the_siblings(monkeypatch):
    (ids, parents), scored, calls = prompt_and_completions(), [], []

    def counted(call, strips=passes.strips):
        calls.append(call)
        found = list(strips(call))
        scored.append(
            sum(x.height * span.width * (x.groups.stop - x.groups.start) / 2 for x in found for span in x.spans)
        )
        return found

    monkeypatch.setattr(passes, "strips", counted)
    megattn.attention(*inputs(2560, 1), masks.causal(), ids, segment_parents=parents).sum().backward()
    visible = 512 * 513 / 2 + 8 * (256 * 512 + 256 * 257 / 2)
    assert len(scored) == 2 and visible <= min(scored) <= max(scored) < 1.15 * visible
    partial, _, full, _, partial_by_key, _, full_by_key, _ = (int(x.sum()) for x in tiles.tables(calls[0]))
    assert (partial, full) == (partial_by_key, full_by_key) == (20, 6 + 8 * (2 * 4 + 1))


FAULTS = {
    r"segment_ids\[0, 4\] is 2, but segment_parents has 2 columns": [-1, 0],
    r"segment_parents\[0, 2\] is 3: it must be a segment id below 3": [-1, 0, 3],
    r"segment_parents\[0, 1\] is -2": [-1, -2, 0],
    r"\[0, 1\] is 1, which leads into a cycle": [-1, 1, 0],
    r"\[0, 0\] is 2, which leads into a cycle": [2, 0, 1],
    r"segment 1 starts before an ancestor has ended": [-1, 2, 0],
    r"segment 0 starts before an ancestor has ended": [3, -1, -1, 1],
}
IDS = torch.tensor([[0, 0, 1, 1, 2, 2]])


@pytest.mark.parametrize(("message", "parents"), FAULTS.items())
def test_a_faulty_tree_is_an_error(message, parents):
    with pytest.raises(ValueError, match=message):
        megattn.attention(*inputs(6), masks.causal(), IDS, segment_parents=torch.tensor([parents]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"segment_ids": None}, "needs a tensor of segment_ids"),
        ({"segment_ids": torch.tensor([[0, 1, 0, 1, 2, 2]])}, "segment 1 starts before"),
        ({"segment_parents": [[-1, 0, 0]]}, "tensor of signed integers.*got list"),
        ({"segment_parents": torch.tensor([-1, 0, 0])}, r"shape \(2 or 1, segments\), got \(3,\)"),
        ({"mask": None}, "may let a query see later keys"),
        ({"mask": masks.causal() | masks.prefix(3)}, "may let a query see later keys"),
        ({"mask": masks.from_mod(lambda b, h, i, j: j <= i + (h == 3))}, "may let a query see later keys"),
        ({"mask": masks.causal() & masks.selected(torch.zeros(1, 1, 6, 1).int(), 2)}, "selected blocks cannot"),
    ],
)
def test_what_a_tree_cannot_mean_is_refused(changes, message):
    options = {"mask": masks.causal(), "segment_ids": IDS, "segment_parents": torch.tensor([[-1, 0, 0]])}
    with pytest.raises((TypeError, ValueError), match=message):
        megattn.attention(*inputs(6), **options | changes)


@pytest.mark.stacks("xla", "torch-tpu")
def test_one_compiled_graph_serves_every_tree():
    (mask, predicate), wide, graphs = MASKS["window and first tokens"], inputs(60), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def attend(ids, parents):
        return megattn.attention(*wide, mask, ids, segment_parents=parents)

    for seed in (7, 9):
        ids, parents = random_forests(seed, 2, 60, count=12)
        torch.testing.assert_close(attend(ids, parents), attention_by_path(*wide, ids, parents, predicate))
    assert attend(ids, parents.clamp(min=0))[:, 0][ids >= 0].isnan().all() and len(graphs) == 1


@pytest.mark.stacks("xla")
def test_on_xla_a_new_tree_is_neither_compiled_nor_read():
    from torch_xla import sync
    from torch_xla.debug import metrics

    wide, compilations = inputs(200), []
    for seed in (10, 12):
        ids, parents = random_forests(seed, 2, 200)
        q, k, v, on_device, above = (x.detach().to("xla") for x in (*(x.float() for x in wide), ids, parents))
        metrics.clear_all()
        got = megattn.attention(q, k, v, masks.window(40), on_device, segment_parents=above, backend="pallas")
        assert not metrics.executed_fallback_ops() and "TransferFromDeviceTime" not in metrics.metric_names()
        sync()
        compilations.append("CompileTime" in metrics.metric_names())
        want = attention_by_path(*wide, ids, parents, lambda h, i, j: (j <= i) & (i - j <= 40))
        assert_close([got.cpu().double()], [want.detach()])
    assert compilations == [True, False]
