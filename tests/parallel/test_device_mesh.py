"""Sharding on a torch DeviceMesh, with four real gloo processes."""

import itertools

import layer_kinds
import oracle
import pytest
import torch
from ranks import on_ranks
from shared_cases import SMALL, every_lookup, odd_lengths_and_every_mask
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import megattn
from megattn import masks


def check_against_the_oracle(mesh):
    for roles in [{"batch": "a", "heads": "b"}, {"heads": ("b", "a")}, {"heads": "a", "sequence": "b"}, {"batch": "b"}]:
        for case in (
            odd_lengths_and_every_mask(),
            every_lookup(),
            oracle.with_selection(oracle.causal_case(q_len=75), 16, 3, 7),
        ):
            oracle.check(case, backend="blockwise", sharding=megattn.Sharding(mesh, **roles))
    ids = torch.tensor([[0] * 300 + [1] * 212, [2] * 500 + [-1] * 12])
    balanced = megattn.Sharding(mesh, batch="a", sequence="b", balanced=True)
    oracle.check(oracle.causal_case(q_len=512, k_len=512, ids=(ids, ids)), sharding=balanced)
    for options in (
        {"backend": "reference"},
        {"backend": "pallas", "tiling": SMALL},
    ):  # a shard starts inside a granule
        case = every_lookup(batch=1, heads=2, kv_heads=1, q_len=90, k_len=120, mask=masks.causal())
        case.predicate = lambda h, i, j: j <= i
        oracle.check(case, sharding=megattn.Sharding(mesh, heads="a", sequence="b"), **options)


def check_dtensors(mesh):
    sharding = megattn.Sharding(mesh, heads="a", sequence="b")
    for length, placements, dropout in itertools.product(
        (64, 1), ([Shard(1), Shard(2)], [Replicate(), Shard(0)]), (0, 0.5)
    ):
        torch.manual_seed(0)
        whole = torch.randn(2, 4, length, 8, dtype=torch.float64, requires_grad=True)
        x = distribute_tensor(whole.detach(), mesh, placements).requires_grad_()
        outputs = []
        for q, how in ((whole, None), (x, sharding)):
            torch.manual_seed(1)
            outputs.append(megattn.attention(q, q, q, masks.causal(), dropout=dropout, sharding=how))
            outputs[-1].square().sum().backward()
        assert isinstance(outputs[1], DTensor)
        assert outputs[1].placements == (Shard(1), Shard(2))
        torch.testing.assert_close(outputs[1].full_tensor(), outputs[0])
        torch.testing.assert_close(x.grad.full_tensor(), whole.grad)
    # One shard has no query. Its results come from other code, which offers more statistics.
    q, k = torch.randn(1, 2, 1, 8), torch.randn(1, 2, 20, 8)
    for mask in (masks.window(3), masks.selected(torch.tensor([[[[0, 2]]]]), 4)):
        torch.testing.assert_close(*(megattn.attention(q, k, k, mask, sharding=how) for how in (sharding, None)))
    with pytest.raises(ValueError, match="q is a DTensor"):
        megattn.attention(x, x, x)


def check_layers(mesh):
    for kind in layer_kinds.SHARDED + layer_kinds.SELECTING:
        layer_kinds.check_sharded(kind, megattn.Sharding(mesh, heads="a", sequence="b"), sequence_parallel=True)
        layer_kinds.check_sharded(kind, megattn.Sharding(mesh, batch="a", heads="b"))
    for kind in ("llama 4", "indexer"):
        layer_kinds.check_sharded(kind, megattn.Sharding(mesh, heads="a", sequence="b", balanced=True), length=512)
    layer_kinds.check_sharded("moba", megattn.Sharding(mesh, heads=("a", "b")), length=23)


def check_all():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    check_dtensors(mesh)
    check_against_the_oracle(mesh)
    check_layers(mesh)


def test_four_ranks_equal_one(tmp_path):
    on_ranks(check_all, 4, tmp_path)
