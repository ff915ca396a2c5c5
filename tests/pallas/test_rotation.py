"""QK norm and RoPE inside the kernels, against complex numbers in float64."""

import jax
import mosaic
import numpy as np
import pytest
import torch
from kernel_cases import STRICT

from megattn import Tiles, Tiling, masks
from megattn.core.operands import Operands
from megattn.core.settings import Rotary, Settings
from megattn.hardware.chips import CHIPS
from megattn.pallas import passes
from megattn.pallas.plan import kernel_config
from megattn.pallas.problem import Problem


def both_passes(problem, operands, d_out):
    outputs = passes.forward(problem, operands)
    gradients = passes.backward(problem, operands, problem.saved(outputs, d_out))
    return outputs.out, *gradients[:3], *([] if operands.gains is None else [gradients.gains])


def exactly(q, k, v, gains, turns, rotary, ids):
    pairs = turns.shape[2]
    first = torch.arange(pairs) * (1 + rotary.interleaved)
    second = first + (1 if rotary.interleaved else pairs)

    def prepared(x, gain):
        x = x if rotary.epsilon is None else x / (x.square().mean(3, keepdim=True) + rotary.epsilon).sqrt() * gain
        turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * turns)[:, None]
        return x.index_copy(3, first, turned.real).index_copy(3, second, turned.imag)

    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (prepared(k, gains[1]), v))
    visible = ((ids[:, :, None] == ids[:, None]) & (ids[:, None] >= 0)).tril()[:, None]
    scores = (prepared(q, gains[0]) @ k.mT * 0.1).masked_fill(~visible, -1e9)
    return (scores.softmax(3) * visible) @ v


@pytest.mark.parametrize(
    ("chip", "rotary", "heads", "size", "channels", "length", "tiles"),
    [
        ("v6e", Rotary(False, 1e-3), (4, 2), 128, 128, 250, Tiles(128, 256, 4)),
        ("v5e", Rotary(True, 1e-3), (2, 1), 128, 64, 256, Tiles(128, 128, 1)),
        ("v5e", Rotary(False), (2, 2), 48, 32, 640, Tiles(128, 256, 1)),
        ("v6e", Rotary(True), (2, 1), 16, 16, 300, Tiles(256, 256, 2)),
    ],
)
def test_outputs_and_gradients(chip, rotary, heads, size, channels, length, tiles, monkeypatch, capfd):
    monkeypatch.setattr(kernel_config, "_takes_tails", lambda *_: chip == "v6e")
    rows = 2 if size < 48 else 1
    ids = torch.tensor([[0] * 100 + [-1] * 9 + [1] * (length - 109), [0] * length])[:rows]
    q, k, v, d_out = (torch.randn(rows, n, length, size).double() for n in (*heads, *heads[::-1]))
    gains, turns = torch.rand(2, size).double() + 0.5, 7 * torch.rand(rows, length, channels // 2).double()
    leaves = [x.requires_grad_() for x in (q, k, v, gains)]
    out = exactly(*leaves, turns, rotary, ids)
    want = out, *torch.autograd.grad(out, leaves[: 3 + (rotary.epsilon is not None)], d_out)

    def array(x):
        return jax.numpy.asarray(x.detach().numpy(), "float32")

    *tensors, d_out = (array(x.masked_fill(ids[:, None, :, None] < 0, np.nan)) for x in (q, k, v, d_out))
    angles = torch.stack([turns.cos(), turns.sin()], 2 + rotary.interleaved).flatten(2).mT
    operands = Operands(*tensors, *[jax.numpy.asarray(ids[:, None].int().numpy())] * 2, angles=array(angles))
    operands = operands._replace(gains=None if rotary.epsilon is None else array(gains))
    settings = Settings(masks.causal(), 0.1, tiling=Tiling(tiles, tiles), rotary=rotary)
    problem = Problem(settings, CHIPS[chip], heads[0], length, length, interpret=STRICT)
    got = [
        torch.tensor(np.asarray(x)).double() for x in jax.jit(both_passes, static_argnums=0)(problem, operands, d_out)
    ]
    torch.testing.assert_close(got, list(want), atol=3e-5, rtol=1e-4)
    assert "RACE" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("chip", "rotary", "size", "channels"),
    [("v6e", Rotary(False, 1e-6), 128, 128), ("v5e", Rotary(True, 1e-6), 256, 64), ("v5e", Rotary(False), 80, 48)],
)
def test_mosaic_lays_it_out(chip, rotary, size, channels):
    q, k = (jax.ShapeDtypeStruct((1, heads, 256, size), "bfloat16") for heads in (2, 1))
    ids, angles = jax.ShapeDtypeStruct((1, 1, 256), "int32"), jax.ShapeDtypeStruct((1, channels, 256), "float32")
    gains = rotary.epsilon and jax.ShapeDtypeStruct((2, size), "float32")
    problem = Problem(Settings(masks.causal(), rotary=rotary), CHIPS[chip], 2, 256, 256)
    operands = Operands(q, k, k, ids, ids, angles=angles, gains=gains)
    texts = mosaic.laid_out(chip, lambda *x: both_passes(problem, *x), operands, q)
    assert ["math.rsqrt" in text for text in texts] == [rotary.epsilon is not None] * 2
