"""transformers' own classes in the trainer. The reference is the stock class, on each document alone."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from classes import BY_CLASS, KEYS, publish
from runs import DPO, assert_same_metrics, column, write_preferences
from survey_training import errors_of, loss_alone, stock_model
from torch.utils.flop_counter import FlopCounterMode

from megattn import masks, swap_attention
from megattn.checkpoint import open_pretrained
from megattn.cli import main
from megattn.data.load import load_data
from megattn.integrations.transformers import experts
from megattn.training import loop
from megattn.training.run_config import load_config
from megattn.training.runtimes.base import Runtime

pytestmark = pytest.mark.usefixtures("no_chart")
TWO = {"num_hidden_layers": 2}
FAMILIES = dict.fromkeys(("qwen3_moe", "gpt_oss", "deepseek_v3", "phi3", "olmo3", "mixtral", "glm4", "granitemoe"), TWO)
FAMILIES |= dict.fromkeys(("gpt2", "gpt_neox", "phi", "cohere2", "apertus", "roberta", "llama4_text", "opt"), TWO)
FAMILIES |= {"gemma4_text": {"final_logit_softcapping": 2.0}, "granite": TWO | {"logits_scaling": 3.0}}
FAMILIES |= {"qwen3_5_text": TWO | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}}
FAMILIES["qwen3_5_text"] |= {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
FAMILIES["lfm2"] = TWO | {"layer_types": ["conv", "full_attention"]}
BARE = "model.transformers={model_type: qwen3_moe, hidden_size: 32, num_hidden_layers: 2, num_attention_heads: 4, "
BARE += "num_key_value_heads: 2, num_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 8, vocab_size: 264}"
OWN_CLASS = """
import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

class Config(PreTrainedConfig):
    model_type = "mine"
    width: int = 8

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.gain = nn.Linear(width, 3 * width), nn.Parameter(torch.full((width,), 0.5))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return x + self.gain * F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

