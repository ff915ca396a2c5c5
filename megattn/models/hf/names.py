"""Says which of a Hugging Face model's tensors make up each weight of the GPT."""

from __future__ import annotations

from typing import NamedTuple

from megattn.models.config import ModelConfig

PREFIX, THEIR_HEAD, THEIR_EMBEDDING = "model.", "lm_head.weight", "model.embed_tokens.weight"
_OUTSIDE = {"embedding.weight": THEIR_EMBEDDING, "norm.weight": "model.norm.weight", "head.weight": THEIR_HEAD}
_IN_A_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.linear_proj": "self_attn.o_proj",
    "attention.q_layernorm": "self_attn.q_norm",
    "attention.k_layernorm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "post_ffn_norm": "post_feedforward_layernorm",
}


class Strand(NamedTuple):
    """One of their tensors. Our weight takes `rows` rows from each of its strands in turn, until they run out."""

    name: str
    rows: int
    shape: tuple[int, ...]


def strands(name: str, shape: tuple[int, ...], config: ModelConfig) -> list[Strand]:
    """Returns the tensors of a stock class that make up our weight. Only linear_qkv has more than one."""
    if name in _OUTSIDE:
        return [Strand(_OUTSIDE[name], shape[0], shape)]
    _, number, inner = name.split(".", 2)
    module, _, leaf = inner.rpartition(".")
    block = f"{PREFIX}layers.{number}"
    if module == "attention.linear_qkv":
        layer = config.attention  # In a stock class all layers have the same heads.
        heads = {"q": layer.num_attention_heads // layer.kv_heads, "k": 1, "v": 1}
        rows = {f"{block}.self_attn.{x}_proj.{leaf}": count * layer.head_size for x, count in heads.items()}
        return [Strand(theirs, count, (count * layer.kv_heads, *shape[1:])) for theirs, count in rows.items()]
    if module == "ffn_norm" and not config.post_norms:  # Llama names this norm after what comes before it.
        module = "post_attention_norm"
    return [Strand(f"{block}.{_IN_A_BLOCK[module]}.{leaf}", shape[0], shape)]


def own_strands(name: str, shape: tuple[int, ...]) -> list[Strand]:
    """Like `strands`, for a model that was exported in megattn's own class."""
    return [Strand(PREFIX + name, shape[0], shape)]
