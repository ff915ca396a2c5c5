"""Sharding over a real torch_xla SPMD mesh of virtual devices. The functions without `test_` run in that process."""

import random
import re

import numpy as np
import oracle
import pytest
import torch
from xla_meshes import SHUFFLED, kernel_operands, make_mesh, xs

import megattn
from megattn import masks
from megattn.estimator.step.compiler import compile_graph
from megattn.hardware import devices, xla_compat

torch_xla = pytest.importorskip("torch_xla")
COLLECTIVES = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def check_sharded(axes, roles, backend, order=None, **sizes):
    case = oracle.Case(**{"q_len": 200, "k_len": 200, "options": {"softcap": 30.0}, **sizes})
    lefts = 10 + 20 * np.arange(case.heads) % 60
    case.mask = masks.per_head([masks.window(left) for left in lefts])
    case.predicate = lambda h, i, j: (j <= i) & (i - j <= lefts[h])
    case.ids = (oracle.random_ids(random.Random(1), case.batch, 200),) * 2
    case.sinks = torch.linspace(-1, 1, case.heads)
    oracle.check(case, "xla", backend=backend, sharding=megattn.Sharding(make_mesh(order, **axes), **roles))


@pytest.mark.parametrize("backend", ["pallas", "blockwise"])
@pytest.mark.parametrize(
    ("axes", "roles", "more"),
    [
        ({"data": 4, "tensor": 2}, {"batch": "data", "heads": "tensor"}, {"batch": 8}),
        ({"a": 2, "b": 2, "c": 2}, {"batch": ("c", "a"), "heads": "b"}, {"batch": 4, "order": SHUFFLED}),
        ({"tensor": 8}, {"heads": "tensor"}, {"heads": 16, "kv_heads": 2}),
        ({"idle": 4, "tensor": 2}, {"heads": "tensor"}, {"heads": 6, "kv_heads": 3}),
    ],
    ids=["rows and heads", "shuffled devices", "more shards than KV heads", "shards that cut a group"],
)
def test_sharded_equals_the_oracle(spmd, backend, axes, roles, more):
    spmd(check_sharded, axes, roles, backend, **more)


def check_annotated_inputs():
    mesh = make_mesh(data=4, tensor=2)
    x = torch.randn(4, 2, 128, 16)
    want = megattn.attention(x, x, x, backend="reference")
    for backend in ("pallas", "reference"):
        on_xla = xs.mark_sharding(x.to("xla"), mesh, (None, None, "data", None)).global_tensor
        got = megattn.attention(
            on_xla, on_xla, on_xla, sharding=megattn.Sharding(mesh, "data", "tensor"), backend=backend
        )
        torch.testing.assert_close(got.cpu(), want)


def test_inputs_may_carry_another_annotation(spmd):
    spmd(check_annotated_inputs)


def check_refusals():
    from torch_xla.debug import metrics

    mesh, compiles = make_mesh(data=4, tensor=2), metrics.counter_value("UncachedCompile")
    sharding = megattn.Sharding(mesh, batch="data", heads="tensor")
    for shape, device, words in [
        ((3, 2, 8, 8), "xla", "3 batch rows cannot be split evenly over the 4 shards"),
        ((4, 3, 8, 8), "xla", "3 query heads cannot be split evenly over the 2 shards"),
        ((4, 2, 8, 8), "cpu", "q is on cpu"),
    ]:
        with pytest.raises(ValueError, match=words):
            megattn.attention(*[torch.zeros(shape).to(device)] * 3, sharding=sharding, backend="pallas")
    with pytest.raises(ValueError, match=r"'model', but the mesh's axes are \('data', 'tensor'\)"):
        megattn.Sharding(mesh, heads="model")
    with pytest.raises(ValueError, match="'data' twice"):
        megattn.Sharding(mesh, batch="data", heads="data")
    assert metrics.counter_value("UncachedCompile") == compiles


def test_bad_meshes_are_refused_before_anything_compiles(spmd):
    spmd(check_refusals)


def export_training_step():
    from megattn.config.schema import ModelConfig
    from megattn.models.gpt import GPT

    mesh = make_mesh(data=2, fsdp=1, tensor=2)
    attention = megattn.AttentionConfig(hidden_size=256, num_attention_heads=8, num_query_groups=4, kv_channels=128)
    model = GPT(ModelConfig(num_layers=2, attention=attention), 256, megattn.Sharding(mesh, "data", "tensor")).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    tokens = xs.mark_sharding(torch.randint(256, (4, 256)).to("xla"), mesh, ("data", None)).global_tensor
    with devices.lowering_for("v5e"), torch.autocast("xla", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(tokens, tokens // 64, tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    graph = xla_compat.export_graph([loss, *model.parameters()])
    torch_xla._XLAC._clear_pending_irs("xla:0")
    return graph


@pytest.mark.libtpu
def test_a_whole_training_step_compiles_for_a_slice_with_per_shard_kernels(spmd):
    operands = kernel_operands(compile_graph(spmd(export_training_step, devices=4), "v5e:2x2").hlo)
    q, kv = "2,4,256,128", "2,2,256,128"  # half of the rows and half of the heads
    assert sorted(operands) == [[q, kv, kv]] * 2 + [[q, kv, kv, q, q]] * 2


def export_attention(order):
    mesh = make_mesh(order, data=4, tensor=2)
    q, k, v, d_out = (torch.zeros(4, heads, 256, 128, dtype=torch.bfloat16).to("xla") for heads in (4, 2, 2, 4))
    ids = torch.zeros(4, 256, dtype=torch.int64).to("xla")
    for x in (q, k, v, d_out):
        xs.mark_sharding(x.requires_grad_(), mesh, ("data", "tensor", None, None))
    xs.mark_sharding(ids, mesh, ("data", None))
    with devices.lowering_for("v5e"):
        out = megattn.attention(q, k, v, masks.causal(), ids, sharding=megattn.Sharding(mesh, "data", "tensor"))
    return xla_compat.export_graph([out, *torch.autograd.grad(out, (q, k, v), d_out)])


@pytest.mark.libtpu
@pytest.mark.parametrize("order", [None, SHUFFLED], ids=["in order", "shuffled"])
def test_batch_and_head_sharding_add_no_collective_and_no_copy(spmd, order):
    hlo = compile_graph(spmd(export_attention, order), "v5e:2x4").hlo
    assert [shapes[0] for shapes in kernel_operands(hlo)] == ["1,2,256,128"] * 2
    assert not re.findall(COLLECTIVES, hlo)
    assert not re.findall(r"= bf16\[1,\d,256,128\]\S* (?:copy|fusion|transpose)\(", hlo)
