"""Run by test_torchrun.py, on each rank."""

import json
import os
import signal
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from megattn import AttentionConfig, Sharding, SparseSelfAttention
from megattn.cli import main
from megattn.training import loop
from megattn.training.run_config import load_config
from megattn.training.runtimes import base
from megattn.training.runtimes.base import Runtime
from megattn.training.runtimes.ranks import RanksRuntime


def relay(settings, *meshes, loads=True):
    """Runs the command once for each mesh, and then loads the result as `model.init_from` does.

    They share the process group, since starting ranks is slow.
    """
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    train_step = loop.train_step

    def interrupted_step(*arguments):
        if dist.get_rank() == 2 and mesh != meshes[-1]:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "init_process_group", lambda *_: None)
        patch.setattr(dist, "destroy_process_group", lambda: None)
        patch.setattr(loop, "train_step", interrupted_step)
        for mesh in meshes:
            assert main(["train", "tiny", *settings.split(), *mesh.split()]) == (0 if mesh == meshes[-1] else 143)
        for mesh in ("mesh.fsdp=2 mesh.tensor=2", "mesh.fsdp=4") * loads:
            config = load_config("tiny", ["model.init_from=out", "model.vocab_size=262", *mesh.split()])
            runtimes = RanksRuntime("cpu", config), Runtime(torch.device("cpu"), config)
            split, whole = (runtime.build_model(262).state_dict() for runtime in runtimes)
            torch.testing.assert_close({name: x.full_tensor() for name, x in split.items()}, whole, atol=0, rtol=0)


def relays(runs):
    for run in json.loads(runs):
        relay(*run, loads=False)


def compiled(settings, *meshes):
    """A back end that runs the graphs as they are stands in for TorchTPU's compiler."""

    def record(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    dist.init_process_group("gloo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "init_process_group", lambda *_: None)
        patch.setattr(dist, "destroy_process_group", lambda: None)
        patch.setitem(
            base.COMPILERS, "cpu", aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
        )
        for number, mesh in enumerate(meshes):
            graphs = []
            assert main(["train", "tiny", *settings.split(), *mesh.split(), f"output_dir=out-{number}"]) == 0
            forward, backward, _ = graphs  # Both blocks and all steps share them. The third measures the last weights.
            if "fsdp" in mesh:
                assert "all_gather" in forward and "all_gather" in backward and "reduce_scatter" in backward


def layer():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    config = AttentionConfig(16, 4, 2, add_bias_linear=True, qk_layernorm=True, learnable_sinks=True, softcap=5)
    compare(config, Sharding(mesh, batch="b", heads="a"), 21, True)
    compare(config, Sharding(mesh, heads="b", sequence="a"), 21, True)
    compare(replace(config, num_query_groups=1), Sharding(mesh, heads="a", sequence="b", balanced=True), 512, False)

    sharding = Sharding(mesh, heads="a", sequence="b", balanced=True)
    dropping = SparseSelfAttention(replace(config, output_dropout=0.5), sharding)
    hidden = distribute_tensor(torch.randn(1, 512, 16), mesh, [Replicate(), Replicate()])
    out = dropping(hidden)
    assert out.placements == (Replicate(), Shard(1))
    masks = [torch.empty(1, 256, 16) for _ in range(4)]
    dist.all_gather(masks, (out.to_local() == 0).float())
    assert masks[0].equal(masks[2]) and not masks[0].equal(masks[1]) and 0.45 < masks[0].mean() < 0.55
    with pytest.raises(ValueError, match="pass both"):
        dropping(hidden, torch.zeros(1, 512, dtype=torch.long))


def compare(config, sharding, length, documents):
    torch.manual_seed(0)
    plain = SparseSelfAttention(replace(config, backend="reference"))
    torch.manual_seed(0)
    split = SparseSelfAttention(config, sharding, sequence_parallel=True)
    assert split.linear_qkv.weight.to_local().shape == (config.qkv_size // 2, 16)
    assert split.linear_proj.weight.to_local().shape == (16, 8)
    hidden, cotangent = torch.randn(2, length, 16, requires_grad=True), torch.randn(2, length, 16)
    ids, order = torch.randint(3, (2, length)).sort().values if documents else None, sharding.token_order(length)
    want, got = plain(hidden, ids)[:, order], split(hidden[:, order], ids)
    torch.testing.assert_close(got, want)
    wanted = torch.autograd.grad(want, [hidden, *plain.parameters()], cotangent)
    d_hidden, *d_weights = torch.autograd.grad(got, [hidden, *split.parameters()], cotangent)
    torch.testing.assert_close([d_hidden, *(x.full_tensor() for x in d_weights)], list(wanted), atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    {"relay": relay, "relays": relays, "compiled": compiled, "layer": layer}[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()
