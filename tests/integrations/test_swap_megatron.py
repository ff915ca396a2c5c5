"""A real Megatron-Core GPTModel on the CPU, with its own attention and with ours."""

import contextlib
import functools

import pytest
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from tiny_models import assert_same, differ

import megattn
from megattn import AttentionConfig, masks
from megattn.swap import CoreAttention, load_megatron_weights

pytestmark = pytest.mark.filterwarnings("ignore:::megatron.*")

TOKENS = torch.randint(64, (2, 16), generator=torch.Generator().manual_seed(0))
ROWS, COLUMNS = torch.arange(16)[:, None], torch.arange(16)
FUTURE = COLUMNS > ROWS
ROPE = {"position_embedding_type": "rope", "rotary_base": 500, "rotary_percent": 0.5}


@pytest.fixture(scope="module", autouse=True)
def one_rank_without_cuda():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "current_device", lambda: "cpu")
        patch.setattr(type(tensor_parallel.get_cuda_rng_tracker()), "fork", lambda *_: contextlib.nullcontext())
        # Without Transformer Engine, this module takes Megatron's mock of it for the real one.
        patch.setattr("megatron.core.transformer.multi_latent_attention.HAVE_TE", False)
        # Importing torch_xla's SPMD package, as other tests do, puts a new_group here that Megatron cannot call.
        patch.setattr(torch.distributed, "new_group", torch.distributed.distributed_c10d.new_group)
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        yield
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def build(core=None, rope=ROPE, **changes):
    settings = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
    settings |= {"attention_dropout": 0.0, "hidden_dropout": 0.0, "init_method_std": 0.2, "normalization": "RMSNorm"}
    yarn = {name: changes.pop(name) for name in list(changes) if name.startswith("yarn_")}
    kind = MLATransformerConfig if changes.get("multi_latent_attention") else TransformerConfig
    config = kind(**settings | changes, use_cpu_initialization=True)
    vars(config).update(yarn)
    parts = {name: getattr(config, name) for name in ("qk_layernorm", "qk_l2_norm", "multi_latent_attention")}
    spec = get_gpt_layer_local_spec(**parts, normalization="RMSNorm")
    if core is not None:
        spec.submodules.self_attention.submodules.core_attention = core
    torch.manual_seed(0)
    return GPTModel(config, spec, vocab_size=64, max_sequence_length=16, **rope)


def logits(model, tokens=TOKENS, hidden=FUTURE, **inputs):
    length = tokens.shape[1]
    if hidden is not None and hidden.dim() == 2:
        hidden = hidden[None, None, :length, :length]
    return model(tokens, torch.arange(length).expand_as(tokens), hidden, **inputs)


def with_gradients(model, run=logits, **inputs):
    model.zero_grad()
    out = run(model, **inputs)
    out.sin().mean().backward()
    return {"logits": out.detach()} | {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"apply_query_key_layer_scaling": True},
        {"softmax_scale": 0.9},
        {"softmax_type": "learnable"},
        {"softmax_type": "off-by-one"},
    ],
    ids=str,
)
def test_the_spec_and_the_swap_both_match_the_stock_model(changes):
    stock, ours = build(**changes), build(CoreAttention, **changes)
    want = with_gradients(stock)
    ours.load_state_dict(stock.state_dict())
    assert_same(with_gradients(ours), want)
    assert_same(with_gradients(ours, hidden=None), want)
    assert list(ours.sharded_state_dict()) == list(stock.sharded_state_dict())
    assert_same(with_gradients(megattn.swap_attention(stock, [1])), want)


MASKS = {
    "reset at documents": FUTURE | ((ROWS < 6) != (COLUMNS < 6)),
    "prefix": FUTURE & (COLUMNS >= 5),
}


@pytest.mark.parametrize("kind", MASKS)
def test_dense_masks(kind):
    assert_same(with_gradients(build(CoreAttention), hidden=MASKS[kind]), with_gradients(build(), hidden=MASKS[kind]))


