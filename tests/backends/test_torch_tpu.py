"""What the conformance suite leaves of TorchTPU: the real lowering, torch.compile and DTensors."""

import oracle
import pytest
import stand_ins
import torch
import torch.distributed as dist

import megattn
from megattn import masks
from megattn.backends.pallas import bridges
from megattn.hardware import devices

pytestmark = [pytest.mark.stacks("torch-tpu"), pytest.mark.libtpu]
IDS = torch.tensor([[0] * 50 + [1] * 70 + [-1] * 8], dtype=torch.int32)


def test_jax_op_lowers_both_kernels_on_meta_tensors_and_the_tpu_compiler_takes_them(monkeypatch):
    import jax
    from jax.experimental import topologies

    from megattn.backends.pallas.bridges import program_of
    from megattn.backends.pallas.torch_tpu import operator_for

    wrapped = operator_for(program_of)._init_fn
    export, exported = wrapped.exported, []
    monkeypatch.setattr(wrapped, "exported", lambda *x: exported.append(export(*x)) or exported[-1])

    def on_meta(job, signature):
        """Our own op would answer for meta tensors, so they are made below it."""
        function = bridges.BY_DEVICE["tpu"](job, signature)
        return lambda given: [torch.zeros_like(x, device="cpu") for x in function([x.to("meta") for x in given])]

    monkeypatch.setitem(bridges.BY_DEVICE, "cpu", on_meta)
    monkeypatch.setattr(devices, "tpu_chip", lambda _: "v6e")
    q, k, v = (torch.zeros(1, heads, 1024, 128, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 1, 1))
    out = megattn.attention(q, k, v, masks.causal(), torch.zeros(1, 1024, dtype=torch.int32), softcap=50.0)
    assert [x.shape for x in torch.autograd.grad(out.sum(), (q, k, v))] == [q.shape, k.shape, v.shape]

    chip = jax.sharding.SingleDeviceSharding(topologies.get_topology_desc("v6e:2x2", "tpu").devices[0])
    assert len(exported) == 2
    for each in exported:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=chip) for x in each.in_avals]
        arguments, _ = each.in_tree.unflatten(shapes)
        compiled = jax.jit(each.call).lower(*arguments).compile()
        assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == 1


def test_under_torch_compile():
    x = torch.randn(1, 2, 128, 16, requires_grad=True)

    def attend(x, backend):
        return megattn.attention(x, x.sin(), x.cos(), masks.causal(), IDS, backend=backend).square()

    with stand_ins.torch_tpu_on_cpu() as launcher:
        before = launcher.launches
        got = torch.compile(attend, backend="aot_eager", fullgraph=True)(x, "pallas")
        (gradient,) = torch.autograd.grad(got.sum(), x)
    assert launcher.launches == before + 2
    want = attend(x, "reference")
    torch.testing.assert_close((got, gradient), (want, *torch.autograd.grad(want.sum(), x)))


def run_rank(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("context",))
    case = oracle.causal_case(batch=1, heads=2, kv_heads=1, q_len=128, k_len=128, ids=(IDS, IDS), stats=False)
    q, k, v, d_out = (distribute_tensor(x, mesh, [Shard(2)]).requires_grad_() for x in case.tensors()[:4])
    with stand_ins.torch_tpu_on_cpu() as launcher:
        sharding, before = megattn.Sharding(mesh, sequence="context"), launcher.launches
        out = megattn.attention(q, k, v, case.mask, IDS, sharding=sharding, backend="pallas")
        results = [out, *torch.autograd.grad(out, (q, k, v), d_out)]
    assert launcher.launches == before + 2 and out.placements == (Shard(2),)
    got = {name: x.full_tensor() for name, x in zip(("out", "d_q", "d_k", "d_v"), results, strict=True)}
    oracle.assert_close(got, oracle.expected(case), case.dtype)
    dist.destroy_process_group()


def test_dtensors_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    other = torch.multiprocessing.get_context("spawn").Process(target=run_rank, args=(1, tmp_path / "store"))
    other.start()
    try:
        run_rank(0, tmp_path / "store")
        other.join(120)
    finally:
        other.kill()
    assert other.exitcode == 0
