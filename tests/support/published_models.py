"""Tiny Hugging Face models in folders, in which every weight, window and RoPE setting changes the logits."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from megattn.models.base import Model
from megattn.training.run_config import load_config
from megattn.training.runtimes.base import Runtime

VOCABULARY = 260
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64}
SIZES |= {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None, "rms_norm_eps": 1e-2}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
SHORT = {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 16}
LONGROPE |= {"short_factor": [1.5] * 8, "long_factor": [1.0 + n for n in range(8)]}
GEMMA3 = {"sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 9, "rope_theta": 300.0}
GEMMA3 |= {"rope_local_base_freq": 20.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
# These use transformers 4's spellings, and `save_pretrained` writes those of transformers 5.
CASES = {
    "llama": ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3, "attention_bias": True}),
    "llama-dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 3.0}, "max_position_embeddings": 16}),
    "llama-longrope": ("llama", {"rope_scaling": LONGROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 5, "rope_theta": 100.0}),
    "ministral": ("ministral", {"sliding_window": 5, "layer_types": [GLOBAL, LOCAL, LOCAL]}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_scaling": {"type": "yarn", **SHORT}, "sliding_window": 5, "tie_word_embeddings": True}),
    "gemma2": (
        "gemma2",
        {
            "sliding_window": 5,
            "query_pre_attn_scalar": 9,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma3": ("gemma3_text", GEMMA3),
}
TOKENS = torch.randint(VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def settings_of(case, **changes):
    kind, settings = CASES[case]
    return json.loads(json.dumps({"model_type": kind} | SIZES | settings | changes))


def randomized(model, seed=0):
    random = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data = (
            (weight * (weight.dim() == 1) + 0.25 * torch.randn(weight.shape, generator=random)).bfloat16().float()
        )
    return model.eval()


def publish(folder, case="llama", seed=0, dtype=torch.float32, shard="50GB", **changes):
    """Saves a model and its tokenizer, and returns the model."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**settings_of(case, **changes))
    model = randomized(AutoModelForCausalLM.from_config(config, attn_implementation="eager"), seed)
    model.generation_config.update(do_sample=True, top_k=7, eos_token_id=[257, 258])
    weights = {name: x.to(dtype) for name, x in model.state_dict().items()} if dtype != torch.float32 else None
    model.save_pretrained(folder, state_dict=weights, max_shard_size=shard)
    write_tokenizer(folder)
    return model


def write_tokenizer(folder):
    """One token for each byte, in another order than the trainer's own, and a begin-of-text token before each text."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>", "<turn>"])
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def started_from(pretrained, *overrides):
    """The trainer's model before its first step."""
    config = load_config("tiny", [f"model.init_from={pretrained}", *overrides])
    return Runtime(torch.device("cpu"), config).build_model(config.model.vocab_size).eval()


@torch.no_grad()
def logits(model, tokens=TOKENS):
    if isinstance(model, Model):
        return model(tokens, torch.zeros_like(tokens), torch.arange(tokens.shape[1])[None])
    return model(tokens).logits


def gap(one, other, tokens=TOKENS):
    return (logits(one, tokens) - logits(other, tokens)).abs().max().item()