def test_windows_and_overrides():
    """Megatron builds its window on CUDA only, so the stock layers get it as a dense mask."""
    stock, narrow = build(), (FUTURE | (ROWS - COLUMNS > 3))[None, None]
    want = logits(stock, hidden=narrow)
    for core in (
        functools.partial(CoreAttention, mask=masks.window(3)),
        ModuleSpec(CoreAttention, {"mask": masks.window(3)}),
    ):
        assert_same(logits(build(core)), want)
    assert_same(logits(build(CoreAttention, window_size=(3, 0))), want)
    stock.decoder.layers[0].self_attention.core_attention.register_forward_pre_hook(lambda _, args: (*args[:3], narrow))
    assert_same(logits(build(CoreAttention, window_size=(3, 0), window_attn_skip_freq=2)), logits(stock))


@pytest.mark.parametrize("backend", ["blockwise", "pallas"])
@pytest.mark.parametrize(("offsets", "padded"), [([0, 5, 16], None), ([0, 5, 11], [0, 8, 16])])
def test_packed_documents_equal_their_runs_alone(offsets, padded, backend):
    spans = [
        slice(start, start + end - begin)
        for start, begin, end in zip(padded or offsets, offsets, offsets[1:], strict=False)
    ]
    offsets, padded = (x and torch.tensor(x, dtype=torch.int32) for x in (offsets, padded))
    params = PackedSeqParams("thd", offsets, offsets, padded, padded, 11, 11)

    def packed(model):
        out = logits(model, TOKENS[:1], None, packed_seq_params=params)
        return torch.cat([out[:, span] for span in spans], 1)

    def alone(model):
        return torch.cat([logits(model, TOKENS[:1, span]) for span in spans], 1)

    ours = build(functools.partial(CoreAttention, backend=backend))
    assert_same(with_gradients(ours, packed), with_gradients(build(), alone))


def test_dropout_and_attention_bias():
    model, want = build(CoreAttention, attention_dropout=0.5), logits(build())
    assert differ(logits(model), want)
    assert_same(logits(model.eval()), want)
    core, x, bias = (
        model.decoder.layers[0].self_attention.core_attention,
        torch.randn(16, 2, 4, 8),
        torch.randn(1, 4, 16, 16),
    )
    heads = x.permute(1, 2, 0, 3)
    want = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, bias.masked_fill(FUTURE, -torch.inf))
    assert_same(core(x, x, x, None, attention_bias=bias), want.permute(2, 0, 1, 3).flatten(2))


def test_what_core_attention_cannot_honour_is_refused():
    for name, value in (("qk_clip", True), ("log_max_attention_logit", True)):
        model = build()
        setattr(model.config, name, value)
        with pytest.raises(ValueError, match=name):
            megattn.swap_attention(model)
        with pytest.raises(ValueError, match=name):
            CoreAttention(model.config, 1, None, "self")
    core, x = build(CoreAttention).decoder.layers[0].self_attention.core_attention, torch.zeros(16, 4, 8)
    short, long = torch.tensor([0, 5, 16]), torch.tensor([0, 9, 16])
    for params, words in [
        (PackedSeqParams("sbhd", short, short), "qkv_format 'thd'"),
        (PackedSeqParams("thd", short, long), "must be equal"),
        (PackedSeqParams("thd", long, long, short, short), r"leaves no room for documents of \[9, 7\]"),
        (PackedSeqParams("thd", short * 2, short * 2), "at most the 16 tokens"),
    ]:
        with pytest.raises(ValueError, match=words):
            core(x, x, x, None, packed_seq_params=params)


