"""Modules that megattn has never seen, which call SDPA, FlexAttention or flash-attn under names of their own."""

import copy
import functools
import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from nano_models import GPT, IDS
from tiny_models import assert_same, differ, swapped
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

import megattn
from megattn import masks
from megattn.swap import layer as swap_layer

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
TOKENS = torch.randint(32, (2, 12), generator=torch.Generator().manual_seed(0))
fused = F.scaled_dot_product_attention

# flash-attn runs only on a GPU. This has the argument order of its third release, and computes by hand.
library = sys.modules["flash_attn_stand_in"] = types.ModuleType("flash_attn_stand_in")
exec(
    """
def flash_attn_func(q, k, v, softmax_scale=None, causal=False, qv=None, num_splits=1):
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * softmax_scale
    weights = scores.masked_fill(scores.new_ones(scores.shape).triu(1) > 0, -1e30).softmax(3)
    return (weights @ v.transpose(1, 2)).transpose(1, 2)
""",
    vars(library),
)


class Mixing(nn.Module):
    """Has RoPE, a norm on q and k, and one key head. Nothing in its names says attention."""

    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(16, 32), nn.RMSNorm(8), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.up(x).unflatten(2, (4, 8)).transpose(1, 2).split([2, 1, 1], 1)
        angles = torch.arange(x.shape[1])[:, None] * 0.3 ** torch.arange(4)
        q, k = (self.turned(*self.norm(each).chunk(2, 3), angles) for each in (q, k))
        return self.down(self.mix(q, k, v).transpose(1, 2).flatten(2))

    @staticmethod
    def turned(a, b, angles):
        return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], 3)

    def mix(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class ByAlias(Mixing):
    def mix(self, q, k, v):
        return fused(q, k, v, is_causal=True, enable_gqa=True)


class ByAttribute(Mixing):
    def __init__(self):
        super().__init__()
        self.mix = functools.partial(fused, is_causal=True, enable_gqa=True)


class Dense(Mixing):
    def mix(self, q, k, v):
        return fused(
            q, k, v, self.visible(torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])), enable_gqa=True
        )

    def visible(self, i, j):
        return (j <= i) & (i - j < 4)


def up_to_the_query(b, h, i, j):
    return j <= i


class Flex(Mixing):
    def mix(self, q, k, v):
        one = torch.ones(1, 1, 1, dtype=torch.int32)
        blocks = BlockMask.from_kv_blocks(one, one[None] - 1, mask_mod=up_to_the_query, seq_lengths=(q.shape[2],) * 2)
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + (j - i) / 8, blocks, enable_gqa=True)


class Flash(Mixing):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def mix(self, q, k, v):
        return library.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), 0.2, True, **self.options).transpose(
            1, 2
        )


class Held(Mixing):
    def __init__(self):
        super().__init__()
        self.function = library.flash_attn_func

    def mix(self, q, k, v):
        return self.function(*(x.transpose(1, 2) for x in (q, k, v)), 0.2, True).transpose(1, 2)


KINDS = [Held, Mixing, ByAlias, ByAttribute, Dense, Flex, Flash]


def results(model, **call):
    model.zero_grad()
    out, loss = model(TOKENS, **call)
    loss.backward()
    return {"out": out.detach()} | {name: p.grad for name, p in model.named_parameters()}


def alone(model):
    return torch.cat([model(x)[0] for x in TOKENS.split([5, 7], 1)], 1)


