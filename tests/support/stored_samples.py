"""Objects that users pickle, and how to get a result from each.

Each folder in tests/compatibility was written by the release of its name, with `write(folder)`. Never write them again:
every later release must open them. The classes and functions here stand for a user's own, and must keep their names.
"""

import contextlib
import functools
import pickle
import types
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import megattn
from megattn import masks

HIDDEN = torch.linspace(-30, 30, 2 * 12 * 8).sin().view(2, 12, 8)
IDS = torch.tensor([[0] * 5 + [1] * 7, [0] * 10 + [-1] * 2])
TOKENS = torch.arange(24).view(2, 12) % 13


def even_keys(b, h, q_idx, kv_idx):
    return kv_idx % 2 == 0


def doubled(score, b, h, q_idx, kv_idx):
    return 2 * score


@dataclass(frozen=True)
class EveryThird(masks.Mask):
    first: int

    def allows(self, pairs):
        return pairs.key % 3 == self.first


class NanoAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj, self.n_head = nn.Linear(8, 24), nn.Linear(8, 8), 2

    def forward(self, x):
        q, k, v = self.c_attn(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return self.c_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class OwnAttention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


class FlexMixer(nn.Module):
    def forward(self, x):
        return flex_attention(x[:, None], x[:, None], x[:, None])[:, 0]


def own_forward(module, attend, x):
    return attend(x[:, None], x[:, None], x[:, None], masks.causal())[:, 0]


def every_mask():
    from torch.nn.attention.flex_attention import create_block_mask

    bands = (masks.window(2) | masks.prefix(1)) & ~masks.chunked(2)
    layouts = masks.blocks(np.tri(3), 4) & masks.from_block_mask(create_block_mask(even_keys, 1, 1, 12, 12, "cpu"))
    return masks.per_head([bands | EveryThird(1), layouts | (masks.causal() & masks.from_mod(even_keys))])


def layer(sharding=None, **settings):
    return megattn.SparseSelfAttention(megattn.AttentionConfig(8, 2, 1, **settings), sharding)


def trainers_gpt():
    from megattn.models.config import ModelConfig
    from megattn.models.gpt import GPT

    return GPT(ModelConfig(1, megattn.AttentionConfig(8, 2), ffn_hidden_size=8), 13)


def swapped_own_models():
    megattn.swap.register(OwnAttention, own_forward)
    return megattn.swap_attention(nn.Sequential(NanoAttention(), OwnAttention()), mask=masks.window(3), check=HIDDEN)


def swapped_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=13, initializer_range=0.5, **sizes)).eval()
    return megattn.swap_attention(model, [1], mask=masks.window(2), softcap=2.0, score_mod=doubled)


class NanoGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe, self.attn = nn.Embedding(13, 8), nn.Embedding(12, 8), NanoAttention()

    def forward(self, tokens):
        return self.attn(self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1])))


def gpt2(**options):
    from transformers import AutoModelForCausalLM, GPT2Config

    config = GPT2Config(vocab_size=13, n_embd=8, n_layer=2, n_head=2, n_positions=12, initializer_range=0.5)
    return AutoModelForCausalLM.from_config(config, **options).eval()


def layer_and_cache():
    attention = layer(window_size=(3, 0), rope_scaling={"rope_type": "linear", "factor": 2})
    with torch.no_grad():
        attention(HIDDEN, IDS, cache=(cache := attention.new_cache(2, 64)))
    return attention, cache


def _continued(pair):
    attention, cache = pickle.loads(pickle.dumps(pair))
    return attention(HIDDEN[:, :3], cache=cache)


def _run_gpt2(model):
    return model(TOKENS, position_ids=TOKENS[:1] % 7, use_cache=False).logits


def core_attention():
    settings = {"context_parallel_size": 1, "tensor_model_parallel_size": 1, "num_attention_heads": 2}
    settings |= {"softmax_type": "off-by-one", "attention_dropout": 0.0, "use_cpu_initialization": True}
    config = types.SimpleNamespace(**settings, params_dtype=torch.float32)
    return megattn.swap.CoreAttention(config, 1, types.SimpleNamespace(name="causal"), "self", softcap=1.0)


