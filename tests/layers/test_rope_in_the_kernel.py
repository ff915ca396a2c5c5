"""On a TPU the layer leaves RoPE and QK norm to the kernel. Functions without `test_` run in SPMD mode."""

import copy
import dataclasses
import functools
import itertools
from unittest import mock

import jax
import layer_kinds
import pytest
import stand_ins
import torch
from self_checks import checking, planted
from xla_meshes import SHUFFLED, make_mesh

import megattn
from megattn import Tiles, Tiling, masks
from megattn.backends.pallas import bridges
from megattn.core.operands import Operands
from megattn.core.serialization import deserialize
from megattn.core.settings import Settings
from megattn.hardware.chips import CHIPS
from megattn.layers import heads
from megattn.layers.rotary import kernel_rotary
from megattn.pallas.kernel import rotary as in_the_kernel
from megattn.pallas.plan import kernel_config
from megattn.pallas.problem import Problem

IDS = torch.tensor([[0] * 100 + [-1] * 9 + [1] * 147])


def make(**fields):
    layer = megattn.SparseSelfAttention(megattn.AttentionConfig(128, 4, 2, **{"kv_channels": 32} | fields))
    for name, weight in layer.named_parameters():
        values = 0.2 * torch.randn(weight.shape) + (
            "layernorm" in name and not layer.config.layernorm_zero_centered_gamma
        )
        weight.data = (values * (0.5 if weight.dim() == 2 else 1)).bfloat16().float()
    return layer


def results(layer, dtype, device="cpu", ids=IDS, call=None):
    """The output, and the gradients of the input and of each weight."""
    generator = torch.Generator().manual_seed(1)
    hidden, cotangent = torch.randn(2, *ids.shape, 128, generator=generator).bfloat16().to(device, dtype)
    layer = layer.to(device, dtype)
    out = (call or layer)(hidden.requires_grad_(), ids.to(device))
    found = out, *torch.autograd.grad(out, (hidden, *layer.parameters()), cotangent)
    return [x.detach().cpu().double() for x in found]


def errors(got, want):
    return torch.tensor([(x - y).norm() / y.norm() for x, y in zip(got, want, strict=True)])


def exact(layer, ids=IDS):
    reference = megattn.SparseSelfAttention(dataclasses.replace(layer.config, backend="reference"))
    reference.load_state_dict(layer.state_dict())
    return results(reference, torch.float64, ids=ids)


@pytest.fixture
def rotaries(monkeypatch):
    """`Settings.rotary` of each pass that has run, on the kernels of a v6e."""
    seen, call = [], bridges._call

    def spy(job, tensors):
        if "q" in deserialize(job).names:
            seen.append(deserialize(job).settings.rotary)
        return call(job, tensors)

    monkeypatch.setattr(bridges, "_call", spy)
    with stand_ins.laid_out_for("v6e"):
        yield seen


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_channels": 128, "rope_scaling": layer_kinds.YARN, "learnable_sinks": True},
        {"qk_layernorm": True, "layernorm_zero_centered_gamma": True, "rotary_percent": 0.5, "window_size": (70, 0)},
        {"qk_l2_norm": True, "rotary_interleaved": True, "softcap": 20.0, "attention_output_gate": True},
    ],
    ids=["yarn", "norm", "norm without weights"],
)
def test_the_error_in_bfloat16_is_within_a_tenth_of_that_outside_the_kernel(fields, rotaries):
    want = exact(layer := make(**fields))
    inside = errors(results(layer, torch.bfloat16), want)
    assert len(rotaries) == 2 and all(rotaries)
    with mock.patch.object(heads, "kernel_rotary", return_value=None):
        outside = errors(results(layer, torch.bfloat16), want)
    assert rotaries[2:] == [None, None] and inside.max() < 0.02
    assert inside.norm() < 1.1 * outside.norm()


def test_it_compiles_as_one_graph(rotaries):
    want = exact(layer := make(qk_layernorm=True))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert errors(results(layer, torch.bfloat16, call=compiled), want).max() < 0.02 and all(rotaries)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.q_layernorm.register_forward_hook(lambda _, __, x: 2 * x),
        lambda layer: setattr(layer.k_layernorm, "eps", 9.0),
        lambda layer: setattr(layer, "k_layernorm", torch.nn.LayerNorm(32)),
        lambda layer: setattr(layer, "q_layernorm", None),
    ],
    ids=["hook", "epsilon", "another class", "removed"],
)
def test_a_norm_that_the_user_has_changed_is_called(change, rotaries):
    change(layer := make(qk_layernorm=True))
    want = results(copy.deepcopy(layer), torch.float32)
    assert errors(results(layer, torch.bfloat16), want)[:2].max() < 0.02 and not any(rotaries)


