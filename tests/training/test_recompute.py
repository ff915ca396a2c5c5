"""One policy says what a recomputed block keeps, and each runtime follows it."""

import pytest
import torch
from runs import FIXED, RUN, assert_same_metrics
from torch.utils.flop_counter import FlopCounterMode

from megattn.models.config import KEEPS
from megattn.training.run_config import load_config
from megattn.training.runtimes.base import Runtime

KEYS = ["model.recompute=true", "model.post_norms=true", "model.ffn_hidden_size=64"]


def backward_pass(*keys):
    model = Runtime(torch.device("cpu"), load_config("tiny", [*FIXED, *keys])).build_model(257)
    tokens = torch.arange(48)[None]
    loss = model(tokens, tokens // 20, tokens % 20).square().sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm], [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize(
    ("kept", "widths"),
    [
        (["outputs"], 32 + 64),
        (["attention", "outputs"], 32 + 64),
        (["qkv"], 48),
        (["attention", "outputs", "qkv", "ffn"], 32 + 64 + 48 + 2 * 64),
    ],
)
def test_what_is_kept_saves_its_matmuls_and_changes_no_gradient(kept, widths):
    keys = [*KEYS, "model.attention.num_attention_heads=4", "model.attention.num_query_groups=1"]
    (every, want), (fewer, got) = backward_pass(*keys), backward_pass(*keys, *(f"model.keep_{x}=true" for x in kept))
    assert every - fewer == 2 * 2 * 48 * 32 * widths  # two blocks of 48 tokens, with 32 hidden channels
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def test_a_run_that_keeps_everything_has_the_losses_of_a_plain_one(run, tmp_path, capsys):
    keys = [*RUN, *KEYS, *(f"model.{key}=true" for key in KEEPS)]
    assert run(*RUN, *KEYS[1:], "output_dir=plain") == run(*keys) == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "plain", rel=1e-6)
    assert run(*keys, "train.compile=true", "output_dir=compiled") == 1
    assert "keep_outputs cannot reach into a block under train.compile" in capsys.readouterr().err