@pytest.fixture
def asked(monkeypatch):
    """The options of each call that reaches `attention()` from this thread's models, and not from a trial."""
    calls = []

    def attention(*arguments, **options):
        calls.extend([options] * (options.get("backend") != "reference"))
        return megattn.attention(*arguments, **options)

    monkeypatch.setattr(swap_layer, "attention", attention)
    return calls


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_chosen_layers_are_redirected_until_they_are_restored(kind, asked):
    stock = GPT(kind)
    want, model = results(stock), swapped(stock, [1])
    assert [(x.name, x.swapped) for x in megattn.swap.report(model).layers] == [("h.0", False), ("h.1", True)]
    assert_same(results(model), want)
    assert len(asked) == 1 and torch.equal(stock(TOKENS)[0], want["out"])
    hidden = torch.randn(2, 12, 16)
    assert torch.equal(model.h[0](hidden), stock.h[0](hidden))
    assert differ(megattn.swap_attention(model, [1], mask=masks.window(1))(TOKENS)[0], want["out"])
    assert torch.equal(megattn.swap.restore(model)(TOKENS)[0], want["out"])
    assert [sorted(vars(x)) for x in model.modules()] == [sorted(vars(x)) for x in stock.modules()]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
    ],
    ids=["copy", "pickle", "compiled"],
)
def test_packed_documents_equal_themselves_alone(kind, duplicate):
    torch.compiler.reset()
    stock = GPT(kind)
    model = duplicate(swapped(stock))
    assert_same(model(TOKENS, segment_ids=IDS)[0], alone(stock))
    assert_same(model(TOKENS)[0], stock(TOKENS)[0])


@pytest.mark.parametrize("kind", [Mixing, Dense, Flex, Flash])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_swap(kind, reentrant):
    got, want = (swapped(GPT(kind, x), softcap=0.5) for x in (reentrant, None))
    assert_same(results(got, segment_ids=IDS), results(want, segment_ids=IDS))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_call_alone_is_refused(reentrant):
    class Inner(Mixing):
        def mix(self, q, k, v):
            return checkpoint(super().mix, q, k, v, use_reentrant=reentrant)

    with pytest.raises(ValueError, match="checkpoint the whole module"):
        swapped(GPT(Inner))(TOKENS)


