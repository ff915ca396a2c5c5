"""Muon against torch's own class, the greatest logits against eager attention, and QK-clip."""

import shutil

import numpy as np
import pytest
import torch
from classes import BY_CLASS, KEYS, publish
from runs import column

from megattn import record
from megattn.data.load import load_data
from megattn.training.optimizer import make_optimizer
from megattn.training.qk_clip import clip
from megattn.training.run_config import load_config
from megattn.training.runtimes.base import Runtime

pytestmark = pytest.mark.usefixtures("no_chart")
PLAIN = ["model.attention.softcap=null", "model.attention.qk_layernorm=false", "model.num_layers=2"]
LATENT = "model.attention={multi_latent_attention: true, num_query_groups: null, q_lora_rank: 12, kv_lora_rank: 10, "
LATENT += "qk_head_dim: 6, qk_pos_emb_head_dim: 4, v_head_dim: 8, qk_layernorm: true}"
TOKENS = torch.arange(40)[None]


def built(*keys):
    runtime = Runtime(torch.device("cpu"), load_config("tiny", [*KEYS, *keys]))
    return runtime.build_model(264), runtime


def test_muon_is_torchs_for_each_matrix_and_each_expert_and_adamw_takes_the_rest(run):
    publish("gpt_oss")
    model, runtime = built("model.init_from=stock", "train.optimizer=muon", "train.lr=0.01", "train.precision=bfloat16")
    ours, weights = make_optimizer(model, runtime), dict(model.named_parameters())
    by_muon = [name for name in weights if name.endswith(("_proj.weight", "_proj"))]
    copies = {name: [x.detach().clone() for x in (w if w.dim() == 3 else [w])] for name, w in weights.items()}
    rest = [
        {"params": [x], "weight_decay": 0.1 * (x.dim() > 1 and "bias" not in name)}
        for name, (x, *_) in copies.items()
        if name not in by_muon
    ]
    theirs = (
        torch.optim.Muon([x for name in by_muon for x in copies[name]], 0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, (0.9, 0.95)),
    )
    for state in ours.state.values():
        state["step"] = torch.tensor(0.0)
    for _ in range(3):
        for name, weight in weights.items():
            weight.grad = torch.randn_like(weight)
            for x, gradient in zip(copies[name], weight.grad if weight.dim() == 3 else [weight.grad], strict=True):
                x.grad = gradient.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for name, weight in weights.items():  # A batch of bfloat16 matmuls is rounded at other places.
        want = torch.stack(copies[name]).view_as(weight)
        torch.testing.assert_close(weight.detach(), want, rtol=0, atol=1e-3 if weight.dim() == 3 else 1e-6)


def test_in_float32_muons_iteration_is_its_polynomial_of_the_singular_values(run):
    """The gradients have rank 3, so bfloat16 would turn its rounding into directions of their own."""
    publish("gpt_oss")
    model, runtime = built("model.init_from=stock", "train.optimizer=muon", "train.lr=1", "train.weight_decay=0")
    optimizer, wanted = make_optimizer(model, runtime), {}
    for weight in model.matrices():
        weight.grad = torch.randn(*weight.shape[:-1], 3) @ torch.randn(3, weight.shape[-1])
        left, values, right = torch.linalg.svd(weight.grad.double(), full_matrices=False)
        values = values / values.norm(dim=-1, keepdim=True)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        wanted[weight] = weight.detach() - 0.2 * max(weight.shape[-2:]) ** 0.5 * (left * values[..., None, :]) @ right
    optimizer.step()
    assert {weight.dim() for weight in wanted} == {2, 3}
    for weight, want in wanted.items():
        torch.testing.assert_close(weight.detach().double(), want, rtol=0, atol=1e-4)


def test_a_run_with_muon_resumes_exactly_and_keeps_its_optimiser(run, tmp_path, capsys):
    keys = ["train.optimizer=muon", "train.checkpoint_every=1", *PLAIN, "train.qk_clip=0.01"]
    assert run(*keys) == 0
    losses = column(tmp_path / "out", "loss")
    shutil.rmtree("out/checkpoints/step-00000003")
    assert run(*keys) == 0 and column(tmp_path / "out", "loss") == losses
    assert run(*keys, "train.optimizer=adamw") == 1
    assert 'train.optimizer was "muon", not "adamw"' in capsys.readouterr().err


