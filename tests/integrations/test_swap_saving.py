"""A swap goes through `save_pretrained`, and comes back with `from_pretrained`."""

import copy
import json
import math
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from stored_samples import EveryThird, doubled, even_keys
from tiny_models import TOKENS, assert_same, build, differ, generate, swapped
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import megattn
from megattn import masks, mods
from megattn.swap import report, restore

NARROW = masks.window(1)
EVERY_MASK = masks.per_head(
    [NARROW | masks.prefix(1), masks.causal() & ~masks.chunked(2), masks.blocks(np.tri(3), 4), masks.window(2, 1)]
)


def load(folder, auto=AutoModelForCausalLM):
    return auto.from_pretrained(folder)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_window_is_the_window_of_the_stock_model_after_loading(tmp_path):
    swapped(build("mistral"), mask=NARROW).save_pretrained(tmp_path)
    eager = build("mistral", sliding_window=2)
    assert_same(load(tmp_path)(TOKENS).logits, eager(TOKENS).logits)
    assert_same(generate(load(tmp_path), cache_implementation="static"), generate(eager))
    assert_same(load(tmp_path, AutoModel)(TOKENS)[0], eager.model(TOKENS)[0])
    layer = {"mask": ["window", 1, 0]}
    stored = {"format": 1, "layers": {"layers.0.self_attn": layer, "layers.1.self_attn": layer}}
    assert json.loads((tmp_path / "config.json").read_text())["megattn"] == stored


def test_each_layer_keeps_its_own_overrides_through_two_saves(tmp_path):
    model = swapped(build("llama", "sdpa", num_hidden_layers=3), 0, mask=EVERY_MASK)
    megattn.swap_attention(model, 0, softcap=math.inf, scale=np.float32(0.5), backend="reference", dropout=0.25)
    megattn.swap_attention(model, 2, score_mod=mods.Alibi(4), softcap=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.save_pretrained(tmp_path / "first")
        load(tmp_path / "first").save_pretrained(tmp_path / "second")
        loaded = load(tmp_path / "second")
        assert report(loaded) == report(model)
        assert_same(loaded(TOKENS).logits, model(TOKENS).logits)
    assert report(loaded) == report(model)
    assert loaded.model.layers[1].self_attn.config._attn_implementation == "sdpa"


def test_a_further_swap_adds_to_the_stored_one(tmp_path):
    tiling = megattn.Tiling(megattn.Tiles(128, 256, 1))
    swapped(build("llama"), [1], mask=NARROW, tiling=tiling).save_pretrained(tmp_path)
    layers = report(megattn.swap_attention(load(tmp_path), softcap=3.0)).layers
    assert [x.overrides for x in layers] == [{"softcap": 3.0}, {"mask": NARROW, "tiling": tiling, "softcap": 3.0}]


@pytest.mark.parametrize("layers", ["encoder", "decoder.block.1.layer.0"])
def test_the_encoder_and_the_decoder_of_t5_are_told_apart(layers, tmp_path):
    eager = build("t5", auto=AutoModelForSeq2SeqLM, d_kv=8, d_ff=8, num_decoder_layers=2)
    model, inputs = swapped(eager, layers, mask=NARROW), {"decoder_input_ids": TOKENS}
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, AutoModelForSeq2SeqLM)
    assert differ(model(TOKENS, **inputs).logits, eager(TOKENS, **inputs).logits)
    assert_same(loaded(TOKENS, **inputs).logits, model(TOKENS, **inputs).logits)
    assert report(loaded) == report(model)


