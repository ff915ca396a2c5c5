"""One policy says what a recomputed block keeps, and each runtime follows it."""

import pytest
import torch
from runs import FIXED, RUN, assert_same_metrics
from torch.utils.flop_counter import FlopCounterMode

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


@pytest.mark.parametrize("attention", ["true", "false"])
def test_kept_outputs_save_their_matmuls_and_change_no_gradient(attention):
    keys = [*KEYS, f"model.keep_attention={attention}"]
    (every, want), (fewer, got) = backward_pass(*keys), backward_pass(*keys, "model.keep_outputs=true")
    assert every - fewer == 2 * 2 * 48 * 32 * (32 + 64)  # the two last projections of two blocks
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def test_a_run_that_keeps_everything_has_the_losses_of_a_plain_one(run, tmp_path, capsys):
    keys = [*RUN, *KEYS, "model.keep_attention=true", "model.keep_outputs=true"]
    assert run(*RUN, *KEYS[1:], "output_dir=plain") == run(*keys) == 0
    assert_same_metrics(tmp_path / "out", tmp_path / "plain", rel=1e-6)
    assert run(*keys, "train.compile=true", "output_dir=compiled") == 1
    assert "keep_outputs cannot reach into a block under train.compile" in capsys.readouterr().err
