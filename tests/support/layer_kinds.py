"""Small layers that between them have every part of today's models."""

import dataclasses

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from megattn import AttentionConfig, SparseSelfAttention, masks

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4, ORIGINAL: 16, "mscale": 1, "mscale_all_dim": 0.5}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1, 1, 2, 2],
    "long_factor": [2, 3, 5, 9],
    "factor": 4,
    ORIGINAL: 9,
}
LATENT = {"multi_latent_attention": True, "num_query_groups": None, "kv_lora_rank": 10, "qk_head_dim": 6}
LATENT |= {"qk_pos_emb_head_dim": 4, "v_head_dim": 8}
KINDS = {
    "plain": {},
    "window": {"window_size": (4, 0), "learnable_sinks": True, "softcap": 2.0},
    "gated": {"attention_output_gate": True, "qk_layernorm": True, "qk_norm_across_heads": True}
    | {"layernorm_zero_centered_gamma": True, "num_query_groups": 1, "add_bias_linear": True, "rope_scaling": LONGROPE},
    "gated groups": {"attention_output_gate": True, "qk_layernorm": True, "add_bias_linear": True},
    "llama 4": {"chunk_size": 6, "chunk_by_document": True, "qk_l2_norm": True, "qk_norm_after_rope": True}
    | {"query_temperature": 0.5, "query_temperature_interval": 3, "rotary_interleaved": True},
    "latent": LATENT | {"q_lora_rank": 12, "qk_layernorm": True, "add_qkv_bias": True, "rope_scaling": YARN},
    "latent window": LATENT | {"window_size": (5, 0)},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 3, ORIGINAL: 6}, "rotary_base": 100},
    "gemma 4": {"keys_as_values": True, "v_l2_norm": True, "qk_layernorm": True, "rotary_percent": 0.5}
    | {"rope_scaling": {"rope_type": "proportional"}},
    "chunks": {"chunk_size": 5, "rotary_percent": 0, "score_mod": "alibi"},
    "learned bias": {"score_mod": "relative_bias", "window_size": (6, 0)},
    "by head": {"mask": masks.per_head([masks.causal(), masks.window(2)] * 2)},
    "moba": {"selector": {"kind": "moba", "block_size": 3, "blocks": 2}, "learnable_sinks": True},
    "indexer": {"selector": {"kind": "indexer", "block_size": 4, "blocks": 2, "head_size": 8, "loss_queries": 12}},
    "shared indexer": LATENT
    | {"q_lora_rank": 12, "qk_layernorm": True}
    | {"selector": {"kind": "shared_indexer", "block_size": 1, "blocks": 5, "local_blocks": 0, "head_size": 6}},
    "latent moba": LATENT | {"selector": {"kind": "moba", "block_size": 2, "blocks": 3}},
}
SHARDED = ("gated", "llama 4", "latent")
SELECTING = ("moba", "indexer", "shared indexer")


def make_layer(kind, **changes):
    torch.manual_seed(0)
    settings = {"hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2} | KINDS[kind] | changes
    layer = SparseSelfAttention(AttentionConfig(**settings))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


def assert_near(got, want):
    got = got.full_tensor() if isinstance(got, DTensor) else got
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=2e-5 * max(want.abs().max().item(), 1))


def check_sharded(kind, sharding, device="cpu", length=24, backend="auto", cached=True, **options):
    """Compares outputs, gradients and cached decoding with the same layer on one device."""
    plain = make_layer(kind, backend="reference")
    split = SparseSelfAttention(dataclasses.replace(plain.config, backend=backend), sharding, **options)
    weights = {
        name: distribute_tensor(x, own.device_mesh, own.placements) if isinstance(own, DTensor) else x
        for (name, x), own in zip(plain.state_dict().items(), split.state_dict().values(), strict=True)
    }
    split.load_state_dict(weights)
    split.to(device)
    hidden, cotangent = torch.randn(2, 2, length, 32)
    ids = (torch.arange(length) >= torch.tensor([[7], [length - 3]])).long()
    positions = torch.arange(length) - ids * torch.tensor([[7], [length - 3]])
    order = torch.tensor(sharding.token_order(length)) if sharding else torch.arange(length)
    inputs = [x[:, order].to(device) for x in (hidden, ids, positions)]

    def run(layer, cotangent, hidden, *ids):
        out, loss = layer(hidden.requires_grad_(), *ids, return_indexer_loss=True)
        return out, loss, *torch.autograd.grad((out * cotangent).sum() + 10 * loss, [hidden, *layer.parameters()])

    got = run(split, cotangent[:, order].to(device), *inputs[: 3 if sharding and sharding.balanced else 2])
    _finish(device)
    want, loss, d_hidden, *d_weights = run(plain, cotangent, hidden, ids)
    for found, wanted in zip(got, [want[:, order], loss, d_hidden[:, order], *d_weights], strict=True):
        assert_near(found, wanted)
    if not cached:
        return

    with torch.no_grad():
        more = torch.randn(2, 1, 32)
        want = plain(torch.cat([hidden, more], 1), torch.cat([ids, ids[:, -1:]], 1))
        cache = split.new_cache(2, length + 4)
        first, swapped = split(*inputs, cache=cache), cache.fork()
        swapped.reorder([1, 0])
        outputs = first, split(more.to(device), cache=cache), split(more.flip(0).to(device), cache=swapped)
        _finish(device)
        assert_near(outputs[2], want[:, -1:].flip(0))
        assert_near(outputs[0], want[:, order])
        assert_near(outputs[1], want[:, -1:])


def _finish(device):
    if device == "xla":
        import torch_xla

        torch_xla.sync()