class LatentCore(torch.nn.Module):
    """Megatron's own core attention needs Transformer Engine for values that are narrower than the keys."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, q, k, v, mask, **_):
        scores = torch.einsum("qbhd,kbhd->bhqk", q, k) * self.scale
        return torch.einsum("bhqk,kbhd->qbhd", scores.masked_fill(mask, -torch.inf).softmax(-1), v).flatten(2)


YARN = {"rotary_scaling_factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 4.0, "beta_slow": 0.5}
YARN |= {"mscale": 0.7, "mscale_all_dim": 0.0}
LATENT = {"core": LatentCore, "multi_latent_attention": True, "num_query_groups": 4, "rotary_base": 500}
LATENT |= {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_head_dim": 6, "qk_pos_emb_head_dim": 8, "v_head_dim": 4}
LAYERS = {
    "plain": {},
    "norms": {"add_bias_linear": False, "add_qkv_bias": True, "qk_layernorm": True, "kv_channels": 16},
    "sinks": {"rotary_interleaved": True, "softmax_type": "learnable", "softmax_scale": 0.2},
    "gate and L2 norm": {"attention_output_gate": True, "qk_l2_norm": True},
    "llama3": {"rope": ROPE | {"rotary_base": 5e5, "rope_scaling": True, "rope_scaling_factor": 16}, "kv_channels": 32},
    "linear": {"rope": ROPE | {"seq_len_interpolation_factor": 3}},
    "yarn": {"rope": {"position_embedding_type": "yarn", "rotary_base": 500}}
    | {f"yarn_{name}": x for name, x in (YARN | {"correction_range_round_to_int": False}).items()},
    "latent": LATENT | {"qk_layernorm": True, "rope": {"position_embedding_type": "rope"}},
    "latent with YaRN": LATENT | YARN | {"mscale_all_dim": 1.2, "q_lora_rank": None, "rope": {}},
    "latent with RoPE": LATENT | {"rope_type": "rope", "rotary_percent": 0.5, "mscale_all_dim": 1.0, "rope": {}},
}


@pytest.mark.parametrize("kind", LAYERS)
def test_megatrons_weights_run_in_sparse_self_attention(kind):
    model, hidden = build(**LAYERS[kind]), torch.randn(16, 2, 32, requires_grad=True)
    stock = model.decoder.layers[1].self_attention
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    angles = None if kind.startswith("latent") else model.rotary_pos_emb(16)
    with torch.compiler.set_stance("force_eager"):
        out, bias = stock(hidden, FUTURE[None, None], rotary_pos_emb=angles[0] if kind == "yarn" else angles)
    want = out if bias is None else out + bias

    layer = megattn.SparseSelfAttention(AttentionConfig.from_megatron(model.config, **LAYERS[kind].get("rope", ROPE)))
    load_megatron_weights(layer, model.state_dict(), "decoder.layers.1.self_attention")
    got = layer(hidden.transpose(0, 1)).transpose(0, 1)
    assert_same(got, want)
    assert_same(*(torch.autograd.grad(x.sin().sum(), hidden)[0] for x in (got, want)))


def test_latent_norms_that_transformer_engine_fused_are_loaded():
    model = build(**LAYERS["latent"])
    weights = model.decoder.layers[0].self_attention.state_dict()
    for name in ("q", "kv"):
        weights[f"linear_{name}_up_proj.layer_norm_weight"] = weights.pop(f"{name}_layernorm.weight").normal_()
    layer = megattn.SparseSelfAttention(AttentionConfig.from_megatron(model.config))
    load_megatron_weights(layer, weights)
    assert torch.equal(layer.q_layernorm.weight, weights["linear_q_up_proj.layer_norm_weight"])
    assert torch.equal(layer.kv_layernorm.weight, weights["linear_kv_up_proj.layer_norm_weight"])


@pytest.mark.parametrize(
    ("changes", "more", "words"),
    [
        ({"qk_layernorm": True}, {}, "has no q_layernorm.weight"),
        ({"add_bias_linear": False}, {}, "no place for linear_proj.bias"),
        ({"num_query_groups": 4}, {}, r"linear_qkv.weight has shape \(64, 32\), but the layer needs \(96, 32\)"),
        ({}, {"linear_qkv.layer_norm_weight": torch.ones(32)}, "input norm"),
    ],
)
def test_weights_that_do_not_fit_are_refused_and_none_is_loaded(changes, more, words):
    model = build()
    layer = megattn.SparseSelfAttention(AttentionConfig.from_megatron(model.config, **ROPE, **changes))
    before = layer.linear_proj.weight.clone()
    with pytest.raises(ValueError, match=words):
        load_megatron_weights(layer, model.decoder.layers[0].self_attention.state_dict() | more)
    assert torch.equal(layer.linear_proj.weight, before)
