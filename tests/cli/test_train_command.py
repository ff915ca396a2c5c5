import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import SENTENCE, SMALL, VARIED, column, write_records

from megattn.cli import main
from megattn.config.schema import TrainConfig
from megattn.data.rows import PackedRows
from megattn.data.store import tokenize
from megattn.data.tokenizer import load_tokenizer
from megattn.training.optimizer import make_optimizer
from megattn.training.run_config import load_config
from megattn.training.runtimes.base import Runtime
from megattn.training.step import learning_rate, read_microbatches, set_steps_done, train_step


def test_a_run_learns_its_text_and_writes_its_files(run, tmp_path):
    sample = ["sample.prompt=the", "sample.tokens=60", "sample.temperature=0"]
    # Some documents differ from the rest, so that there is something to hold out.
    write_records(tmp_path / "text.jsonl", [SENTENCE] * 70 + [f"{SENTENCE} {n}" for n in range(30)])
    assert run("train.steps=70", "train.lr=1e-2", "model.tie_embeddings=true", *sample) == 0
    out = tmp_path / "out"
    assert column(out, "step") == list(range(1, 71))
    assert column(out, "loss")[0] == pytest.approx(math.log(257), abs=0.2)
    assert [step for step, loss in enumerate(column(out, "val_loss"), 1) if loss] == [50, 70]
    assert column(out, "val_loss")[-1] < 1
    assert (out / "sample.txt").read_text() == SENTENCE
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_saved_config_repeats_the_run_and_keeps_the_earlier_files(run, tmp_path):
    assert run("model.attention.attention_dropout=0.1") == main(["train", "out/resolved.yaml"]) == run("seed=1") == 0
    first, again, other = (column(tmp_path / name, "loss") for name in ("out/earlier/1", "out/earlier/2", "out"))
    assert first == again != other


@pytest.mark.parametrize(
    ("override", "tolerance"), [("train.accumulation_steps=4", 1e-5), ("train.precision=bfloat16", 3e-2)]
)
def test_accumulation_and_bfloat16_keep_the_losses(run, tmp_path, override, tolerance):
    assert run(VARIED, "output_dir=plain") == run(VARIED, override) == 0
    for key in ("loss", "grad_norm", "val_loss"):
        assert column(tmp_path / "out", key)[-1] == pytest.approx(column(tmp_path / "plain", key)[-1], rel=tolerance)
    assert "bfloat16" not in override or column(tmp_path / "out", "loss") != column(tmp_path / "plain", "loss")


def test_a_packed_step_equals_its_documents_run_one_by_one():
    config = load_config(
        "tiny",
        [*SMALL, "train.accumulation_steps=2", "train.clip_grad=0.01", "model.init_std=0.3", "train.batch_size=2"],
    )
    runtime, texts = Runtime(torch.device("cpu"), config), ["one", "a second document", "3", "and the fourth"]
    model = runtime.build_model(257)

    losses = []
    for text in texts:
        tokens, positions = torch.tensor([256, *text.encode(), 256]), torch.arange(len(text) + 1)[None]
        logits = model(tokens[None, :-1], torch.zeros_like(positions), positions)
        losses.append(F.cross_entropy(logits[0], tokens[1:], reduction="none"))
    want = torch.cat(losses).mean()
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(want, list(model.parameters()))])

    before = torch.nn.utils.parameters_to_vector(model.parameters())
    rows = PackedRows(tokenize(texts, load_tokenizer("bytes")), 48, 0)  # one row an epoch, so two epochs a step
    optimizer = torch.optim.SGD(model.parameters(), lr=100)
    loss, norm = train_step(model, optimizer, read_microbatches(rows, 0, runtime), rows.count_targets(0, 2), runtime)
    torch.testing.assert_close((loss, norm), (want, gradient.norm()))
    moved = before - torch.nn.utils.parameters_to_vector(model.parameters())
    torch.testing.assert_close(moved, gradient / gradient.norm())  # lr x clip_grad is 1