@pytest.mark.parametrize(
    "fields",
    [
        {"qk_layernorm": True, "qk_norm_after_rope": True},
        {"qk_layernorm": True, "qk_norm_across_heads": True},
        {"query_temperature": 0.1},
        {"rotary_percent": 0.25},
        {"backend": "blockwise"},
        {"selector": {"kind": "moba", "block_size": 16, "blocks": 2}},
    ],
    ids=lambda fields: [*fields][-1],
)
def test_what_the_kernel_would_compute_differently_stays_outside(fields):
    plain = megattn.AttentionConfig(128, 4, 2)
    assert kernel_rotary(plain, 256, torch.bfloat16, "v6e")
    assert not kernel_rotary(dataclasses.replace(plain, **fields), 256, torch.bfloat16, "v6e")


@pytest.mark.parametrize("chip", ["v5e", "v6e", "tpu7x"])
def test_the_longest_row_that_the_layer_hands_over_fits_vmem(chip):
    for size, group, is_tiled in itertools.product((64, 128, 256, 512), (1, 8), (False, True)):
        tiles = Tiles(2048 * 128 // size // 4, 1024, 4)
        tiling = Tiling(tiles, tiles) if is_tiled and group == 8 else None
        config = megattn.AttentionConfig(8 * size, 8, 8 // group, qk_layernorm=True, tiling=tiling)
        length = max(n for n in range(1024, 40000, 1024) if kernel_rotary(config, n, torch.bfloat16, chip))
        q, k = (jax.ShapeDtypeStruct((1, n, length, size), "bfloat16") for n in (8, 8 // group))
        ids, angles = jax.ShapeDtypeStruct((1, 2, length), "int32"), jax.ShapeDtypeStruct((1, size, length), "float32")
        settings = Settings(masks.causal(), tiling=tiling, rotary=kernel_rotary(config, length, torch.bfloat16, chip))
        problem = Problem(settings, CHIPS[chip], 8, length, length)
        assert not kernel_config.choose(problem, Operands(q, k, k, ids, ids, angles=angles), True).streams


def wrong(name, change):
    method = getattr(in_the_kernel.Rotator, name)
    return mock.patch.object(in_the_kernel.Rotator, name, lambda *x, **options: change(method, *x, **options))


FAULTS = {
    "none": lambda: planted("nothing"),
    "compile": lambda: planted("compile", "RoPE"),
    "dk": lambda: planted("dk", "QK norm"),
    "never turned back": lambda: wrong("_turned", lambda turned, *x, back: turned(*x, back=False)),
    "another token's norm": lambda: wrong("_inverse_size", lambda size, *x: jax.numpy.roll(size(*x), 1, 1)),
    "d_gains": lambda: planted("d_gains", "QK norm"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_check_finds_a_fault_and_rope_moves_outside(fault, rotaries, tmp_path, monkeypatch):
    want = exact(layer := make(qk_layernorm=True))
    if "norm" in fault or "turned" in fault:
        monkeypatch.setattr(bridges, "traced", functools.cache(bridges.traced.__wrapped__))
    with checking(tmp_path) as check, FAULTS[fault]():
        assert errors(results(layer, torch.bfloat16), want).max() < 0.02
        assert ["steps down to the plain" in text for text in check.warnings()] == [True] * (fault != "none")
    assert [bool(part.settings.rotary) for part in check.trials] == [True] + [False] * (fault != "none")
    assert bool(rotaries[-1]) == (fault == "none")


def on_a_mesh(order):
    torch.manual_seed(0)
    ids, plain = torch.cat([IDS, IDS.flip(1)]), make(qk_layernorm=True, backend="pallas")
    sharding = megattn.Sharding(make_mesh(order, data=2, tensor=4), "data", "tensor")  # Each KV head has two copies.
    layer = megattn.SparseSelfAttention(plain.config, sharding)
    layer.load_state_dict(plain.state_dict())
    with stand_ins.laid_out_for("v6e"), mock.patch.object(bridges, "_call", wraps=bridges._call) as call:
        found = errors(results(layer, torch.bfloat16, "xla", ids), exact(plain, ids))
    return float(found.max()), "Rotary" in call.call_args[0][0]


@pytest.mark.parametrize("order", [None, SHUFFLED], ids=["in order", "shuffled"])
def test_the_gradients_of_the_norms_are_summed_over_a_mesh(order, spmd):
    error, is_inside = spmd(on_a_mesh, order)
    assert error < 0.02 and is_inside
