"""Layers from Hugging Face modules, against those modules at work in their own models."""

import functools
import pickle

import pytest
import torch
from layer_kinds import ORIGINAL, YARN
from tiny_models import EXPERTS, GROUPED, MIXED, build, swapped
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaAttention

from megattn import SharedKV, SparseSelfAttention


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0} | values, "max_position_embeddings": 64}


LLAMA_3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0) | GROUPED
LLAMA_3["rope_parameters"][ORIGINAL] = 32
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 1.0}
LONGROPE = rope("longrope", short_factor=[1.0, 1.5, 2.0], long_factor=[2.0, 3.0, 7.0], partial_rotary_factor=0.75)
LATENT = {"kv_lora_rank": 10, "q_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 4}
LATENT |= {"num_key_value_heads": 4, "intermediate_size": 32, "first_k_dense_replace": 2}
GEMMA_3 = {"sliding_attention": rope("default")["rope_parameters"]}
GEMMA_3["full_attention"] = rope("linear", factor=8.0, rope_theta=1e3)["rope_parameters"]
V32 = LATENT | {"index_topk": 4, "index_n_heads": 16, "index_head_dim": 12}
M3 = GROUPED | EXPERTS | {"layer_types": ["full_attention", "indexed_attention"], "dense_intermediate_size": 32}
M3 |= {
    "index_n_heads": 2,
    "index_head_dim": 6,
    "index_block_size": 2,
    "index_topk_blocks": 3,
    "shared_intermediate_size": 8,
}
MODELS = {
    "llama 3.1": ("llama", LLAMA_3),
    "llama dynamic": ("llama", rope("dynamic", factor=3.0) | {"max_position_embeddings": 9, "attention_bias": True}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", rope("yarn", factor=4.0, **{ORIGINAL: 16})),
    "qwen3": ("qwen3", GROUPED),
    "qwen3_next": ("qwen3_next", {}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", {"rope_parameters": GEMMA_3, "attn_logit_softcapping": 1.0}),
    "gemma4": ("gemma4_text", {"num_kv_shared_layers": 0, "attention_k_eq_v": True, "global_head_dim": 16}),
    "llama proportional": ("llama", GROUPED | rope("proportional", partial_rotary_factor=0.5, factor=2.0)),
    "gpt_oss": ("gpt_oss", {}),
    "llama4": ("llama4_text", {"no_rope_layers": [1, 0], "floor_scale": 3, "attn_scale": 0.5}),
    "llama 4 scout": ("llama4_text", rope("llama3", factor=16.0, **BANDS, **{ORIGINAL: 32})),
    "olmo3": ("olmo3", MIXED),
    "phi3": ("phi3", {"num_key_value_heads": 2, "intermediate_size": 32, ORIGINAL: 9} | LONGROPE),
    "glm4": ("glm4", GROUPED),
    "smollm3": ("smollm3", GROUPED | {"no_rope_layers": [1, 0]}),
    "deepseek_v3": ("deepseek_v3", LATENT | rope("yarn", **{x: float(y) for x, y in YARN.items() if "scale" in x})),
    "deepseek_v3 lite": ("deepseek_v3", LATENT | {"q_lora_rank": None, "rope_interleave": False}),
    "deepseek_v32": ("deepseek_v32", V32 | rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, **{ORIGINAL: 16})),
    "minimax": ("minimax_m3_vl_text", M3 | rope("default", partial_rotary_factor=0.5)),
    "minimax, narrow": (
        "minimax_m3_vl_text",
        M3 | rope("default", partial_rotary_factor=1.0) | {"index_local_blocks": 0},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 32}),
}
MODELS["deepseek_v3"][1]["rope_parameters"] |= {"factor": 4.0, ORIGINAL: 16}


def attention_modules(model):
    return [each for each in model.modules() if type(each).__name__.endswith("Attention")]


def at_work(model, module, length):
    """Returns the module's input, as a leaf, and its output, while the model runs one document."""
    seen = []

    def before(_, args, kwargs):
        seen.append(torch.randn(1, length, 32, requires_grad=True))
        return ((seen[0], *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": seen[0]})

    with (
        module.register_forward_pre_hook(before, with_kwargs=True),
        module.register_forward_hook(lambda _, __, out: seen.append(out[0])),
    ):
        model(torch.ones(1, length, dtype=torch.long), use_cache=False)
    return seen


def assert_near(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=2e-4 * want.abs().max().item())


@pytest.mark.parametrize("name", MODELS)
def test_the_layer_equals_the_module_packed_and_cached(name):
    model = build(MODELS[name][0], **MODELS[name][1])
    for module in attention_modules(model)[-1 if name.startswith(("llama ", "deepseek")) else 0 :]:
        for x in module.parameters():
            x.data += 0.3 * torch.randn_like(x) * (x.dim() == 1)
        layer = SparseSelfAttention.from_transformers(module)
        (short, short_out), (long, long_out) = (at_work(model, module, length) for length in (7, 13))
        want, cotangent = torch.cat([short_out, long_out], 1), torch.randn(1, 20, 32)
        got = layer(torch.cat([short, long], 1), torch.tensor([[0] * 7 + [1] * 13]))
        assert_near(got, want)

        found = torch.autograd.grad(got, [short, long, *trained(layer)], cotangent)
        wanted = torch.autograd.grad(want, [short, long, *trained(module)], cotangent)
        assert_near(torch.cat(found[:2], 1), torch.cat(wanted[:2], 1))
        # The weights lie in another order, but each keeps its value. So sorting by value pairs their gradients.
        pairs = (found[2:], trained(layer)), (wanted[2:], trained(module))
        assert_near(*(flat(gradients)[by_value(weights, gradients)] for gradients, weights in pairs))

        # Where the frequencies follow the length, only the last token has seen the same length in both runs.
        first = -1 if name in ("llama dynamic", "phi3") else 0
        with torch.no_grad():
            for hidden, out, start in ((short, short_out, 0), (long, long_out, first)):
                cache = layer.new_cache(1, 16)
                steps = torch.cat([layer(token, cache=cache) for token in hidden.split(1, 1)], 1)
                assert_near(steps[:, start:], out[:, start:])


def trained(module):
    """No gradient reaches an indexer through the output."""
    return [x for name, x in module.named_parameters() if not name.startswith("indexer.")]


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors])


def by_value(weights, gradients):
    order = flat(gradients).argsort()
    return order[flat(weights)[order].argsort(stable=True)]


def test_limits_that_no_short_input_reaches_are_kept():
    def config_of(family, index, **changes):
        return SparseSelfAttention.from_transformers(attention_modules(build(family, **changes))[index]).config

    gemma = config_of("gemma2", 0, sliding_window=4096, attn_logit_softcapping=5e4, attention_dropout=0.25)
    assert (gemma.window_size, gemma.softcap, gemma.attention_dropout) == ((4095, 0), 5e4, 0.25)
    llama_4 = {"attention_chunk_size": 8192, "no_rope_layers": [1, 0], "max_position_embeddings": 10_485_760}
    chunked, whole = (config_of("llama4_text", index, **llama_4) for index in (0, 1))
    assert (chunked.chunk_size, chunked.chunk_by_document, chunked.query_temperature) == (8192, True, None)
    assert (whole.chunk_size, whole.query_temperature, whole.query_temperature_interval) == (None, 0.1, 8192)
    ministral = config_of("ministral3", 0, **GROUPED)
    assert (ministral.query_temperature_interval, ministral.query_temperature_offset) == (16384, 0)
    assert config_of("gpt2", 0, resid_pdrop=0.5).output_dropout == 0.5
    assert not config_of("gemma3_text", 1, use_bidirectional_attention=True).is_causal


def test_an_indexer_is_proved_although_it_would_keep_every_key_of_a_short_input():
    """With a single head, half of the scores are equal."""
    module = attention_modules(build("deepseek_v32", **V32 | {"index_topk": 2048, "index_n_heads": 1}))[0]
    selector = SparseSelfAttention.from_transformers(module).config.selector
    assert (selector.kind, selector.blocks, selector.block_size, module.indexer.index_topk) == (
        "shared_indexer",
        2048,
        1,
        2048,
    )
    module.indexer.wk.register_forward_hook(lambda _, __, out: out.flip(2))
    with pytest.raises(ValueError, match="The cause may be its indexer"):
        SparseSelfAttention.from_transformers(module)


def test_a_frozen_projection_is_not_joined_with_trained_ones():
    module = LlamaAttention(AutoConfig.for_model("llama", hidden_size=32, num_attention_heads=4), 0)
    module.k_proj.requires_grad_(False)
    with pytest.raises(ValueError, match=r"k_proj.weight is frozen.*freeze all of q_proj, k_proj, v_proj, or none"):
        SparseSelfAttention.from_transformers(module)


def test_the_copy_is_its_own_and_keeps_the_dtype_and_the_mode():
    config = AutoConfig.for_model("llama", hidden_size=32, num_attention_heads=4, num_hidden_layers=1)
    module = LlamaAttention(config, 0).bfloat16().train()
    module.o_proj.requires_grad_(False)
    before, random_state = pickle.dumps(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        layer = SparseSelfAttention.from_transformers(module, backend="reference", learnable_sinks=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert {x.dtype for x in layer.parameters()} == {torch.bfloat16}
    assert (layer.linear_qkv.weight.requires_grad, layer.linear_proj.weight.requires_grad) == (True, False)
    assert layer.training and module.training and layer.config.backend == "reference"
    layer.linear_proj.weight.zero_()
    torch.testing.assert_close(module.state_dict(), pickle.loads(before))
    assert pickle.loads(pickle.dumps(layer)).config == layer.config
    with pytest.raises(ValueError, match="no place for the module's linear_qkv"):
        SparseSelfAttention.from_transformers(module, num_query_groups=1)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("olmo", {"clip_qkv": 1e4}, "clip_qkv of 10000"),
        ("olmo", {"clip_qkv": 0.5}, "clip_qkv of 0.5"),
        ("bitnet", {}, "attn_sub_norm.weight"),
        ("cohere", {"use_qk_norm": True}, "q_norm, a CohereLayerNorm"),
        ("phimoe", EXPERTS | rope("linear", factor=2.0, short_mscale=1.0, long_mscale=1.2, **{ORIGINAL: 32}), "to 32"),
        ("falcon", {"alibi": True}, "FalconAttention"),
    ],
)
def test_what_the_layer_cannot_match_is_refused_by_name(family, changes, words):
    model = build(family, **({} if family == "falcon" else GROUPED) | changes)
    with pytest.raises(ValueError, match=f"{words}.*swap_attention"):
        SparseSelfAttention.from_transformers(attention_modules(model)[0])


def test_a_module_that_was_changed_or_mistaken_is_refused():
    hooked, patched, absent = (attention_modules(build("llama"))[0] for _ in range(3))
    hooked.k_proj.register_forward_hook(lambda _, __, out: out.clamp(-12, 12))
    patched.layer_idx = 9
    for module, words in [
        (hooked, "on large inputs"),
        (patched, "layer_idx 9"),
        (absent.to("meta"), "real weights"),
        (attention_modules(swapped(build("llama")))[0], "before the swap"),
        (build("llama"), "one layer's whole self-attention"),
    ]:
        with pytest.raises(ValueError, match=words):
            SparseSelfAttention.from_transformers(module)


@pytest.mark.parametrize("backend", ["blockwise", "pallas"])
def test_gemma_4s_layers_share_keys_with_heads_of_512(backend):
    model = build("gemma4_text", global_head_dim=512, attention_k_eq_v=True, initializer_range=0.05)
    modules, seen = attention_modules(model), {}
    for module in modules:
        module.register_forward_hook(
            lambda x, _, given, out: seen.update({x: (given["hidden_states"], out[0])}), with_kwargs=True
        )
    model(torch.arange(3, 16)[None], use_cache=False)
    for giver, taker in (modules[1::2], modules[::2])[: 1 + (backend == "blockwise")]:
        (x, _), (y, want) = seen[giver], seen[taker]
        first, second = (SparseSelfAttention.from_transformers(each, backend=backend) for each in (giver, taker))
        assert second.config.shares_kv and second.config.head_size == (512 if giver is modules[1] else 8)
        ids, shared = torch.tensor([[0] * 5 + [1] * 13]), SharedKV()
        packed = [torch.cat([torch.randn(1, 5, 32), each.detach()], 1) for each in (x, y)]
        first(packed[0], ids, shared_kv=shared)
        assert_near(got := second(packed[1], ids, shared_kv=shared)[:, 5:], want)
        theirs = {}
        taker_alone = functools.partial(_with_shared_states, model, theirs)
        taker_alone(giver, x.detach())
        wanted = torch.autograd.grad(taker_alone(taker, y.detach()).sin().sum(), giver.k_norm.weight)
        assert_near(torch.autograd.grad(got.sin().sum(), first.k_layernorm.weight)[0], wanted[0])
        if backend == "blockwise":
            cache, steps = first.new_cache(1, 13), []
            for part in (slice(6), slice(6, 7), slice(7, 13)):
                first(x[:, part], cache=cache, shared_kv=shared)
                steps.append(second(y[:, part], shared_kv=shared))
            assert_near(torch.cat(steps, 1), want)
    for given, words in (
        (None, "needs the shared_kv"),
        (SharedKV(), "needs the shared_kv"),
        (shared, "from a call with"),
    ):
        with pytest.raises(ValueError, match=words):
            second(y[:, :2], shared_kv=given)


def _with_shared_states(model, states, module, hidden):
    index = torch.arange(hidden.shape[1])
    distance = index[:, None] - index
    mask = torch.where((distance >= 0) & (distance < (module.sliding_window or 99)), 0, -torch.inf)[None, None]
    return module.forward(hidden, model.model.rotary_emb(hidden, index[None], module.layer_type), mask, states)[0]