def test_recomputing_keeps_the_run_and_its_dropout_masks(run, tmp_path):
    dropout = ["model.attention.attention_dropout=0.2", "model.attention.output_dropout=0.2"]
    assert run(*dropout, "output_dir=plain") == run(*dropout, "model.recompute=true") == 0
    assert column(tmp_path / "out", "grad_norm") == column(tmp_path / "plain", "grad_norm")


def test_the_gemma_config_is_hugging_faces_gemma_2():
    transformers = pytest.importorskip("transformers")
    sizes = ["num_layers=2", "ffn_hidden_size=24", "attention.hidden_size=16", "attention.num_attention_heads=2"]
    sizes += ["attention.num_query_groups=1", "attention.kv_channels=8", "attention.softmax_scale=0.25"]
    sizes += [
        "layer_pattern.0.window_size=[4,0]",
        "init_std=1",
        "scan_layers=false",
        "keep_outputs=false",
        "vocab_size=50",
    ]
    config = load_config("gemma2_9b", [f"model.{size}" for size in sizes])
    ours = Runtime(torch.device("cpu"), config).build_model(50)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "query_pre_attn_scalar": 16, "sliding_window": 5}
    theirs = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes, attn_implementation="eager"))
    theirs.model.embed_tokens.weight.data.copy_(ours.embedding.weight)
    for block, layer in zip(ours.blocks, theirs.model.layers, strict=True):
        weights = [*block.attention.linear_qkv.weight.split([16, 8, 8]), block.attention.linear_proj.weight]
        weights += [block.gate.weight, block.up.weight, block.down.weight]
        for target, weight in zip([*layer.self_attn.parameters(), *layer.mlp.parameters()], weights, strict=True):
            target.data.copy_(weight)
    tokens, positions = torch.randint(50, (1, 20), generator=torch.Generator().manual_seed(0)), torch.arange(20)[None]
    torch.testing.assert_close(ours(tokens, positions * 0, positions), theirs(tokens).logits, atol=1e-4, rtol=1e-4)


def test_only_matrices_decay():
    config = load_config("tiny", [*SMALL, "train.lr=0.5", "train.weight_decay=0.2"])
    runtime = Runtime(torch.device("cpu"), config)
    model = runtime.build_model(257)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer = make_optimizer(model, runtime)
    set_steps_done(optimizer, 0, runtime)
    optimizer.step()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter, before[name] * (1 if "norm" in name else 0.9))


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [("cosine", [1.55, 0.65, 0.2]), ("wsd", [2, 2, 0.2]), ("linear", [1.4, 0.8, 0.2]), ("constant", [2, 2, 2])],
)
def test_schedules(schedule, decay):
    settings = TrainConfig(steps=5, warmup_steps=2, lr=2, schedule=schedule)
    np.testing.assert_allclose([learning_rate(step, settings) for step in range(1, 6)], [1, 2, *decay])


def test_a_bad_run_gives_one_message_and_leaves_earlier_output_alone(run, tmp_path, capsys, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    def check_refusal(override, message):
        capsys.readouterr()
        assert run(override) == 1
        assert re.fullmatch(f"megattn train: .*{message}.*", capsys.readouterr().err.splitlines()[-1])
        assert files() == earlier

    assert run() == 0
    earlier = files()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    check_refusal("train.step=1", "did you mean steps")
    check_refusal("data.path=absent.txt", "absent.txt is no file")
    check_refusal("model.vocab_size=100", "100 is below the 257")
    check_refusal("mesh.data=2", "2 devices.*device=xla")
    check_refusal("device=cuda", "no such device")
    check_refusal("output_dir=out/loss.png/x", "no writable folder")
    check_refusal("model.init_std=1e38", "is nan at step 1")
    check_refusal("model.ffn_hidden_size=10_000_000_000_000", "out of memory")
    check_refusal("model.scan_layers=true", "needs device xla")
    monkeypatch.setenv("WORLD_SIZE", "2")
    check_refusal("mesh.fsdp=4", "is 4, but must equal the 2 ranks")
    check_refusal("device=xla", "torchrun trains on device cpu or cuda")
