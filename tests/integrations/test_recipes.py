"""The programs of docs/recipes.md run as they stand, and give each document the loss that it has alone."""

import contextlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from tiny_models import assert_same, build

import megattn
from megattn.swap import scoring

RECIPES = re.findall(r"^```python\n(.*?)^```", (Path(__file__).parents[2] / "docs/recipes.md").read_text(), re.M | re.S)


def run(recipe, folder):
    """Puts small weights behind the published model's tokenizer. Returns the recipe's variables."""
    name = re.search(r'"(HuggingFaceTB/.*?)"', recipe)[1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for part in (tokenizer, build("llama", vocab_size=len(tokenizer))):
        part.save_pretrained(folder / "base")
    with contextlib.chdir(folder):
        exec(recipe.replace(name, str(folder / "base")), variables := {})
    return variables


def loss_alone(model, documents):
    documents = [x[None] for x in documents if len(x) > 1]
    with torch.no_grad():
        total = sum(model(x, labels=x).loss * (x.shape[1] - 1) for x in documents)
    return total.item() / sum(x.shape[1] - 1 for x in documents)


def on_a_mesh(folder):
    from torch_xla.debug import metrics
    from torch_xla.distributed.spmd import get_global_mesh

    found = run(RECIPES[0], folder)
    assert get_global_mesh().shape()["fsdp"] == 8
    assert set(metrics.executed_fallback_ops()) <= {"aten::_local_scalar_dense"}  # The Trainer reads its loss.
    eager = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", attn_implementation="eager")
    rows = {name: torch.tensor([row[name] for row in found["rows"][:8]]) for name in found["rows"][0]}
    pairs = zip(rows["input_ids"], rows["segment_ids"], strict=True)
    documents = [tokens[ids == number] for tokens, ids in pairs for number in ids.unique()]
    model, before = found["trainer"].model, loss_alone(eager, documents)
    eager.load_state_dict({name.replace("_orig_module.", ""): x.cpu() for name, x in model.state_dict().items()})
    got = model(**{name: x.to("xla") for name, x in rows.items()}).loss.item()
    assert got == pytest.approx(loss_alone(eager, documents), rel=1e-5) and got < before - 1e-3


def with_lora(folder):
    found = run(RECIPES[1], folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    chats = [tokenizer.apply_chat_template(x, return_tensors="pt")["input_ids"][0] for x in found["chats"]]
    want = loss_alone(megattn.swap_attention(model, mask=megattn.masks.window(31)), chats)
    assert len(found["trainer"].train_dataset) < len(chats) and found["loss"] == pytest.approx(want, rel=1e-5)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "adapter")
    assert_same(loaded(chats[0][None]).logits, found["trainer"].model.eval()(chats[0][None]).logits)


def with_shared_prompts(folder):
    """The stock trainer draws the same completions from the stock model."""
    recipe = RECIPES[3].replace("bf16=False", "bf16=False, learning_rate=0.1, optim='sgd', temperature=0.8")
    with mock.patch("megattn.swap.scoring.merge", wraps=scoring.merge) as merge:
        ours = run(recipe, folder)["trainer"]
    stock = run(recipe.replace("SharingTrainer(megattn.swap_attention(model)", "trl.GRPOTrainer(model"), folder)[
        "trainer"
    ]
    assert merge.call_count == 2 and stock.state.log_history[-1]["entropy"] == pytest.approx(
        ours.state.log_history[-1]["entropy"]
    )
    first = transformers.AutoModelForCausalLM.from_pretrained(folder / "base").state_dict()
    assert_same(
        *(
            {name: x - first[name] for name, x in each.model.state_dict().items() if x.dim() > 1}
            for each in (ours, stock)
        )
    )


def with_trl(folder):
    with_lora(folder)
    with_shared_prompts(folder)


@pytest.mark.parametrize(
    ("program", "settings"), [(on_a_mesh, {"CPU_NUM_DEVICES": "8"}), (with_trl, {"USE_TORCH_XLA": "0"})]
)
def test_a_recipe_for_a_trainer(program, settings, tmp_path, monkeypatch):
    if program is on_a_mesh:
        pytest.importorskip("torch_xla")
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(program, tmp_path).result()


def test_the_recipe_for_other_code():
    exec(RECIPES[2], found := {})
    own = megattn.swap.restore(found["model"])
    assert_same(found["logits"], torch.cat([own(x) for x in found["tokens"].split([10, 14], 1)], 1))
