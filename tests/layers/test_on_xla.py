"""The forms that the layer takes on XLA, where moving channels is dear. Functions without `test_` run in SPMD mode."""

import re

import layer_kinds
import numpy as np
import pytest
import torch
import torch_xla
import torch_xla.distributed.spmd as xs

import megattn
from megattn.core.positions import Places, positions_from_segments
from megattn.layers.rotary import angles_of, rotate_in_one_pass


def hlo(*outputs):
    return torch_xla._XLAC._get_xla_tensors_hlo(list(outputs))


def turned_exactly(x, angles, interleaved, start):
    """Multiplies complex numbers in float64."""
    turn = (angles.gain * torch.exp(1j * (angles.positions * angles.frequencies).double())).expand(*x.shape[:3], -1)
    first = start + torch.arange(turn.shape[-1]) * (2 if interleaved else 1)
    second = first + (1 if interleaved else turn.shape[-1])
    pairs = torch.complex(x[..., first], x[..., second]) * turn
    return x.index_copy(-1, first, pairs.real).index_copy(-1, second, pairs.imag)


@pytest.mark.parametrize(
    ("settings", "interleaved", "start"),
    [
        ({}, False, 0),
        ({"rotary_percent": 0.5, "rope_scaling": layer_kinds.YARN}, True, 6),
        ({"rotary_percent": 0.5, "rope_scaling": layer_kinds.LONGROPE}, False, 0),
    ],
)
def test_rope_in_one_pass_rounds_once_in_each_direction(settings, interleaved, start):
    config = megattn.AttentionConfig(32, 2, **settings)
    places = Places(None, torch.randint(5000, (2, 40)), torch.randint(1, 20, (2, 40)))
    x, cotangent = torch.randn(2, 2, 40, 3, 16).bfloat16()
    on_xla, exact = x.to("xla").requires_grad_(), x.double().requires_grad_()
    angles = angles_of(Places(None, *(each.to("xla") for each in places[1:3])), config, x.dtype)
    got = rotate_in_one_pass(on_xla, angles, interleaved, start)
    got = got, *torch.autograd.grad(got, on_xla, cotangent.to("xla"))
    assert not re.search(r"\[2,(40,3|3,40),[\d,]+\]\S* (slice|concatenate|pad)\(", hlo(*got))

    angles = angles._replace(positions=angles.positions.cpu(), frequencies=angles.frequencies.cpu())
    want = turned_exactly(exact, angles, interleaved, start)
    for found, wanted in zip(got, (want, *torch.autograd.grad(want, exact, cotangent.double())), strict=True):
        torch.testing.assert_close(found.cpu().double(), wanted, rtol=2**-8, atol=1e-5)


def layer_graph(hooked):
    """Returns the operations that cut, join or reshape the layer's float activations, which have 3 x 136 tokens."""
    config = megattn.AttentionConfig(64, 4, 2, backend="pallas", attention_output_gate=True)
    layer = megattn.SparseSelfAttention(config).to("xla")
    if hooked:
        layer.linear_qkv.register_forward_hook(lambda *_: None)
    hidden = torch.randn(3, 136, 64).to("xla").requires_grad_()
    with torch.autocast("xla", torch.bfloat16):
        out = layer(hidden, torch.zeros(3, 136, dtype=torch.int32).to("xla"))
    text = hlo(out, *torch.autograd.grad(out, [hidden, *layer.parameters()], out.detach()))
    return re.findall(
        r"bf16\[3,(?:136,\d+|\d+,136)[\d,]*\]\S* (?:slice|concatenate|pad|reshape)\(", text[text.index("ENTRY") :]
    )


def test_nothing_cuts_or_joins_activations_around_the_kernel():
    assert layer_graph(hooked=False) == [] != layer_graph(hooked=True)


@pytest.mark.parametrize("name", ["linear_qkv", "linear_proj"])
@pytest.mark.parametrize("change", ["hook", "pre-hook", "forward", "parametrization"])
def test_a_changed_projection_is_still_called(name, change):
    class Doubled(torch.nn.Module):
        def forward(self, weight):
            return 2 * weight

    layer, hidden = layer_kinds.make_layer("plain", backend="reference"), torch.randn(2, 24, 32)
    plain, linear = layer(hidden), getattr(layer, name)
    if change == "hook":
        linear.register_forward_hook(lambda module, inputs, out: 2 * out)
    elif change == "pre-hook":
        linear.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0])
    elif change == "forward":
        linear.forward = lambda x: 2 * torch.nn.Linear.forward(linear, x)
    else:
        torch.nn.utils.parametrize.register_parametrization(linear, "weight", Doubled())
    want = layer(hidden)
    assert not torch.allclose(want, plain)
    layer_kinds.assert_near(layer.to("xla")(hidden.to("xla")), want)


def check_in_bfloat16(kind):
    """Hooks make the layer call its projections. That path gives the scale of the rounding errors on this mesh."""
    mesh = xs.Mesh(np.array([3, 6, 0, 5, 7, 1, 4, 2]), (2, 2, 2), ("data", "context", "tensor"))
    plain, (hidden, cotangent) = layer_kinds.make_layer(kind, backend="reference"), torch.randn(2, 2, 24, 32)
    split = megattn.SparseSelfAttention(plain.config, megattn.Sharding(mesh, "data", "tensor", "context"), fsdp="data")
    split.load_state_dict(plain.state_dict())

    def run(layer, device, narrow):
        x = (hidden / 3).to(device).requires_grad_()
        with torch.autocast(device, torch.bfloat16, enabled=narrow):
            out = layer.to(device)(x)
        assert (out.dtype == torch.bfloat16) == narrow
        results = [out, *torch.autograd.grad(out, [x, *layer.parameters()], cotangent.to(device, out.dtype))]
        torch_xla.sync()
        return [each.detach().cpu().float() for each in results]

    direct = run(split, "xla", True)
    for module in split.children():
        module.register_forward_hook(lambda *_: None)
    for got, rounded, want in zip(direct, run(split, "xla", True), run(plain, "cpu", False), strict=True):
        assert (got - want).norm() < min(1.5 * (rounded - want).norm(), 2**-6 * want.norm())


@pytest.mark.parametrize("kind", ["gated groups", "latent"])
def test_a_sharded_layer_in_bfloat16_is_as_exact_as_the_plain_one(spmd, kind):
    spmd(check_in_bfloat16, kind)


@pytest.mark.parametrize("length", [1, 1030, 2048])
def test_positions_need_no_sort(length):
    ids = torch.randint(-1, 3, (2, length))
    got = positions_from_segments(ids.to("xla"))
    assert "sort" not in hlo(got)
    assert got.cpu().equal((ids[:, :, None] == ids[:, None]).tril(-1).sum(2))


def test_the_positions_of_a_long_row_take_no_quadratic_work():
    ids = torch.arange(20_000)[None] // 7 % 3
    got = positions_from_segments(ids.to("xla"))
    assert "pred[1,20000," not in hlo(got) and got.cpu().equal(positions_from_segments(ids))
