"""The layer's selectors, against a reference that takes one document and one token at a time."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layer_kinds import SELECTING, assert_near, make_layer
from torch.utils._python_dispatch import TorchDispatchMode

from megattn import AttentionConfig, masks
from megattn.layers.selectors import scores
from megattn.layers.selectors.settings import Selector, random_blocks

LENGTHS = [[1, 37, -3, 22], [-2, 50, 11]]  # A negative length is padding.
IDS = torch.tensor(
    [[9 - n if size > 0 else -1 for n, size in enumerate(row) for _ in range(abs(size))] for row in LENGTHS]
)
MOBA = {"kind": "moba", "block_size": 4, "blocks": 3}
SELECTORS = [
    MOBA,
    {"kind": "moba", "block_size": 5, "blocks": 5, "local_blocks": 2, "first_blocks": 2},
    {"kind": "moba", "block_size": 1, "blocks": 6},
    {"kind": "indexer", "block_size": 4, "blocks": 3, "first_blocks": 1, "head_size": 12},
    {"kind": "indexer", "block_size": 7, "blocks": 2, "local_blocks": 0, "head_size": 8, "loss_weight": 0.5},
    {"kind": "shared_indexer", "block_size": 1, "blocks": 7, "local_blocks": 0, "heads": 2, "head_size": 8},
    {"kind": "shared_indexer", "block_size": 3, "blocks": 4, "local_blocks": 2, "heads": 3, "head_size": 10},
]


def turned(x):
    """RoPE on the first 8 channels of [S, heads, D], as a product of complex numbers."""
    angles = torch.arange(len(x))[:, None, None] * 10000 ** -(torch.arange(4).double() / 4)
    z = torch.complex(x[..., :4], x[..., 4:8]) * torch.exp(1j * angles)
    return torch.cat([z.real, z.imag, x[..., 8:]], -1)


def index_scores(layer, x):
    """Returns [groups, S, S]."""
    own, selector = layer.indexer, layer.config.selector
    size, x = selector.head_size, x.detach()
    q, k = (x @ own.linear_q.weight.T).view(len(x), -1, size), (x @ own.linear_k.weight.T)[:, None]
    if selector.kind == "indexer":
        q, k = F.rms_norm(q, [size], own.q_norm.weight, 1e-5), F.rms_norm(k, [size], own.k_norm.weight, 1e-5)
        return turned(q).transpose(0, 1) @ turned(k)[:, 0].T / size**0.5
    k = F.layer_norm(k, [size], own.k_norm.weight, own.k_norm.bias, 1e-6)
    by_head = (turned(q) @ turned(k)[:, 0].T / size**0.5).relu()
    return (by_head * (x @ own.linear_weights.weight.T)[..., None]).sum(1)[None] / selector.heads**0.5


def alone(layer, x):
    """Returns one document's output, and each token's divergence."""
    selector, length = layer.config.selector, len(x)
    qkv = (x @ layer.linear_qkv.weight.T).view(length, 2, 4, 8)
    q, k, v = turned(qkv[:, :, :2].flatten(1, 2)), turned(qkv[:, :, 2]), qkv[:, :, 3]
    logits = 3 * torch.tanh(torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) / 8**0.5 / 3)
    learned = index_scores(layer, x) if selector.is_learned else None
    allowed, divergences = torch.zeros(2, length, length, dtype=torch.bool), [x.new_zeros(())] * length
    for group, token in itertools.product(range(2), range(length)):
        starts = range(0, token + 1, selector.block_size)
        blocks = [slice(start, min(start + selector.block_size, token + 1)) for start in starts]
        if learned is None:
            ranks = [(q[token, 2 * group : 2 * group + 2] @ k[block, group].mean(0)).sum().item() for block in blocks]
        else:
            own = learned[group % len(learned), token, : token + 1]
            ranks = [own[block].max().item() for block in blocks]
            heads = logits if len(learned) == 1 else logits[2 * group : 2 * group + 2]
            wanted = heads[:, token, : token + 1].detach().softmax(1).mean(0)
            divergences[token] = divergences[token] + F.kl_div(own.log_softmax(0), wanted, reduction="sum") / 2
        order = sorted(
            range(len(blocks)),
            key=lambda n: (selector.first_blocks <= n < len(blocks) - selector.local_blocks, -ranks[n]),
        )
        for n in order[: selector.blocks]:
            allowed[group, token, blocks[n]] = True
    weights = logits.masked_fill(~allowed.repeat_interleave(2, 0), -torch.inf).softmax(2)
    out = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1)).flatten(1)
    return out @ layer.linear_proj.weight.T, torch.stack(divergences)


def by_document(layer, hidden):
    parts = [
        alone(layer, x) if size > 0 else (torch.zeros_like(x), x.new_zeros(-size))
        for row, sizes in zip(hidden, LENGTHS, strict=True)
        for x, size in zip(row.split(list(map(abs, sizes))), sizes, strict=True)
    ]
    outs, divergences = zip(*parts, strict=True)
    return torch.cat(outs).view_as(hidden), torch.cat(divergences).view(hidden.shape[:2])


@pytest.mark.parametrize("as_on_a_device", [False, True])
@pytest.mark.parametrize("selector", SELECTORS, ids=lambda x: f"{x['kind']}-{x['block_size']}")
def test_outputs_loss_and_gradients(selector, as_on_a_device, monkeypatch):
    monkeypatch.setattr(scores, "_ON_CPU", 2000)
    if as_on_a_device:
        monkeypatch.setattr(scores, "_cells_in_reach", lambda index, first, stop, size: range(-(-stop // size)))
    layer = make_layer("plain", selector=selector, softcap=3.0).double()
    hidden, cotangent = torch.randn(2, *IDS.shape, 32, dtype=torch.float64)
    inputs = [hidden.requires_grad_(), *layer.parameters()]
    got, (out, divergences) = layer(hidden, IDS, return_indexer_loss=True), by_document(layer, hidden)
    want = out, divergences.mean() * selector.get("loss_weight", 1)
    torch.testing.assert_close(got, want, check_dtype=False)
    torch.testing.assert_close(*(torch.autograd.grad((x * cotangent).sum() + loss, inputs) for x, loss in (got, want)))


def test_the_gathering_kernels_take_blocks_that_start_anywhere(monkeypatch):
    from megattn.pallas.gathered import passes

    calls, forward = [], passes.forward
    monkeypatch.setattr(passes, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    hidden, results = torch.randn(1, 315, 32, requires_grad=True), []
    for backend in ("pallas", "reference"):
        out = make_layer("moba", selector=MOBA | {"block_size": 32}, backend=backend)(
            hidden, IDS[:1].repeat_interleave(5, 1)
        )
        results.append(torch.cat([out, *torch.autograd.grad(out.sin().sum(), hidden)]))
    assert calls
    assert_near(*results)


def test_the_loss_samples_evenly_and_trains_only_the_indexer():
    layer = make_layer("plain", selector=SELECTORS[3] | {"loss_queries": 16}, softcap=3.0).double()
    hidden = torch.randn(*IDS.shape, 32, dtype=torch.float64, requires_grad=True)
    loss = layer(hidden, IDS, return_indexer_loss=True)[1]
    torch.testing.assert_close(loss, by_document(layer, hidden)[1][:, 3::4].mean())
    loss.backward()
    assert hidden.grad is None
    assert all((x.grad is not None) == name.startswith("indexer.") for name, x in layer.named_parameters())


@pytest.mark.parametrize("kind", [*SELECTING, "latent moba"])
def test_no_output_depends_on_a_later_token_or_another_document(kind):
    layer, hidden = make_layer(kind), torch.randn(*IDS.shape, 32)
    before = layer(hidden, IDS)
    for last in (6, 20, 21, 22, 23, 37):
        edited = torch.randn_like(hidden) * 30
        edited[0, 1 : last + 1], edited[0, 38:41] = hidden[0, 1 : last + 1], torch.nan
        assert torch.equal(layer(edited, IDS)[0, 1 : last + 1], before[0, 1 : last + 1])


@pytest.mark.parametrize("step", [1, 5, 63])
@pytest.mark.parametrize("kind", [*SELECTING, "latent moba"])
@torch.no_grad()
def test_the_cache_makes_the_choices_of_a_whole_pass(kind, step):
    layer, hidden = make_layer(kind), torch.randn(*IDS.shape, 32)
    cache = layer.new_cache(2, 70)
    pieces = [layer(x, ids, cache=cache) for x, ids in zip(hidden.split(step, 1), IDS.split(step, 1), strict=True)]
    assert_near(torch.cat(pieces, 1), layer(hidden, IDS))


@pytest.mark.parametrize("kind", ["moba", "indexer"])
def test_equal_scores_go_to_the_earlier_block(kind):
    layer, hidden = make_layer(kind, rotary_percent=0), torch.randn(1, 200, 32)
    torch.nn.init.zeros_(
        layer.indexer.linear_q.weight if kind == "indexer" else layer.linear_qkv.weight.view(2, 4, -1)[:, :2].data
    )
    size = layer.config.selector.block_size
    fixed = masks.causal() & masks.from_mod(lambda b, h, q, k: (k < size) | (k // size == q // size))
    dense = make_layer(kind, rotary_percent=0, selector=None, mask=fixed)
    dense.load_state_dict(layer.state_dict(), strict=False)
    assert_near(layer(hidden), dense(hidden))


@pytest.mark.parametrize("kind", SELECTING)
def test_no_array_grows_with_the_square_of_the_length(kind, monkeypatch):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.megattn.choose_blocks.default:
                with self:
                    return scores.choose_blocks._init_fn(*args)
            out = func(*args, **kwargs or {})
            sizes.extend(x.numel() for x in torch.utils._pytree.tree_leaves(out) if isinstance(x, torch.Tensor))
            return out

    monkeypatch.setattr(scores, "_ON_CPU", 1 << 17)
    selector = {"loss_queries": 8} if kind != "moba" else {}
    layer = make_layer(kind, selector=vars(make_layer(kind).config.selector) | selector)
    with Watch():
        layer(torch.randn(1, 2048, 32), return_indexer_loss=True)
    assert 1 << 16 < max(sizes) <= 2048**2 / 16


@pytest.mark.parametrize("kind", SELECTING)
def test_a_layer_compiles_once_into_one_graph(kind):
    layer, graphs = make_layer(kind), []
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for ids in (IDS, IDS.flip(1)):
        hidden = torch.randn(*IDS.shape, 32)
        torch.testing.assert_close(*(run(hidden, ids, return_indexer_loss=True) for run in (compiled, layer)))
    assert len(graphs) == 1


@pytest.mark.parametrize("kind", SELECTING)
def test_copies_autocast_and_empty_rows(kind):
    layer, hidden = make_layer(kind), torch.randn(*IDS.shape, 32)
    for other in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert torch.equal(other(hidden, IDS), layer(hidden, IDS))
    with torch.autocast("cpu"):
        out, loss = layer(hidden, IDS, return_indexer_loss=True)
    assert (out.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(loss, layer(hidden, IDS, return_indexer_loss=True)[1], rtol=0.05, atol=0)
    assert layer(hidden[:, :0]).shape == (2, 0, 32)


@pytest.mark.parametrize(("local", "first"), [(1, 0), (2, 1), (0, 2), (3, 2)])
def test_random_choices_obey_a_selector(local, first):
    rows = random_blocks(np.arange(90), Selector("indexer", 4, 5, local, first), np.random.default_rng(0))
    for token, row in enumerate(rows.tolist()):
        blocks, chosen = range(token // 4 + 1), [x for x in row if x >= 0]
        assert len(set(chosen)) == len(chosen) == min(len(blocks), 5)
        assert {*blocks[:first], *blocks[::-1][:local]} <= set(chosen) <= set(blocks)


@pytest.mark.parametrize("gap", [1, -1])
def test_a_document_in_pieces_is_refused(gap):
    ids = torch.zeros(2, 30, dtype=torch.long)
    ids[1, 10] = gap
    with pytest.raises(ValueError, match="a document in row 1 stops and later goes on"):
        make_layer("moba")(torch.randn(2, 30, 32), ids)


def test_the_loss_is_refused_with_a_cache():
    layer = make_layer("indexer")
    with pytest.raises(ValueError, match="return_indexer_loss needs a whole pass"):
        layer(torch.randn(1, 3, 32), cache=layer.new_cache(1, 8), return_indexer_loss=True)


@pytest.mark.parametrize(
    ("selector", "changes", "message"),
    [
        ({"kind": "nsa"}, {}, "selector.kind must be one of moba, indexer, shared_indexer, got 'nsa'"),
        ({"topk": 3}, {}, "selector.topk is not a setting: use kind, block_size, blocks"),
        ({"blocks": 0}, {}, "selector.blocks must be an integer of at least 1"),
        ({"local_blocks": 4}, {}, "selector.local_blocks 4 and first_blocks 0 count among the 3 blocks"),
        ({"local_blocks": 0}, {}, "selector.local_blocks is 0, but the mean"),
        ({"head_size": 8}, {}, "selector.head_size is 8, but the kind moba has no such setting"),
        ({"kind": "indexer", "heads": 2}, {}, "selector.heads is 2, but the kind indexer"),
        ({"kind": "indexer", "head_size": 5}, {}, "selector.head_size is 5, but RoPE turns pairs"),
        ({"kind": "indexer"}, {"score_mod": "alibi"}, "score_mod is alibi, which does not work with the selector"),
        ({}, {"window_size": (4, 0)}, "window_size is .4, 0., which does not work with the selector moba"),
        ({}, {"causal": False}, "causal is False, which does not work"),
        ({}, {"chunk_size": 8}, "chunk_size is 8, which does not work"),
        ({}, {"mask": masks.causal()}, "mask is causal"),
        ({}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 8}}, "rope_scaling is"),
    ],
)
def test_bad_settings(selector, changes, message):
    with pytest.raises(ValueError, match=message):
        AttentionConfig(32, 4, selector=MOBA | selector, **changes)