@pytest.mark.parametrize("keys", [[], [BY_CLASS, "model.recompute=true"]])
def test_the_metric_has_each_heads_greatest_logit_of_the_whole_batch(keys, by_class, tmp_path, monkeypatch):
    from transformers.models.llama import modeling_llama

    stock, want, eager = publish("llama"), np.full((2, 4), -np.inf), modeling_llama.eager_attention_forward
    assert by_class("train.log_max_logits=true", "train.accumulation_steps=2", *keys) == 0

    def noting(module, q, k, *args, **kwargs):
        logits = q[0] @ k[0].repeat_interleave(2, 0).mT * module.scaling
        visible = logits.where(torch.ones_like(logits, dtype=torch.bool).tril(), -torch.inf)
        want[module.layer_idx] = np.maximum(want[module.layer_idx], visible.amax((1, 2)).detach().numpy())
        return eager(module, q, k, *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", noting)
    batch = load_data(load_config("tiny", [*KEYS, "model.init_from=stock"])).rows.batch(0, 4)
    for tokens, ids in zip(batch.inputs, batch.segment_ids, strict=True):
        for number in set(ids) - {-1}:
            stock(torch.from_numpy(tokens[ids == number]).long()[None])
    np.testing.assert_allclose(column(tmp_path / "out", "max_logits")[0], want, atol=1e-3)
    assert column(tmp_path / "out", "max_logit")[0] == pytest.approx(want.max(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (None, [*PLAIN, "model.attention.add_qkv_bias=true", "model.attention.attention_output_gate=true"]),
        (None, [*PLAIN, "model.attention.num_query_groups=4"]),
        (None, [*PLAIN, LATENT]),
        *((family, ["model.init_from=stock"]) for family in ("deepseek_v3", "phi3", "gpt2", "gpt_oss")),
    ],
)
def test_the_clip_scales_just_the_logits_of_the_heads_above_the_threshold(family, keys, run):
    _ = family and publish(family)
    model, runtime = built(*keys, "train.qk_clip=1", *["model.init_std=0.2"] * (family is None))
    before = {name: x.detach().clone() for name, x in model.named_parameters()}

    def first_layer():
        with record(model.eval()) as records:
            model(TOKENS, torch.zeros_like(TOKENS), TOKENS)
        return records[0].max_logit

    old, factors = first_layer(), torch.tensor([0.25, 0.5, 1, 0.1])
    clip(model, [torch.tensor([4, 2, 0.3, 10]), torch.ones(4)], runtime)
    torch.testing.assert_close(first_layer(), old * factors)
    ratios = torch.cat([(x / before[name]).nan_to_num(1).flatten() for name, x in model.named_parameters()])
    assert ratios.max() == 1 and (ratios - 0.5**0.5).abs().min() < 1e-6  # The keys take their share.

    # With the threshold's root in both, and no value or gate changed, a head that sees one token gives what it gave.
    outputs = []
    for _ in range(2):
        outputs.append(model(TOKENS[:, :1], TOKENS[:, :1], TOKENS[:, :1]))
        model.load_state_dict(before)
    if family != "gpt_oss":  # Its sinks compete with that token.
        torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("layer", [[], [LATENT]])
def test_qk_clip_holds_logits_that_otherwise_blow_up(layer, run, tmp_path):
    """The run is chaotic. In a batch of a few rows, the greatest logit would depend on which rows those are."""
    keys = [*PLAIN, *layer, "data.path=varied.jsonl", "train.optimizer=muon", "train.lr=0.2", "train.weight_decay=0"]
    keys += ["train.steps=50", "train.schedule=constant", "train.batch_size=16", "train.eval_batches=1"]
    assert run(*keys, "train.log_max_logits=true", "output_dir=free") == run(*keys, "train.qk_clip=30") == 0
    free, held = (np.array(column(tmp_path / name, "max_logit")) for name in ("free", "out"))
    assert free[-5:].min() > 150 and 25 < np.median(held[-15:]) < 45 and held.max() < 60
    assert column(tmp_path / "out", "val_loss")[-1] < column(tmp_path / "out", "loss")[0] - 3


@pytest.mark.parametrize(
    ("key", "words"),
    [("model.attention.softcap=9", "softcap changes"), ("model.attention.qk_layernorm=true", "a norm")],
)
def test_a_clip_that_could_not_work_is_refused(key, words, run, capsys):
    assert run(*PLAIN, key, "train.qk_clip=5") == 1
    assert words in capsys.readouterr().err
