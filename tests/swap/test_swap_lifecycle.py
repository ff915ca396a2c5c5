"""What users do with a swapped model: undo it, swap it again, copy, save, checkpoint and compile it."""

import copy
import math
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from tiny_models import PADDING, POSITIONS, TOKENS, assert_same, build, differ, generate, logits_and_gradients, swapped

import megattn
from megattn import masks
from megattn.swap import report, restore

NARROW = masks.window(1)


def state(model):
    """All that a swap could leave behind."""
    return [
        (name, sorted(vars(module)), len(module._forward_pre_hooks), len(module._forward_hooks))
        + ((type(module.config), module.config._attn_implementation) if hasattr(module, "config") else ())
        for name, module in model.named_modules()
    ]


@pytest.mark.parametrize("layers", [None, [1]])
def test_parameters_stay_and_restore_undoes_everything(layers):
    model = build("llama", "sdpa")
    want, before, keys = model(TOKENS).logits, state(model), list(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters())
    assert megattn.swap_attention(model, layers, mask=NARROW) is model
    assert differ(model(TOKENS).logits, want)
    assert list(model.state_dict()) == keys
    assert list(map(id, model.parameters())) == list(map(id, optimizer.param_groups[0]["params"]))
    assert restore(model) is model
    assert state(model) == before
    assert torch.equal(model(TOKENS).logits, want)


def test_swaps_add_up_and_the_report_follows():
    eager = build("llama", num_hidden_layers=3)
    model = swapped(eager, [0, -1], backend="reference", softcap=2.0)
    megattn.swap_attention(model, "model.layers.2", mask=NARROW, softcap=None)
    assert str(report(model)).splitlines() == [
        "2 of 3 attention layers are swapped",
        "  0  model.layers.0.self_attn (LlamaAttention): megattn, backend=reference, softcap=2.0",
        "  1  model.layers.1.self_attn (LlamaAttention): its own attention",
        "  2  model.layers.2.self_attn (LlamaAttention): megattn, backend=reference, mask=window(1, 0)",
    ]
    assert_same(restore(model, 0)(TOKENS).logits, swapped(eager, 2, mask=NARROW)(TOKENS).logits)
    assert [layer.swapped for layer in report(model).layers] == [False, False, True]


def test_another_model_built_from_the_same_config_is_left_alone():
    first = build("llama")
    second = type(first)(first.config)
    megattn.swap_attention(second)
    assert (first.config._attn_implementation, second.config._attn_implementation) == ("eager", "megattn")
    assert second.config is second.model.config is second.model.layers[0].self_attn.config


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"layers": [0, 2]}, r"layer 2 is out of range: the layers with attention are \[0, 1\]"),
        ({"layers": -3}, "layer -3 is out of range"),
        ({"layers": [0.5]}, "layer numbers and module names, got 0.5"),
        ({"layers": "model.layer.0.self_attn"}, r"did you mean model\.layers\.0\.self_attn"),
        ({"soft_cap": 3}, "soft_cap is no setting.*did you mean softcap"),
        ({"softcap": -1}, "softcap must be positive"),
        ({"softcap": math.nan}, "softcap must be positive"),
        ({"dropout": 1}, "dropout must be"),
        ({"backend": "palas"}, "palas"),
        ({"mask": torch.ones(4, 4)}, "mask must come from megattn.masks"),
        ({"sharding": "data"}, "sharding must be"),
        ({"score_mod": 3}, "score_mod must be a function"),
        ({"check": "text"}, "check must be a batch"),
        ({"check": {"input_ids": TOKENS, "head_mask": PADDING}}, "head_mask"),
        ({"check": TOKENS, "mask": masks.per_head([NARROW] * 3)}, "3 masks for 4 query heads"),
        ({"check": {"input_ids": TOKENS, "position_ids": POSITIONS}}, "changes the outputs.*packed"),
    ],
)
@pytest.mark.parametrize("earlier", [False, True])
def test_a_refusal_leaves_the_model_as_it_was(arguments, words, earlier):
    model = swapped(build("llama"), [1], softcap=3.0) if earlier else build("llama")
    want, before = model.train()(TOKENS).logits, state(model)
    with pytest.raises((TypeError, ValueError), match=words):
        megattn.swap_attention(model, **arguments)
    assert state(model) == before and all(module.training for module in model.modules())
    assert torch.equal(model(TOKENS).logits, want)


def test_models_that_cannot_be_swapped_are_refused_by_name():
    with pytest.raises(ValueError, match=r"transformer\.h\.0\.self_attention is a BloomAttention"):
        megattn.swap_attention(build("bloom"))
    with pytest.raises(ValueError, match="found no attention in Linear"):
        megattn.swap_attention(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="output_attentions"):
        megattn.swap_attention(build("llama", output_attentions=True))


