"""A swap goes wherever its model goes: through peft, TRL, transformers' Trainer and `model.init_from`."""

import copy
import json
import math
import multiprocessing
import pickle
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import datasets
import peft
import pytest
import torch
import transformers
import trl
from tiny_models import MIXED, SIZES, TOKENS, assert_same, build, differ, swapped
from transformers import AutoModelForCausalLM

import megattn
from megattn import masks, mods
from megattn.checkpoint import open_pretrained
from megattn.common.errors import InputError
from megattn.models.gpt import GPT

NARROW = masks.window(1)
MASKS = [
    NARROW,
    masks.causal(),
    masks.causal() & masks.chunked(3),
    (masks.prefix(2) | masks.window(2)) & masks.causal(),
]
CHOICES = {"mask": MASKS, "scale": [0.1, 1.0], "softcap": [0.5, math.inf], "score_mod": [mods.Alibi(4)]}
LORA = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}


def on_disk(folder, family="llama"):
    build(family).save_pretrained(folder / "base")
    return AutoModelForCausalLM.from_pretrained(folder / "base", attn_implementation="eager")


def logits(model):
    return model.eval()(TOKENS).logits


def through_pretrained(model, folder):
    model.save_pretrained(folder)
    return logits(AutoModelForCausalLM.from_pretrained(folder))


def through_init_from(model, folder):
    model.save_pretrained(folder)
    pretrained = open_pretrained(str(folder))
    gpt = GPT(pretrained.config, 64)
    gpt.load_state_dict({name: pretrained.weights.read(name) for name in gpt.state_dict()})
    return gpt.eval()(TOKENS, None, None)


WAYS = {
    "from_pretrained": through_pretrained,
    "init_from": through_init_from,
    "pickle": lambda model, _: logits(pickle.loads(pickle.dumps(model))),
    "its name": lambda model, _: logits(AutoModelForCausalLM.from_pretrained(model.config.name_or_path)),
}
ADAPTERS = {
    "PeftModel": lambda x: peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(x.parent / "base"), x),
    "AutoPeftModel": peft.AutoPeftModelForCausalLM.from_pretrained,
    "AutoModel": AutoModelForCausalLM.from_pretrained,
}


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_random_swaps_come_back_from_each_way_of_saving(seed, tmp_path):
    rng = random.Random(seed)
    model = on_disk(tmp_path, rng.choice(["llama", "mistral", "gemma2", "qwen2"]))
    for _ in range(rng.randint(1, 3)):
        overrides = {name: rng.choice(CHOICES[name]) for name in rng.sample(sorted(CHOICES), rng.randint(1, 3))}
        megattn.swap_attention(model, rng.choice([None, 0, 1]), **overrides)
    want = logits(model)
    for name, way in WAYS.items():
        assert_same({name: way(model, tmp_path / name)}, {name: want})
    adapted = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    adapted.save_pretrained(tmp_path / "adapter")
    assert differ(logits(adapted), want)
    for name, load in ADAPTERS.items():
        assert_same({name: logits(load(tmp_path / "adapter"))}, {name: logits(adapted)})


def test_an_adapter_that_transformers_saved_keeps_the_swap_and_needs_megattn(tmp_path):
    model = megattn.swap_attention(on_disk(tmp_path), mask=NARROW)
    model.add_adapter(peft.LoraConfig(**LORA))
    model.save_pretrained(folder := tmp_path / "adapter")
    assert_same(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(model))
    same = megattn.swap_attention(on_disk(tmp_path), mask=NARROW, backend="reference")
    assert_same(logits(peft.PeftModel.from_pretrained(same, folder)), logits(model))
    with pytest.raises(ValueError, match="trained with other overrides"):
        peft.PeftModel.from_pretrained(megattn.swap_attention(on_disk(tmp_path), softcap=1.0), folder)
    script = f"import peft; peft.PeftConfig.from_pretrained({str(folder)!r})"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and "import megattn before loading" in done.stderr


def test_an_adapter_of_a_plain_swap_is_an_ordinary_one(tmp_path):
    peft.get_peft_model(megattn.swap_attention(on_disk(tmp_path)), peft.LoraConfig(**LORA)).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["peft_type"] == "LORA"


