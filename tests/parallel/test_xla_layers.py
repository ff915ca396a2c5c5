"""Today's layers on real torch_xla with virtual devices. The functions without `test_` run in the SPMD process."""

import layer_kinds
import numpy as np
import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as xs

import megattn


def make_sharding(**roles):
    return megattn.Sharding(xs.Mesh(np.arange(8), (2, 2, 2), ("data", "context", "tensor")), **roles)


def check(kind, backend):
    sharding = make_sharding(batch="data", sequence="context", heads="tensor")
    layer_kinds.check_sharded(kind, sharding, "xla", backend=backend, fsdp="data", sequence_parallel=True)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("gated", "blockwise"), ("gated groups", "reference"), ("llama 4", "pallas"), ("latent", "pallas")],
)
def test_a_sharded_layer_equals_the_plain_one(spmd, kind, backend):
    spmd(check, kind, backend)


def check_selector(kind, backend, length):
    roles = {"batch": "data", "sequence": "context", "heads": "tensor"}
    sharding = make_sharding(**roles, balanced=length > 24, chunk_size=128 if length > 24 else None)
    layer_kinds.check_sharded(kind, sharding, "xla", length, backend, fsdp="data", sequence_parallel=True)
    for strategy in ("ring", "ulysses"):
        with pytest.raises(ValueError, match=f"do not work with the strategy '{strategy}': use 'all_gather'"):
            megattn.SparseSelfAttention(layer_kinds.make_layer(kind).config, make_sharding(**roles, strategy=strategy))


@pytest.mark.parametrize(
    ("kind", "backend", "length"), [("moba", "pallas", 1024), ("indexer", "pallas", 24), ("shared indexer", "auto", 24)]
)
def test_a_sharded_selector_equals_the_plain_one(spmd, kind, backend, length):
    spmd(check_selector, kind, backend, length)


def check_document_in_pieces():
    layer, hidden, ids = layer_kinds.make_layer("moba"), torch.randn(2, 30, 32), torch.zeros(2, 30, dtype=torch.int32)
    want, ids[1, 10] = layer(hidden), 1
    got = layer.to("xla")(hidden.to("xla"), ids.to("xla")).cpu()
    layer_kinds.assert_near(got[0], want[0])
    assert got[1].isnan().all()


def test_a_selector_gives_nan_for_a_row_whose_document_is_in_pieces(spmd):
    spmd(check_document_in_pieces)


@torch.no_grad()
def generate(kind, backend, is_sharded):
    plain, hidden = layer_kinds.make_layer(kind), torch.randn(2, 105, 32)
    layer = megattn.SparseSelfAttention(
        layer_kinds.make_layer(kind, backend=backend).config,
        make_sharding(batch="data", heads="tensor") if is_sharded else None,
    )
    layer.load_state_dict(plain.state_dict())
    cache = layer.to("xla").new_cache(2, 105)
    torch_xla.sync()
    metrics.clear_all()
    outputs = []
    for piece in hidden.split([5] + [1] * 100, 1):
        outputs.append(layer(piece.to("xla"), cache=cache))
        torch_xla.sync()
    assert metrics.counter_value("UncachedCompile") <= 2
    assert "TransferFromDeviceTime" not in metrics.metric_names()
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]  # these fell back to the host
    if is_sharded:
        assert "devices=[2,1,1,1,4]" in torch_xla._XLAC._get_xla_sharding_spec(cache._state.value)
    layer_kinds.assert_near(torch.cat([x.cpu() for x in outputs], 1), plain(hidden))


@pytest.mark.parametrize(
    ("kind", "backend", "is_sharded"),
    [("window", "pallas", False), ("latent", "auto", True), ("indexer", "pallas", False)],
)
def test_100_tokens_compile_twice_and_read_nothing_back(spmd, kind, backend, is_sharded):
    spmd(generate, kind, backend, is_sharded)
