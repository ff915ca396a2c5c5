"""Tries `SparseSelfAttention.from_transformers` on a tiny model of every text decoder that transformers has.

    python scripts/survey_transformers.py [FAMILY ...]

The reference is the whole model at work: each attention module's input and output are recorded while it runs one
document. The layer gets two such documents packed into one row, and then one of them token by token through its cache.
A hybrid, whose recurrent layers no attention can stand for, is only partly right.
The exit status is 1 if any module was accepted and then gave another output.
"""

from __future__ import annotations

import collections
import copy
import sys
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from megattn import SharedKV, SparseSelfAttention
from megattn.masks.queries import is_causal

TOLERANCE = 2e-4
LENGTHS = (19, 26)
SIZES: dict[tuple[str, ...], Any] = {
    ("hidden_size", "d_model", "n_embd", "embedding_size", "word_embed_proj_dim", "lru_width", "hidden_dim"): 64,
    ("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads", "encoder_attention_heads"): 4,
    ("num_key_value_heads", "num_global_key_value_heads"): 2,
    ("head_dim", "global_head_dim", "v_head_dim", "qk_nope_head_dim", "index_head_dim", "kv_channels"): 16,
    ("qk_rope_head_dim", "rotary_dim"): 8,
    ("q_lora_rank", "kv_lora_rank"): 24,
    ("index_topk",): 6,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"): 4,
    ("sliding_window", "attention_chunk_size", "floor_scale"): 7,
    ("intermediate_size", "moe_intermediate_size", "intermediate_size_mlp", "ffn_dim", "decoder_ffn_dim"): 32,
    ("shared_expert_intermediate_size", "shared_intermediate_size", "expert_ffn_hidden_size", "ffn_hidden_size"): 32,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 4,
    ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk"): 2,
    ("n_group", "num_expert_group", "topk_group", "first_k_dense_replace"): 1,
    ("vocab_size", "vocab_size_per_layer_input"): 128,
    ("pad_token_id", "bos_token_id", "eos_token_id"): 0,
}
# These families need more than SIZES to be tiny and still have attention.
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
TOWER = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
EXTRAS: dict[str, dict[str, Any]] = {
    "bamba": MAMBA | {"attn_layer_indices": [1, 3]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "bailing_hybrid": {"layer_group_size": 2, "linear_num_heads": 4, "linear_head_dim": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}},
    "kolibri1_1": {"index_num_heads": 1},
    "minimax_m3_vl_text": {
        "index_n_heads": 2,
        "index_block_size": 3,
        "index_topk_blocks": 3,
        "dense_intermediate_size": 32,
    }
    | {"layer_types": ["full_attention", "indexed_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "phi4_multimodal": {"vision_config": TOWER | {"num_hidden_layers": 1}, "audio_config": TOWER | {"num_blocks": 1}},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xlm": {"emb_dim": 64, "causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "plbart": {"decoder_attention_heads": 4, "decoder_layers": 2},
    "whisper": {"decoder_attention_heads": 4, "decoder_layers": 2},
    "musicgen": {"num_codebooks": 1},
    "musicgen_melody": {"num_codebooks": 1},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 8},
    "gemma3n": {"num_kv_shared_layers": 0},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4},
    "nemotron": {"num_key_value_heads": 2},
}
EXTRAS |= {name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")}


def tiny_config(family: str, **changes: Any) -> Any:
    """Returns the config of the family's text decoder."""
    default = transformers.AutoConfig.for_model(family).get_text_config(decoder=True)
    given = default.to_dict()
    sizes = {name: size for names, size in SIZES.items() for name in names if type(given.get(name)) is int}
    if "kv_lora_rank" in sizes:
        sizes = {name: size for name, size in sizes.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    if "is_decoder" in given:
        sizes["is_decoder"] = True
    changes |= (
        {"vocab_size_per_layer_input": changes["vocab_size"]}
        if "vocab_size" in changes and "vocab_size_per_layer_input" in sizes
        else {}
    )
    config = type(default)(**sizes | EXTRAS.get(family, {}) | changes)
    with torch.device("meta"):
        count = sum(x.numel() for x in class_of(family, config)(copy.deepcopy(config)).parameters())
    if count > 1e8:
        raise ValueError(f"it still has {count} parameters")
    return config


def class_of(family: str, config: Any) -> Any:
    kind = transformers.MODEL_MAPPING.get(type(config), None)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), kind)
    return kind or getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])


