"""Pretrained models from the Hugging Face Hub, and the example that fine-tunes one."""

import runpy
from pathlib import Path

import pytest
import torch
from tiny_models import build
from transformers import AutoModelForCausalLM, AutoTokenizer

import megattn

PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived", "def add(a, b):"]
EXAMPLE = Path(__file__).parents[2] / "scripts" / "finetune_packed.py"


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_logits_and_greedy_text_match_eager_on_padded_batches(name, record_property):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    left, right = (
        tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt") for side in ("left", "right")
    )

    @torch.no_grad()
    def run():
        logits = torch.cat([model(**batch).logits[batch.attention_mask.bool()] for batch in (left, right)])
        tokens = model.generate(**left, max_new_tokens=10, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        return logits, tokenizer.batch_decode(tokens)

    want, text = run()
    for layers in (None, [0, 3, -1]):
        megattn.swap_attention(megattn.swap.restore(model), layers)
        got, own_text = run()
        error = (got - want).abs().max().item()
        record_property(f"error with layers {layers}", error)
        assert 0 < error < 2e-3
        assert own_text == text


def test_the_example_learns_as_it_does_with_eager_attention(tmp_path, capsys):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    for part in (tokenizer, build("llama", vocab_size=len(tokenizer))):
        part.save_pretrained(tmp_path / "model")
    files = [tmp_path / f"{index}.txt" for index in range(len(PROMPTS))]
    for path, text in zip(files, PROMPTS, strict=True):
        path.write_text(text)
    main = runpy.run_path(str(EXAMPLE))["main"]
    arguments = [*map(str, files), "--model", str(tmp_path / "model"), "--length=24", "--steps=3", "--lr=1e-2"]

    losses = main([*arguments, "--output", str(tmp_path / "tuned")])
    assert "2 of 2 attention layers are swapped" in capsys.readouterr().out
    assert losses == pytest.approx(main([*arguments, "--attention=eager"]), abs=1e-3)
    assert main([*arguments, "--model", str(tmp_path / "tuned"), "--steps=1"])[0] < losses[-1] < losses[0]
