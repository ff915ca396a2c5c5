"""LoRA against stock peft, on the GPT and on transformers' classes."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from classes import BY_CLASS, publish
from runs import DPO, column, write_preferences
from transformers import AutoModelForCausalLM

from megattn.cli import main
from megattn.training.runtimes import start_runtime
from megattn.training.start import config_of

LORA = ["model.lora={rank: 3, alpha: 5}", "train.lr=3e-2", "train.steps=3", "train.checkpoint_every=1"]
TOKENS = torch.arange(30)[None]


def stored(run):
    return json.loads(max(Path(run).glob("checkpoints/*/index.json")).read_text())["tensors"]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", ["model.recompute=true", "model.keep_qkv=true"]),
        ("llama", [BY_CLASS, "model.lora.targets=[q_proj,mlp.down_proj]", "model.lora.dropout=0.2"]),
        ("gpt2", ["model.recompute=true"]),
        ("deepseek_v3", ["train.optimizer=muon"]),
    ],
)
def test_stock_peft_loads_the_adapter_with_the_trained_logits(family, keys, by_class, tmp_path):
    before = publish(family)(TOKENS).logits
    assert by_class(*LORA, *keys) == 0
    losses = column(tmp_path / "out", "loss")
    shutil.rmtree("out/checkpoints/step-00000003")
    assert by_class(*LORA, *keys) == 0 and column(tmp_path / "out", "loss") == losses
    assert all(".lora_" in name for name in stored("out") if name.startswith("optimizer."))

    assert main(["export", "out", "adapter", "--adapter"]) == main(["export", "out", "merged"]) == 0
    ours = start_runtime(config_of("out", ["device=cpu"])).build_model(264).eval()
    want = ours(TOKENS, torch.zeros_like(TOKENS), TOKENS)
    assert (want - before).abs().max() > 0.1
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        AutoModelForCausalLM.from_pretrained("merged"),
    ):
        torch.testing.assert_close(model(TOKENS).logits, want, atol=2e-5, rtol=0)


def test_the_first_steps_are_those_of_peft_and_adamw(by_class, tmp_path):
    from classes import KEYS
    from survey_training import loss_alone

    from megattn.data.load import load_data
    from megattn.training.run_config import load_config

    stock, keys = publish("phi3"), [*LORA, "train.schedule=constant", "train.clip_grad=null"]
    assert by_class(*keys) == 0
    config = load_config("tiny", [*KEYS, "model.init_from=stock", *keys])
    first, rows = start_runtime(config).build_model(264).state_dict(), load_data(config).rows
    model = peft.get_peft_model(stock, peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear"))
    model.base_model.model.load_state_dict(first)
    optimizer, want = (
        torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 3e-2, (0.9, 0.95), 1e-8, 0.1),
        [],
    )
    for step in range(3):
        (loss := loss_alone(model, rows.batch(4 * step, 4))).backward()
        optimizer.step(), optimizer.zero_grad(), want.append(loss.item())
    assert column(tmp_path / "out", "loss") == pytest.approx(want, abs=1e-4)


def test_a_frozen_model_shares_the_weights_beneath_the_adapters(by_class, tmp_path):
    publish("llama")
    write_preferences(tmp_path / "pairs.jsonl")
    assert by_class(*LORA, *DPO) == by_class(*LORA, "train.distill=1", "output_dir=taught") == 0
    assert column(tmp_path / "out", "loss")[0] == pytest.approx(0.693147) and column(tmp_path / "out", "margin")[2] > 0
    assert all(".lora_" in name for name in stored("out") if name.startswith("frozen."))
    assert (
        not any(name.startswith("frozen.") for name in stored("taught")) and column(tmp_path / "taught", "kl")[0] < 1e-6
    )
    assert main(["eval", "out"]) == main(["eval", "taught"]) == 0


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["train.freeze=['!norm']"], "norm.weight differs from that of stock"),
        (["model.attention.window_size=[3,0]"], "changed model.attention.window_size"),
        (["model.lora=null"], "without model.lora"),
    ],
)
def test_an_adapter_that_would_lose_part_of_the_run_is_refused(keys, words, by_class, capsys):
    publish("llama")
    assert by_class(*LORA, *keys) == 0
    assert main(["export", "out", "adapter", "--adapter"]) == 1
    assert words in capsys.readouterr().err and not Path("adapter").exists()


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("model.lora.targets=[q_proj]", "there are linear_qkv, linear_proj, gate, up, down"),
        ("model.lora.r=4", "model.lora.r is an unknown key"),
        ("model.init_from=null", "adapts a pretrained model"),
        ("train.qk_clip=5", "frozen or has an adapter"),
    ],
)
def test_bad_settings_are_named(key, words, by_class, capsys):
    publish("llama")
    assert by_class(*LORA, key, "model.attention.softcap=null") == 1
    assert words in capsys.readouterr().err