def tiny_model(family: str) -> nn.Module:
    """Returns the family's text decoder, with weights that are large enough for every part to matter."""
    config = tiny_config(family)
    config._attn_implementation, kind = "eager", class_of(family, config)
    torch.manual_seed(0)
    model = kind(config).float().eval()
    for module in attention_modules(model):
        for x in module.parameters():
            x.data += torch.randn_like(x) * (0.15 if x.dim() > 1 else 0.3)
    return model  # type: ignore[no-any-return]


def attention_modules(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if type(each).__name__.endswith(("Attention", "MLA", "Attn"))]


def recorded(model: nn.Module, length: int) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    """Runs one document, and returns the input and the output of each attention module that took part."""
    found = {}

    def note(module: nn.Module, args: Any, kwargs: Any, out: Any) -> None:
        hidden = kwargs["hidden_states"] if "hidden_states" in kwargs else next(iter((*args, *kwargs.values())))
        found[module] = hidden.clone(), (out if isinstance(out, Tensor) else out[0]).clone()

    hooks = [each.register_forward_hook(note, with_kwargs=True) for each in attention_modules(model)]
    model(torch.randint(3, 100, (1, length)), use_cache=False)
    for hook in hooks:
        hook.remove()
    return found


def error_of(layers: list[SparseSelfAttention], recordings: list[list[tuple[Tensor, Tensor]]]) -> float:
    """Measures the last layer. Any layer before it only hands on its keys and values."""
    segment_ids = torch.repeat_interleave(torch.tensor(LENGTHS))[None]

    def run(inputs: list[Tensor], ids: Tensor | None = None, cache: Any = None) -> Tensor:
        shared = SharedKV() if len(layers) > 1 else None
        out = layers[0](inputs[0], ids, cache=cache, shared_kv=shared)
        return out if shared is None else layers[1](inputs[1], ids, shared_kv=shared)  # type: ignore[no-any-return]

    wanted = torch.cat([out for _, out in recordings[-1]], 1)
    errors = [(run([torch.cat([x for x, _ in each], 1) for each in recordings], segment_ids) - wanted).abs().max()]
    if is_causal(layers[0].mask):
        cache = layers[0].new_cache(1, LENGTHS[1])
        steps = [run([each[1][0][:, n, None] for each in recordings], cache=cache) for n in range(LENGTHS[1])]
        errors.append((torch.cat(steps, 1) - recordings[-1][1][1]).abs().max())
    return float(torch.stack(errors).max() / wanted.abs().max())


def is_hybrid(model: nn.Module, converted: list[nn.Module]) -> bool:
    """Says whether a token still affects later ones when the converted modules give only zeros."""

    def silenced(_: nn.Module, __: Any, out: Any) -> Any:
        return out * 0 if isinstance(out, Tensor) else (out[0] * 0, *out[1:])

    hooks = [each.register_forward_hook(silenced) for each in converted]
    one, other = (model(torch.tensor([[5, first, 7]]), use_cache=False)[0][:, -1] for first in (8, 9))
    for hook in hooks:
        hook.remove()
    return bool((one - other).abs().max() > 1e-5 * one.abs().max())


def verdict(family: str) -> tuple[str, str]:
    try:
        model = tiny_model(family)
        runs = [recorded(model, length) for length in LENGTHS]
    except Exception as error:
        return "not built", repr(error)
    layers, errors, refusals = dict[nn.Module, SparseSelfAttention](), [], []
    for module in runs[0]:
        try:
            layer = SparseSelfAttention.from_transformers(module)
        except ValueError as error:
            refusals.append(str(error))
            continue
        alike = [x for x, own in layers.items() if own.mask == layer.mask and not own.config.shares_kv]
        layers[module], used = layer, [*alike[-1:] * layer.config.shares_kv, module]
        errors.append(error_of([layers[x] for x in used], [[run[x] for run in runs] for x in used]))
    if not all(error <= TOLERANCE for error in errors):
        return "WRONG", f"{errors}"
    if not errors:
        return ("refused", refusals[0]) if refusals else ("no attention", "")
    if refusals or is_hybrid(model, list(layers)):
        return "partly right", refusals[0] if refusals else "It has other layers that mix tokens."
    return "right", f"{max(errors):.1e}"


def main(families: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts: collections.Counter[str] = collections.Counter()
    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with torch.no_grad():
            result, detail = verdict(family)
        counts[result] += 1
        print(f"{family:28} {result:13} {' '.join(detail.split())}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