@pytest.mark.parametrize(
    ("visible", "mask", "has_ids"),
    [
        (lambda i, j: j <= i, masks.causal(), False),
        (lambda i, j: (j <= i) & (i - j < 4), masks.window(3), False),
        (lambda i, j: (i - j).abs() < 3, masks.window(2, 2), False),
        (lambda i, j: (j <= i) & (i // 5 == j // 5), masks.causal(), True),
        (lambda i, j: (j <= i) & (i - j < 4) & (i // 7 == j // 7), masks.window(3), True),
    ],
)
def test_a_dense_mask_becomes_a_sparse_one(visible, mask, has_ids, asked, monkeypatch):
    monkeypatch.setattr(Dense, "visible", staticmethod(visible))
    assert_same(results(swapped(GPT(Dense))), results(GPT(Dense)))
    assert [(x["mask"], x["segment_ids"] is not None, x["score_mod"]) for x in asked] == [(mask, has_ids, None)] * 2


def test_a_mask_that_counts_along_the_row_refuses_documents_even_if_no_trial_shows_it(monkeypatch):
    monkeypatch.setattr(Dense, "visible", staticmethod(lambda i, j: (j <= i) & (i // 10 == j // 10)))
    with pytest.raises(ValueError, match="the mask of Dense counts from the start of the row"):
        swapped(GPT(Dense))(TOKENS, segment_ids=IDS)


class Cached(nn.Module):
    """Writes its keys to a static cache, which wraps round."""

    def __init__(self, slots):
        super().__init__()
        self.keys = torch.zeros(1, 1, slots, 8)

    def forward(self, x, places):
        self.keys[:, :, places % self.keys.shape[2]] = x
        return fused(x, self.keys, self.keys, torch.arange(self.keys.shape[2]) <= places[:, None])


@torch.no_grad()
def test_overrides_know_each_position_in_a_static_cache_or_refuse():
    x, overrides = (
        torch.randn(1, 1, 9, 8),
        {"mask": masks.window(2), "score_mod": lambda s, b, h, i, j: s * (i + j) / 9},
    )

    def generate(slots):
        model = megattn.swap_attention(Cached(slots), **overrides)
        return torch.cat([model(x[:, :, places], places) for places in torch.arange(9).split([4, 2, 1, 1, 1])], 2)

    assert_same(generate(16), megattn.attention(x, x, x, **overrides))
    with pytest.raises(ValueError, match="no longer begins with"):
        generate(7)


def test_another_thread_keeps_torchs_own_attention():
    model, (q, k, v), found = swapped(GPT(Mixing), softcap=0.1), torch.randn(3, 1, 1, 4, 8), []
    with ThreadPoolExecutor(1) as pool:
        model.h[0].up.register_forward_hook(lambda *_: found.append(pool.submit(fused, q, k, v).result()))
        model(TOKENS)
    assert torch.equal(found[0], fused(q, k, v))


def test_a_model_that_only_names_a_function_is_no_attention_layer():
    class Naming(GPT):
        def forward(self, idx):
            assert flex_attention is not None
            return super().forward(idx)

    assert [x.name for x in megattn.swap.report(swapped(Naming(Mixing))).layers] == ["h.0", "h.1"]


def test_what_cannot_be_redirected_is_refused():
    class ByHand(Mixing):
        def mix(self, q, k, v, fast=False):
            return super().mix(q, k, v) if fast else (q @ k.mT).softmax(3) @ v

    with pytest.raises(ValueError, match=r"ByHand called neither SDPA.*register\(ByHand, forward\).*def forward"):
        swapped(GPT(ByHand))
    with pytest.raises(ValueError, match="flash_attn_func has no argument qv"):
        swapped(GPT(Flash, qv=torch.ones(1)))(TOKENS)


def test_a_call_is_redirected_from_a_compiled_helper_and_after_a_graph_break():
    class Helped(Mixing):
        mix = torch.compile(Mixing.mix, backend="eager")

    class Broken(Mixing):
        def mix(self, q, k, v):
            torch._dynamo.graph_break()
            return super().mix(q, k, v)

    torch.compiler.reset()
    want = results(swapped(GPT(Mixing), softcap=0.5), segment_ids=IDS)
    helped, broken = (swapped(GPT(kind), softcap=0.5) for kind in (Helped, Broken))
    broken.compile(backend="eager")
    for model in (helped, broken):
        assert_same(results(model, segment_ids=IDS), want)
    assert_same(results(GPT(Helped)), results(GPT(Mixing)))


@pytest.mark.parametrize("kind", [Mixing, Dense])
def test_autocast_and_export_work_as_with_torchs_own_function(kind):
    stock = GPT(kind)
    model = swapped(stock)
    with torch.autocast("cpu", torch.bfloat16):  # RoPE leaves q and k in float32, beside a v in bfloat16.
        torch.testing.assert_close(model(TOKENS)[0], stock(TOKENS)[0], rtol=0, atol=2e-2)
    assert_same(torch.export.export(model, (TOKENS,)).module()(TOKENS)[0], stock(TOKENS)[0])


class RemoteConfig(transformers.PretrainedConfig):
    model_type, vocab_size = "remote_code", 32


class Remote(transformers.PreTrainedModel):
    config_class = RemoteConfig

    def __init__(self, config):
        super().__init__(config)
        self.gpt = GPT(Mixing)
        self.gpt.h[1] = Dense()
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, input_ids, position_ids=None, **_):
        return self.gpt(input_ids)


@pytest.mark.parametrize("options", [{}, {"attn_implementation": "eager"}])
def test_a_transformers_model_with_its_own_attention_is_saved_with_its_overrides(options, tmp_path):
    stock = Remote(RemoteConfig())
    model = megattn.swap_attention(swapped(stock), [1], mask=masks.window(1))
    model.save_pretrained(tmp_path)
    loaded = Remote.from_pretrained(tmp_path, **options)
    assert differ(loaded(TOKENS)[0], stock(TOKENS)[0])
    assert_same(copy.deepcopy(loaded)(TOKENS, segment_ids=IDS)[0], model(TOKENS, segment_ids=IDS)[0])
    megattn.swap.restore(loaded).save_pretrained(tmp_path)
    assert torch.equal(Remote.from_pretrained(tmp_path)(TOKENS)[0], stock(TOKENS)[0])


def test_its_documents_need_segment_ids_and_not_only_position_ids():
    stock, positions = Remote(RemoteConfig()), torch.cat([torch.arange(5), torch.arange(7)]).expand(2, -1)
    model = swapped(stock)
    assert_same(model(TOKENS, torch.arange(12)[None])[0], stock(TOKENS)[0])
    assert_same(model(TOKENS, positions, segment_ids=IDS)[0], alone(stock))
    with pytest.raises(ValueError, match="position_ids start again, but Mixing"):
        model(TOKENS, positions)