class Mine(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens, self.lm_head = nn.Embedding(264, config.width), nn.Linear(config.width, 264)
        self.blocks = nn.ModuleList([Block(config.width), Block(config.width)])
        self.post_init()

    def forward(self, input_ids, use_cache=None, seq_idx=None):
        x, ids = self.embed_tokens(input_ids) * 50, torch.zeros_like(input_ids) if seq_idx is None else seq_idx
        x = (ids[:, :, None] == ids[:, None]).tril().float() @ x  # a running sum, which seq_idx restarts
        for block in self.blocks:
            x = block(x)
        return CausalLMOutput(logits=self.lm_head(x) * 20)
"""


def first_batch(*keys):
    return load_data(load_config("tiny", [*KEYS, *keys])).rows.batch(0, 4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_stock_loss_and_gradient_learns_resumes_and_exports(family, tmp_path, capsys):
    (stock := stock_model(family, **FAMILIES[family])).save_pretrained(tmp_path / "stock")
    errors = errors_of(stock, tmp_path, "model.recompute=true", "train.loss_chunks=2")
    assert max(errors.values()) < 1, errors
    said = capsys.readouterr().out
    assert ("a row of its own" in said) == ("% padding" in said) == (family in ("qwen3_5_text", "lfm2"))


def test_llama_trains_and_samples_alike_as_its_class_and_as_the_gpt(by_class, tmp_path):
    publish("llama")
    keys = [
        "model.layer_changes.1.window_size=[3,0]",
        "model.attention.softcap=2",
        "sample.tokens=9",
        "train.distill=0.5",
    ]
    assert by_class(*keys, "output_dir=gpt") == by_class(*keys, BY_CLASS) == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "gpt", rel=1e-4)
    assert Path("out/sample.txt").read_bytes() == Path("gpt/sample.txt").read_bytes()
    assert load_config("out/resolved.yaml") == load_config("tiny", [*KEYS, "model.init_from=stock", *keys, BY_CLASS])
    assert main(["export", "out", "one"]) == main(["export", "gpt", "other"]) == 0
    one, other = (
        transformers.AutoModelForCausalLM.from_pretrained(x)(torch.arange(20)[None]) for x in ("one", "other")
    )
    torch.testing.assert_close(one.logits, other.logits, atol=2e-4, rtol=0)

    write_preferences(tmp_path / "pairs.jsonl")
    assert by_class(*DPO, "output_dir=dpo-gpt") == by_class(*DPO, BY_CLASS, "output_dir=dpo") == 0
    assert_same_metrics(tmp_path / "dpo", tmp_path / "dpo-gpt", rel=1e-3, abs=1e-5)


def test_a_saved_swap_is_trained_with_its_overrides(by_class, tmp_path):
    swap_attention(stock := publish("phi3"), layers=[1], mask=masks.window(2)).save_pretrained("stock")
    assert by_class("model.transformers.resid_pdrop=0.0") == 0
    want = loss_alone(stock, first_batch("model.init_from=stock")).item()
    assert column(tmp_path / "out", "loss")[0] == pytest.approx(want, abs=1e-5)


def test_a_bare_config_starts_as_transformers_would_and_serves_every_command(run, tmp_path, capsys):
    assert (
        main(
            ["train", "tiny", *KEYS, BARE, "train.lr=1e-9", "train.precision=bfloat16", "train.bfloat16_residual=true"]
        )
        == 0
    )
    assert main(["export", "out", "stock", "--dtype", "bfloat16"]) == 0
    ours = transformers.AutoModelForCausalLM.from_pretrained("stock", dtype=torch.float32)
    theirs = transformers.AutoModelForCausalLM.from_config(ours.config).state_dict()
    for name, x in ours.state_dict().items():
        assert abs(x.mean() - theirs[name].mean()) + abs(x.std() - theirs[name].std()) < 8e-3, name
    assert not ours.model.layers[0].mlp.gate.weight.equal(ours.model.layers[1].mlp.gate.weight)

    capsys.readouterr()
    assert main(["eval", "out"]) == 0
    assert f"Validation loss {column(tmp_path / 'out', 'val_loss')[-1]:.6f}" in capsys.readouterr().out
    assert main(["generate", "stock", "--prompt", "ab", "sample.temperature=0", "sample.tokens=5"]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("stock")
    want = ours.generate(**tokenizer("ab", return_tensors="pt"), max_new_tokens=5, do_sample=False)
    assert capsys.readouterr().out == tokenizer.decode(want[0], skip_special_tokens=True) + "\n"

    (tmp_path / "stock/model.safetensors").unlink()
    config = load_config("tiny", ["model.config_from=stock", "model.transformers.num_hidden_layers=3"])
    assert (config.model.num_layers, config.model.hidden_size, config.data.tokenizer) == (3, 32, "stock")


def test_a_hybrid_of_ones_own_restarts_its_state_in_packed_rows_and_exports(run, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_CLASS)
    keys = ["model.model_class=mine.py:Mine", "model.transformers={width: 16}", "model.recompute=true"]
    assert main(["train", "tiny", *KEYS, *keys]) == main(["export", "out", "stock"]) == 0
    again = ["model.init_from=stock", keys[0], "output_dir=again"]
    assert main(["train", "tiny", *KEYS, *again]) == 0
    from megattn.common.imports import load_function

    assert first_batch(*again).segment_ids.max() > 0
    stock = load_function("", "mine.py:Mine").from_pretrained("stock")
    assert stock.blocks[0].gain.detach() == pytest.approx([0.5] * 16, abs=0.01)
    assert column(tmp_path / "again", "loss")[0] == pytest.approx(
        loss_alone(stock, first_batch(*again)).item(), rel=1e-5
    )


def test_the_balancing_loss_is_transformers_own_without_the_padding(by_class, tmp_path):
    stock = publish("qwen3_moe", output_router_logits=True, router_aux_loss_coef=5.0)
    assert by_class("data.pack=false", "model.recompute=true") == 0
    batch = first_batch("model.init_from=stock", "data.pack=false")
    real, tokens = torch.from_numpy(batch.segment_ids >= 0), torch.from_numpy(batch.inputs).long()
    want = stock(tokens, attention_mask=real).aux_loss
    assert abs(want - stock(tokens).aux_loss) > 1e-3
    (loss_alone(stock, batch) + 5 * want).backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in stock.parameters()])
    got = [column(tmp_path / "out", key)[0] for key in ("balancing_loss", "grad_norm")]
    assert got == pytest.approx([want.item(), norm.item()], rel=1e-5)


@pytest.mark.parametrize("chosen", [[[0, 1]] * 50, [[n % 8, (n + 3) % 8] for n in range(50)]])
def test_the_experts_drop_no_token_and_do_only_the_chosen_work(chosen):
    module = stock_model("gpt_oss", num_hidden_layers=1, num_local_experts=8).model.layers[0].mlp.experts
    module.config._experts_implementation = "eager"
    given = torch.randn(50, 64), torch.tensor(chosen), torch.rand(50, 2)
    grouped = {torch.ops.aten._grouped_mm: lambda a, b, *_, **__: 2 * a[0] * b[1] * b[2]}
    grouped[torch.ops.transformers.grouped_mm_fallback] = grouped[torch.ops.aten._grouped_mm]
    with FlopCounterMode(display=False, custom_mapping=grouped) as flops:
        got = experts.experts_forward(module, None, *given)
    torch.testing.assert_close(got, module(*given))
    assert flops.get_total_flops() == 2 * 50 * 2 * 3 * 64 * 32


def test_loading_holds_one_fused_weight_at_a_time_and_checks_every_shape_first(by_class, monkeypatch):
    from safetensors.torch import load_file, save_file

    from megattn.integrations.transformers import class_weights

    stock, read, keys = publish("qwen3_moe"), class_weights.read_entry, []
    monkeypatch.setattr(class_weights, "read_entry", lambda entry, *rest: keys.append(entry.key) or read(entry, *rest))
    weights, name = open_pretrained("stock").weights, "model.layers.1.mlp.experts.gate_up_proj"
    assert not keys and weights.read(name).equal(stock.state_dict()[name])
    assert len(keys) == 8 and all(key.startswith("model.layers.1.mlp.experts.") for key in keys)

    whole = load_file("stock/model.safetensors")
    for tensors, words in (
        ({key: x for key, x in whole.items() if "1.mlp.experts.2." not in key}, r"is \[3, .* needs \[4, "),
        (
            {key: x for key, x in whole.items() if "q_norm" not in key},
            "lacks the tensor model.layers.0.self_attn.q_norm",
        ),
        (whole | {"score.weight": torch.ones(2)}, "score.weight, for which Qwen3MoeForCausalLM has no place"),
    ):
        save_file(tensors, "stock/model.safetensors")
        with pytest.raises(ValueError, match=words):
            _ = open_pretrained("stock").weights


@pytest.mark.parametrize(
    ("family", "changes", "keys", "words"),
    [
        ("bloom", {}, [], "BloomForCausalLM cannot be trained, since transformer.h.0.self_attention is a Bloom"),
        ("roberta", {"is_decoder": False}, [], "RobertaForCausalLM cannot be trained, since its tokens see"),
        ("gpt2", {"n_positions": 40}, [], "GPT2LMHeadModel takes rows of 40 tokens"),
        ("qwen3_5_text", FAMILIES["qwen3_5_text"], ["data.pack=true"], "would let packed documents leak"),
        ("qwen3_5_text", FAMILIES["qwen3_5_text"], DPO, "share their prompt"),
        ("phi3", {}, ["model.transformers.hiden_act=gelu"], "has no key hiden_act; did you mean hidden_act"),
        ("phi3", {}, ["model.transformers.intermediate_size=8"], "gate_up_proj.weight is [64, 64]"),
        ("phi3", {}, ["model.attention.qk_layernorm=false"], "model.attention.qk_layernorm is for megattn's own GPT"),
        ("phi3", {}, ["model.num_layers=1"], "model.num_layers cannot change from 2 to 1"),
        ("phi3", {}, ["model.scan_layers=true"], "scan_layers is for megattn's own GPT"),
        ("phi3", {}, ["train.compile=true"], "train.compile=false"),
        ("phi3", {}, ["train.balancing_weight=0.1"], "no routers"),
        ("phi3", {}, ["model.config_from=stock"], "remove one"),
        ("phi3", {}, ["model.model_class=torch.nn:Linear"], "no subclass of transformers.PreTrainedModel"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_any_data_is_read(
    family, changes, keys, words, by_class, capsys, monkeypatch
):
    publish(family, **changes)
    monkeypatch.setattr(loop, "load_data", None)
    assert by_class(*keys) == 1
    assert words in capsys.readouterr().err


def test_shapes_that_follow_the_routing_are_refused_where_they_would_compile(run):
    publish("dbrx", n_layers=2)
    runtime = Runtime(torch.device("cpu"), config := load_config("tiny", [*KEYS, "model.init_from=stock"]))
    runtime.check_model(config.model)
    with pytest.raises(ValueError, match=r"blocks.0.ffn.experts shapes that follow the data"):
        Runtime(torch.device("xla"), config).check_model(config.model)


def test_a_resumed_run_needs_no_origin_and_notices_a_changed_key(by_class, capsys):
    publish("phi3")
    assert by_class("model.transformers.embd_pdrop=0.5") == 0
    Path("stock/config.json").write_text(json.dumps({}))
    assert by_class("model.transformers.embd_pdrop=0.5", "train.steps=3") == 0
    assert by_class("train.steps=4") == 1
    assert "model.transformers.embd_pdrop was 0.5, not 0.0" in capsys.readouterr().err


def test_only_the_language_model_of_a_whole_checkpoint_is_taken(run):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 128}
    text = stock_model("llama4_text", **TWO).config.to_dict()
    whole = transformers.Llama4ForConditionalGeneration(
        transformers.Llama4Config(text_config=text, vision_config=sizes)
    )
    whole.save_pretrained("stock")
    weights = open_pretrained("stock").weights
    assert weights.shapes.keys() == (want := whole.language_model.state_dict()).keys()
    assert all(weights.read(name).equal(x) for name, x in want.items())


def test_unpacked_rows_hold_each_target_once_in_an_epoch(run):
    lone, packed = (load_data(load_config("tiny", [*KEYS, f"data.pack={x}"])).rows for x in ("false", "true"))
    one, other = (rows.batch(0, rows.per_epoch) for rows in (lone, packed))
    assert one.segment_ids.max() == 0 and (np.diff(one.segment_ids) <= 0).all() and (one.segment_ids[:, -1] == 0).any()
    pairs = [
        sorted(zip(x.inputs[x.segment_ids >= 0], x.targets[x.segment_ids >= 0], strict=True)) for x in (one, other)
    ]
    assert pairs[0] == pairs[1] and lone.count_targets(0, lone.per_epoch) == len(pairs[0])
