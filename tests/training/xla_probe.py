"""Run by test_train_xla.py. Prints, as JSON, what torch_xla's counters and shards say about a run."""

import json
import sys
from dataclasses import replace

import numpy as np
import torch

from megattn import AttentionConfig, Sharding, SparseSelfAttention
from megattn.cli import main
from megattn.training import loop


def compile_count():
    from torch_xla.debug import metrics

    return metrics.counter_value("UncachedCompile") or 0


def fallbacks():
    """Operations that ran on the host. `.item()` is how the loss is logged."""
    from torch_xla.debug import metrics

    return [name for name in metrics.executed_fallback_ops() if name != "aten::_local_scalar_dense"]


def shard_shape(tensor):
    from torch_xla.distributed.spmd.xla_sharding import wrap_as_sharded_tensor

    tensor.cpu()  # waits for the step that computes it
    return list(wrap_as_sharded_tensor(tensor).local_shards[0].data.shape)


def probe_training(overrides):
    compiles, shards, train_step = [], {}, loop.train_step

    def watched_step(model, optimizer, batch, settings, runtime):
        result = train_step(model, optimizer, batch, settings, runtime)
        runtime.launch()
        compiles.append(compile_count())
        for name, weight in model.named_parameters():
            state = optimizer.state[weight]
            shards[name] = [shard_shape(tensor) for tensor in (weight, state["exp_avg"], state["exp_avg_sq"])]
        return result

    loop.train_step = watched_step
    assert main(["train", "tiny", *overrides]) == 0
    return {"compiles": compiles, "shards": shards, "fallbacks": fallbacks()}


def probe_layer():
    import torch_xla
    from torch_xla.distributed.spmd import Mesh

    torch_xla.runtime.use_spmd()
    config = AttentionConfig(64, 4, 2, window_size=(9, 0), rotary_interleaved=True, backend="pallas")
    sharding = Sharding(Mesh(np.arange(8), (4, 2), ("x", "y")), batch="x", heads="y")
    plain, layer = SparseSelfAttention(replace(config, backend="reference")), SparseSelfAttention(config, sharding)
    layer.load_state_dict(plain.state_dict())
    layer.to("xla")
    compiles, error = [], 0.0
    for _ in range(3):
        hidden, ids = torch.randn(4, 50, 64) * 3, torch.randint(-1, 3, (4, 50))
        for name, value in (("segment_ids", ids), ("position_ids", ids + 1)):
            out = layer(hidden.to("xla"), **{name: value.to("xla")}).cpu()
            error = max(error, (out - plain(hidden, **{name: value})).abs().nan_to_num(1).max().item())
        compiles.append(compile_count())
    shards = {name: shard_shape(weight) for name, weight in layer.named_parameters()}
    return {"error": error, "compiles": compiles, "shards": shards, "fallbacks": fallbacks()}


if __name__ == "__main__":
    print(json.dumps(probe_training(sys.argv[2:]) if sys.argv[1] == "train" else probe_layer()))