def layer_on_a_device_mesh():
    from torch.distributed.device_mesh import init_device_mesh

    return layer(megattn.Sharding(init_device_mesh("cpu", (1,), mesh_dim_names=("tensor",)), heads="tensor"))


def layer_on_an_xla_mesh():
    from torch_xla.distributed.spmd import Mesh

    return layer(megattn.Sharding(Mesh(np.arange(8), (2, 2, 2), ("a", "b", "c")), "a", "b", "c"))


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _run_layer(module):
    return module(HIDDEN, IDS)


_TILING = megattn.Tiling(megattn.Tiles(128, 128, 1))
# For each file: the function that builds its object, and the function that gets a tensor from that object.
SAMPLES = {
    "config": (
        lambda: megattn.AttentionConfig(8, 2, mask=every_mask(), score_mod=megattn.mods.Alibi(2)),
        lambda config: torch.tensor(np.stack([config.build_mask().to_dense(12, head=head) for head in (0, 1)])),
    ),
    "layer": (functools.partial(layer, score_mod="alibi", qk_layernorm=True, learnable_sinks=True), _run_layer),
    "layer_with_masks": (lambda: layer(mask=every_mask(), score_mod="relative_bias"), _run_layer),
    "layer_on_pallas": (functools.partial(layer, backend="pallas", tiling=_TILING, softcap=1.0), _run_layer),
    "gpt": (trainers_gpt, lambda model: model(TOKENS, IDS, TOKENS)),
    "swapped_own_models": (swapped_own_models, lambda model: model(HIDDEN, segment_ids=IDS)),
    "swapped_llama": (swapped_llama, lambda model: model(TOKENS, segment_ids=IDS.abs(), use_cache=False).logits),
    "swap_report": (lambda: megattn.swap.report(swapped_llama()), lambda x: torch.tensor(list(str(x).encode()))),
    "core_attention": (core_attention, lambda core: core(*[HIDDEN.view(12, 2, 2, 4)] * 3, None)),
    "layer_on_a_device_mesh": (layer_on_a_device_mesh, _run_layer),  # inside `one_rank`
    "layer_on_an_xla_mesh": (layer_on_an_xla_mesh, lambda x: x.to("xla")(HIDDEN.to("xla"), IDS.to("xla")).cpu()),
}
_INDEXER = {"kind": "shared_indexer", "block_size": 2, "blocks": 2, "head_size": 4}
_LATENT = {
    "multi_latent_attention": True,
    "kv_lora_rank": 4,
    "qk_head_dim": 4,
    "qk_pos_emb_head_dim": 2,
    "v_head_dim": 4,
}
SINCE_09052F5 = {
    "layer_with_an_indexer": (functools.partial(layer, selector=_INDEXER, qk_layernorm=True), _run_layer),
    "latent_layer": (lambda: megattn.SparseSelfAttention(megattn.AttentionConfig(8, 2, **_LATENT)), _run_layer),
    "layer_with_chunks": (functools.partial(layer, chunk_size=4), _run_layer),
    "layer_and_cache": (layer_and_cache, _continued),
    "swapped_nanogpt": (lambda: megattn.swap_attention(NanoGPT()), lambda model: model(TOKENS, segment_ids=IDS)),
    "swapped_gpt2": (
        lambda: megattn.swap_attention(gpt2(), selector={"kind": "moba", "block_size": 2, "blocks": 2}),
        lambda model: model(TOKENS, segment_ids=IDS.abs(), use_cache=False).logits,
    ),
    "gpt2_that_never_ran": (functools.partial(gpt2, attn_implementation="megattn"), _run_gpt2),
}


def write(folder):
    """Run this in torch_xla's SPMD mode, with eight virtual devices."""
    results = {}
    with one_rank():
        for name, (build, run) in (SAMPLES | SINCE_09052F5).items():
            torch.manual_seed(0)
            torch.save(sample := build(), folder / f"{name}.pt")
            results[name] = run(sample).detach().numpy()
    np.savez_compressed(folder / "results.npz", **results)
