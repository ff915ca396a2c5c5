"""What the conformance suite leaves of `pallas_call_jax`: meshes, caching and the TPU's lowering."""

import numpy as np
import oracle
import pytest
import torch

import megattn
from megattn import masks
from megattn.hardware import devices, xla_compat

pytestmark = pytest.mark.stacks("call-jax")


def check_on_a_shuffled_mesh():
    from torch_xla.distributed.spmd import Mesh

    mesh = Mesh(np.array([2, 0, 3, 1]), (2, 2), ("a", "b"))
    ids = torch.tensor([[0] * 300 + [1] * 212, [2] * 500 + [-1] * 12], dtype=torch.int32)
    case = oracle.causal_case(heads=2, kv_heads=1, q_len=512, k_len=512, head_size=16, ids=(ids, ids), stats=False)
    sharding = megattn.Sharding(mesh, heads="a", sequence="b")
    oracle.check(case, "xla", backend="pallas_call_jax", sharding=sharding)


def test_sharded_equals_the_oracle(spmd):
    spmd(check_on_a_shuffled_mesh, devices=4)


def export_for_a_slice():
    import jax
    from jax.experimental import topologies
    from torch_xla.distributed.spmd import Mesh

    sharding = megattn.Sharding(Mesh(np.arange(4), (2, 2), ("data", "tensor")), "data", "tensor")
    q = torch.zeros(2, 4, 256, 128, dtype=torch.bfloat16).to("xla").requires_grad_()

    def attend():
        return megattn.attention(q, q, q, masks.causal(), sharding=sharding, backend="pallas_call_jax")

    with devices.lowering_for("v5e"):
        with pytest.raises(RuntimeError, match="default device, which is a cpu and not the TPU v5e"):
            attend()
        with jax.default_device(topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]):
            return xla_compat.export_graph([attend()])


@pytest.mark.libtpu
def test_on_a_tpu_each_device_gets_a_kernel_for_its_own_shard(spmd):
    from megattn.estimator.step.compiler import compile_graph

    hlo = compile_graph(spmd(export_for_a_slice, devices=4), "v5e:2x2").hlo
    (call,) = (line for line in hlo.splitlines() if 'custom_call_target="tpu_custom_call"' in line)
    assert "bf16[1,2,256,128]" in call and "bf16[2,4,256,128]" not in call


def test_new_documents_cause_no_trace_and_no_compile():
    import torch_xla
    from torch_xla.core import xla_builder
    from torch_xla.debug import metrics

    x, counts = torch.randn(1, 1, 128, 16).to("xla"), []
    before = xla_builder._jax_to_xla_computation_cache_elements()
    for size in (20, 50, 90):
        ids = (torch.arange(128, dtype=torch.int32)[None] // size).to("xla")
        megattn.attention(x, x, x, masks.causal(), ids, backend="pallas_call_jax").cpu()
        torch_xla.sync()
        counts.append((xla_builder._jax_to_xla_computation_cache_elements(), metrics.counter_value("UncachedCompile")))
    assert counts[0][0] == before + 1
    assert counts[0] == counts[1] == counts[2]