def test_init_from_refuses_a_swap_that_its_keys_cannot_say(tmp_path):
    swapped(build("llama"), [1], mask=masks.causal() & ~masks.prefix(1)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"gives layers\.1\.self_attn the mask .* which no key"):
        _ = open_pretrained(str(tmp_path)).config


def test_a_swapped_module_does_not_become_a_layer_without_its_overrides():
    with pytest.raises(ValueError, match="swapped, with the override mask"):
        megattn.SparseSelfAttention.from_transformers(swapped(build("llama"), mask=NARROW).model.layers[0].self_attn)


@pytest.fixture(scope="module")
def without_xla():
    """Runs a function in a process in which accelerate does not take torch_xla's devices."""
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        patch.setenv("USE_TORCH_XLA", "0")
        pool.submit(int).result()
        patch.undo()
        yield lambda *call: pool.submit(*call).result()


def arguments(kind, folder, **more):
    common = {"max_steps": 1, "logging_steps": 1, "use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    return kind(str(folder / "out"), **common, **more)


@pytest.mark.parametrize("rows", [list, datasets.Dataset.from_list])
def test_the_trainer_hands_a_segment_ids_column_on(rows, tmp_path, without_xla):
    without_xla(train_on_packed_rows, rows, tmp_path)


def train_on_packed_rows(rows, tmp_path):
    eager, tokens = build("llama"), TOKENS[0].tolist()
    row = {"input_ids": tokens, "labels": [*tokens[:4], -100, *tokens[5:]], "segment_ids": [0] * 4 + [1] * 6}
    want = sum(eager(x, labels=x).loss * (x.shape[1] - 1) for x in TOKENS[:1].split([4, 6], 1)) / 8
    options = {"args": arguments(transformers.TrainingArguments, tmp_path), "train_dataset": rows([row])}
    assert transformers.Trainer(swapped(eager), **options).train().training_loss == pytest.approx(want.item(), 1e-5)
    with pytest.raises(ValueError, match="drops them"):
        transformers.Trainer(swapped(eager), data_collator=lambda _: {"input_ids": TOKENS}, **options).train()


def test_trls_reference_model_has_the_swap_too(tmp_path, without_xla):
    assert without_xla(first_dpo_loss, tmp_path) == pytest.approx(math.log(2), abs=1e-5)


def first_dpo_loss(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    build("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "base")
    model = megattn.swap_attention(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), mask=NARROW)
    rows = datasets.Dataset.from_list(
        [{"prompt": "The tide at noon is", "chosen": " high", "rejected": " a fish, no?"}]
    )
    options = arguments(trl.DPOConfig, tmp_path, beta=1.0, save_steps=1)
    trainer = trl.DPOTrainer(model, args=options, train_dataset=rows, processing_class=tokenizer)
    loss = trainer.train().training_loss
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out/checkpoint-1")), logits(model))
    return loss


def test_gemma_3_takes_images_under_a_window_that_leaves_its_tower_alone():
    def gemma(window, kinds):
        text = SIZES | MIXED | {"sliding_window": window, "layer_types": kinds, "query_pre_attn_scalar": 8}
        text["rope_parameters"] = {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in MIXED["layer_types"]}
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        config = transformers.Gemma3Config(
            text_config=text,
            vision_config=sizes | {"intermediate_size": 16, "vision_use_head": False},
            mm_tokens_per_image=4,
            image_token_index=63,
            attn_implementation="eager",
        )
        torch.manual_seed(0)
        model = transformers.Gemma3ForConditionalGeneration(config).eval()
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
        return model

    tokens = TOKENS[:1].clamp(max=62).index_fill(1, torch.arange(2, 6), 63)
    inputs = {"input_ids": tokens, "token_type_ids": (tokens == 63).long(), "pixel_values": torch.randn(1, 3, 8, 8)}
    want, own = gemma(2, ["sliding_attention"] * 2), gemma(64, MIXED["layer_types"])
    model = megattn.swap_attention(copy.deepcopy(own), mask=NARROW)
    assert differ(own(**inputs).logits, want(**inputs).logits)
    assert_same(model(**inputs).logits, want(**inputs).logits)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**inputs, **options), want.generate(**inputs, **options))