def test_a_plain_swap_and_an_undone_one_write_what_the_stock_model_would(tmp_path):
    eager = build("gemma2")
    twin = type(eager)(eager.config)
    megattn.swap_attention(twin, mask=NARROW)  # it shares its config with `eager`
    eager.save_pretrained(tmp_path / "eager")
    swapped(eager, [1], mask=NARROW).save_pretrained(tmp_path / "narrow")
    undone = restore(swapped(eager, [1], mask=NARROW, score_mod=doubled))
    for name, model in (("plain", swapped(eager)), ("undone", undone)):
        model.save_pretrained(tmp_path / name)
        assert files(tmp_path / name) == files(tmp_path / "eager")
    assert b"megattn" not in files(tmp_path / "eager")["config.json"]
    assert "save_pretrained" not in vars(undone)
    loaded = restore(load(tmp_path / "narrow"))
    assert not hasattr(loaded.config, "megattn")
    assert_same(loaded(TOKENS).logits, eager(TOKENS).logits)


@pytest.mark.parametrize(
    "overrides",
    [
        {"score_mod": doubled},
        {"score_mod": mods.RelativeBias(4)},
        {"mask": masks.causal() & masks.from_mod(even_keys)},
        {"mask": masks.causal() | EveryThird(0)},
    ],
    ids=["function", "weights", "mask_mod", "class"],
)
def test_an_override_that_cannot_be_stored_is_named_on_saving_and_on_loading(overrides, tmp_path):
    eager, (name,) = build("llama"), overrides
    model = swapped(eager, softcap=1.0, **overrides)
    with pytest.warns(UserWarning, match=f"cannot hold the override {name}"):
        copy.deepcopy(model).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"give its {name} again"):
        load(tmp_path)

    def named():
        return AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="megattn")

    with pytest.raises(ValueError, match=f"was saved with the override {name}"):
        named()(TOKENS)
    assert_same(megattn.swap_attention(named(), **overrides)(TOKENS).logits, model(TOKENS).logits)
    assert_same(
        megattn.swap_attention(named(), **{name: None})(TOKENS).logits, swapped(eager, softcap=1.0)(TOKENS).logits
    )


def test_a_part_that_was_swapped_alone_is_saved_with_the_whole(tmp_path):
    model = build("llama")
    megattn.swap_attention(model.model, mask=NARROW)
    model.save_pretrained(tmp_path)
    assert_same(load(tmp_path)(TOKENS).logits, swapped(build("llama"), mask=NARROW)(TOKENS).logits)


def test_another_implementation_and_a_program_without_megattn_are_refused(tmp_path):
    swapped(build("llama"), mask=NARROW).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="attn_implementation='sdpa' would drop"):
        AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="sdpa")
    script = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and "megattn" in done.stderr.splitlines()[-1]


def test_a_folder_of_09052f5_names_no_implementation_and_gets_its_swap_too(tmp_path):
    model = swapped(build("llama"), [1], mask=NARROW)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["attn_implementation"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(load(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def entry(layer):
    return {"format": 1, "layers": {"layers.0.self_attn": layer}}


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ({"format": 2}, "has format 2, but this megattn reads only format 1: upgrade"),
        ("window", "must hold format 1"),
        (entry({"score_mod": "math:sin"}), "'math:sin' is no score_mod"),
        (entry({"mask": ["from_mod", "math:sin"]}), "is no mask"),
        (entry({"mask": ["window", -1, 0]}), "window's left must be at least 0"),
        (entry({"soft_cap": 1}), "soft_cap is no setting"),
        (entry("someone/kernel"), "must be eager or sdpa"),
        ({"format": 1, "layers": {"h.0.attn": {"softcap": 1}}}, r"describes layers such as h\.0\.attn"),
    ],
)
def test_an_entry_that_cannot_be_read_is_refused(stored, words):
    with pytest.raises(ValueError, match=words):
        build("llama", "megattn", megattn=stored)


def test_a_model_that_is_compiled_before_its_first_call_gets_its_overrides(tmp_path):
    torch.compiler.reset()
    swapped(build("mistral"), mask=NARROW).save_pretrained(tmp_path)
    model = load(tmp_path)
    step = torch.compile(lambda tokens: model(tokens, use_cache=False).logits, backend="eager", fullgraph=True)
    assert_same(step(TOKENS), build("mistral", sliding_window=2)(TOKENS).logits)