DEEPSEEK = {"q_lora_rank": 8, "index_n_heads": 2, "index_head_dim": 8, "n_routed_experts": 2, "num_experts_per_tok": 1}
DEEPSEEK |= {"moe_intermediate_size": 8, "intermediate_size": 8, "qk_rope_head_dim": 4}
V4 = DEEPSEEK | {"head_dim": 8, "o_lora_rank": 4, "o_groups": 2, "sliding_window": 4}
V4 |= {"layer_types": ["sliding_attention", "compressed_sparse_attention"]}
V32 = DEEPSEEK | {"num_key_value_heads": 4, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "v_head_dim": 8}


@pytest.mark.parametrize(
    ("family", "changes", "overrides", "words"),
    [
        ("deepseek_v4", V4, {}, r"model\.layers\.1\.self_attn cannot be swapped: it computes with its dense"),
        ("deepseek_v32", V32, {}, r"model\.layers\.0\.self_attn cannot be swapped.*passed indices"),
        ("doge", {"intermediate_size": 8}, {}, "computes with its dense attention mask"),
        ("falcon", {"alibi": True}, {}, "FalconForCausalLM cannot be swapped"),
        ("llama", {}, {"mask": masks.per_head([NARROW] * 3)}, "3 masks for 4 query heads"),
    ],
)
def test_a_model_that_could_not_run_is_refused_by_the_swap_itself(family, changes, overrides, words):
    model = build(family, **changes)
    want, before = model(TOKENS).logits, state(model)
    with pytest.raises(ValueError, match=words):
        megattn.swap_attention(model, **overrides)
    assert state(model) == before and torch.equal(model(TOKENS).logits, want)


def test_the_other_layers_of_a_refused_model_can_be_swapped():
    eager = build("deepseek_v4", **V4)
    assert_same(logits_and_gradients(swapped(eager, [0])), logits_and_gradients(eager))
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn cannot be swapped"):
        build("deepseek_v4", "megattn", **V4)(TOKENS)


def test_the_parity_check_passes_on_padding_and_looks_past_overrides():
    batch = {"input_ids": TOKENS, "attention_mask": PADDING, "labels": TOKENS}
    model = swapped(build("gpt2", attn_pdrop=0.5).train(), check=batch, mask=NARROW)
    assert 0 < report(model).parity_error < 1e-5
    assert model.training and all(layer.overrides == {"mask": NARROW} for layer in report(model).layers)


def test_switching_the_implementation_afterwards_drops_no_override_silently():
    eager = build("llama")
    plain, narrow = swapped(eager, [0]), swapped(eager, [0], mask=NARROW)
    for model in (plain, narrow):
        model.set_attn_implementation("sdpa")
    assert_same(plain(TOKENS).logits, eager(TOKENS).logits)
    with pytest.raises(ValueError, match="would ignore the overrides mask"):
        narrow(TOKENS)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_is_swapped_and_independent(duplicate):
    eager = build("gemma2")
    model = swapped(eager, [1], mask=NARROW)
    want, twin = logits_and_gradients(model), duplicate(model)
    assert_same(logits_and_gradients(twin), want)
    assert state(restore(twin)) == state(eager)
    assert_same(logits_and_gradients(model), want)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layers", [None, [0]])
@pytest.mark.parametrize("family", ["gpt2", "llama4_text"])
def test_gradient_checkpointing_with_dropout_padding_and_documents(family, layers, reentrant):
    model, results = swapped(build(family), layers, dropout=0.3).train(), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(logits_and_gradients(model, position_ids=POSITIONS, use_cache=False))
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(*results)


@pytest.mark.parametrize(("layers", "real"), [(None, PADDING), (None, None), ([0], PADDING)])
def test_torch_compile_makes_one_graph(layers, real):
    torch.compiler.reset()
    model = swapped(build("gemma2"), layers)
    inputs = {"position_ids": POSITIONS, "use_cache": False, "attention_mask": real}
    want = logits_and_gradients(model, **inputs)
    model.compile(backend="aot_eager" if real is None else "eager", fullgraph=True)
    assert_same(logits_and_gradients(model, **inputs), want)


def test_generate_with_a_compiled_step_and_a_static_cache():
    torch.compiler.reset()
    eager, graphs = build("llama"), []
    model = swapped(eager)
    model.forward = torch.compile(model.forward, backend=lambda graph, _: graphs.append(1) or graph, fullgraph=True)
    assert_same(generate(model, count=6, cache_implementation="static"), generate(eager, count=6))
    assert len(graphs) == 2  # the prompt, and a step


def test_importing_megattn_is_enough_and_loads_nothing_heavy():
    script = """
import sys, megattn
assert not {"torch", "jax", "transformers"} & set(sys.modules)
megattn.AttentionConfig.from_megatron({"hidden_size": 8, "num_attention_heads": 2, "position_embedding_type": "rope"})
assert "torch" not in sys.modules
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
assert "megattn" in ALL_ATTENTION_FUNCTIONS and "megattn" in ALL_MASK_ATTENTION_FUNCTIONS
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "megattn" in transformers.AttentionInterface()
