"""Tiny Hugging Face models with eager attention, and batches for them. They share shapes, and so kernel traces."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import megattn

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
MIXED = {**GROUPED, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
FAMILIES = {
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 4},
    "qwen2": {**MIXED, "use_sliding_window": True},
    "gemma2": {**MIXED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 3},
    "gemma3_text": {**MIXED, "query_pre_attn_scalar": 8},
    "gpt_oss": {**MIXED, **EXPERTS},
}
OTHERS = {"llama4_text": {**GROUPED, **EXPERTS, "attention_chunk_size": 4, "intermediate_size_mlp": 32}}
OTHERS["gemma4_text"] = {**MIXED, "num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "global_head_dim": 8}
OTHERS["gemma4_text"] |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4}
OTHERS["qwen3_next"] = {**GROUPED, "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
OTHERS["qwen3_next"] |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
OTHERS["qwen3_next"] |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}

TOKENS = torch.randint(3, 64, (3, 10), generator=torch.Generator().manual_seed(0))
PADDING = torch.tensor([[0] * 3 + [1] * 7, [1] * 8 + [0] * 2, [1] * 10])
LEFT_PADDING = torch.tensor([[0] * 3 + [1] * 7, [0] + [1] * 9, [1] * 10])
POSITIONS = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5]])


def build(family, implementation="eager", auto=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | (FAMILIES | OTHERS).get(family, {}) | changes)
    return auto.from_config(config, attn_implementation=implementation).eval()


def swapped(model, *args, **overrides):
    return megattn.swap_attention(copy.deepcopy(model), *args, **overrides)


def logits_and_gradients(model, real=PADDING, **inputs):
    """Of the real tokens."""
    model.zero_grad()
    logits = model(TOKENS, **{"attention_mask": real, **inputs}).logits[real.bool()]
    logits.sin().mean().backward()
    return {"logits": logits.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def generate(model, tokens=TOKENS, real=LEFT_PADDING, count=4, **options):
    """The logits of each greedy step."""
    options |= {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    result = model.generate(tokens, attention_mask=real, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(result.logits, 1)


def assert_same(got, want):
    """Within float32 rounding of each tensor's largest value."""
    got, want = (x if isinstance(x, dict) else {"result": x} for x in (got, want))
    assert got.keys() == want.keys()
    for name, wanted in want.items():
        tolerance = 5e-5 * max(wanted.abs().max().item(), 1e-3)
        torch.testing.assert_close(got[name], wanted, atol=tolerance, rtol=0, msg=lambda text, n=name: f"{n}: {text}")


def differ(a, b):
    return (a - b).abs().max() > 1e-2
