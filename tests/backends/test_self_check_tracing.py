"""The self-check leaves the caller's state and graphs alone, under every tracer and on every mesh."""

import contextlib
import functools
import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from self_checks import checking, planted
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import megattn
from megattn import masks
from megattn.backends import dispatch
from megattn.backends.pallas import bridges
from megattn.backends.self_check import hosts, ladder
from megattn.hardware import devices

on_both_stacks = pytest.mark.stacks("xla", "torch-tpu")
IDS = torch.tensor([[0] * 20 + [-1] * 2 + [1] * 90], dtype=torch.int32)


@pytest.fixture
def check(tmp_path):
    torch._dynamo.reset()
    bridges.traced.cache_clear()
    with checking(tmp_path) as state:
        yield state


def attend(x, backend="pallas", **options):
    return megattn.attention(x, x, x, masks.causal(), IDS[:, : x.shape[2]].to(x.device), backend=backend, **options)


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    out = function(x)
    return out, *torch.autograd.grad(out.square().sum(), x)


def assert_right(function, length=48):
    x = torch.randn(1, 2, length, 16)
    want = with_gradient(functools.partial(attend, backend="reference"), x)
    torch.testing.assert_close(with_gradient(function, x), want, atol=1e-4, rtol=1e-4)


def test_the_random_state_the_inputs_and_the_callers_modes_see_nothing_of_it(check, monkeypatch):
    def observed():
        torch.manual_seed(5)
        x, saved = torch.randn(1, 2, 48, 16).requires_grad_(), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t)
        with hooks, torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
            out = attend(x, dropout=0.5)
        return out, x, x._version, torch.rand(3), saved, counter.get_total_flops()

    checked = observed()
    monkeypatch.setenv("MEGATTN_SELF_CHECK", "0")
    torch.testing.assert_close(checked, observed(), atol=0, rtol=0)
    assert len(check.trials) == 1


def test_threads_that_meet_a_new_configuration_together_check_it_once(check):
    x = torch.randn(1, 2, 48, 16)
    with ThreadPoolExecutor(4) as pool:
        for out in pool.map(attend, [x] * 4):
            torch.testing.assert_close(out, attend(x, "reference"))
    assert len(check.trials) == 1


def test_torchs_global_settings_raise_no_false_alarm(check):
    x = torch.rand(1, 2, 48, 16).requires_grad_()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autograd.set_detect_anomaly(True):
            attend(x, score_mod=lambda score, b, h, i, j: score.sqrt())  # Only the caller's scores are all positive.
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(check.trials) == 1 and not check.warnings()


WRAPPERS = {
    "checkpoint": lambda x: checkpoint(attend, x, use_reentrant=False),
    "vmap": lambda x: torch.vmap(attend)(x[None])[0],
    "compile": lambda x: torch.compile(attend, fullgraph=True, backend="aot_eager")(x),
}


@on_both_stacks
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_first_call_under_a_transform_steps_down(name, check):
    with planted("out", "clearing"):
        assert_right(WRAPPERS[name])
    assert len(check.warnings()) == 1 and check.trials[-1].trains


@on_both_stacks
def test_a_compiled_graph_is_as_it_would_be_without_the_check(check, monkeypatch):
    def code():
        graphs = []
        torch._dynamo.reset()
        assert_right(torch.compile(attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph))
        return graphs

    checked = code()
    monkeypatch.setenv("MEGATTN_SELF_CHECK", "0")
    assert checked == code() and len(check.trials) == 1


@on_both_stacks
def test_a_graph_of_dynamic_shapes_has_each_new_kernel_checked_and_cannot_step_down(check):
    graphs = []
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(1) or graph)
    for length in (48, 56):
        assert_right(compiled, length)
    assert len(graphs) == 1 and {part.operands.q.shape[2] for part in check.trials if part.trains} == {48, 56}
    with planted("dk"), pytest.raises(ladder.SelfCheckError, match="compile with dynamic=False"):
        assert_right(compiled, 72)


@on_both_stacks
def test_an_exported_program_is_checked_where_it_runs(check):
    module, x = type("Attend", (torch.nn.Module,), {"forward": lambda _, x: attend(x)})(), torch.randn(1, 2, 48, 16)
    program = torch.export.export(module, (x,)).module()
    assert not check.trials
    with planted("out"), pytest.raises(ladder.SelfCheckError, match="out is "):
        program(x)


@on_both_stacks
def test_flex_is_compiled_for_its_check_while_the_callers_graph_is_being_compiled(check):
    x = torch.randn(1, 48, 2, 32).transpose(1, 2)
    compiled = torch.compile(functools.partial(attend, backend="flex"), fullgraph=True, backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), attend(x, "reference"))
    assert [part.operands.q.strides for part in check.trials] == [x.stride()] and not check.warnings()


def on_xla(function, *arguments):
    with tempfile.TemporaryDirectory() as folder, checking(folder) as check:
        function(check, *arguments)


def pending_graph_and_seed(check):
    import torch_xla
    from torch_xla.debug import metrics

    torch_xla.manual_seed(3)
    x = torch.randn(1, 2, 40, 16, device="xla").requires_grad_()
    metrics.clear_all()
    out = attend(x)
    assert [metrics.metric_data(name)[0] for name in ("CompileTime", "ExecuteReplicatedTime")] == [1, 1]
    assert torch_xla._XLAC._get_xla_tensors_text([x]).split("= ")[-1].split()[1] != "xla::device_data"
    later = torch.rand(3, device="xla").cpu()
    torch.testing.assert_close(out.cpu(), attend(x.cpu(), "reference"))
    torch_xla.manual_seed(3)
    torch.testing.assert_close(x.cpu(), torch.randn(1, 2, 40, 16, device="xla").cpu())
    torch.testing.assert_close(later, torch.rand(3, device="xla").cpu())


def test_on_xla_it_compiles_and_runs_one_program_and_leaves_the_pending_graph_and_the_seed(spmd):
    spmd(on_xla, pending_graph_and_seed, devices=4)


def test_it_runs_inside_a_step_that_must_be_one_graph(check):
    torch_xla = pytest.importorskip("torch_xla")
    step = torch_xla.compile(attend, full_graph=True)
    for x in torch.randn(3, 1, 2, 48, 16):
        torch.testing.assert_close(step(x.to("xla")).cpu(), attend(x, "reference"))
    assert len(check.trials) == 1 and not check.warnings()


def test_a_kernel_that_xla_really_refuses_leaves_nothing_behind_for_the_next_step(check):
    torch_xla = pytest.importorskip("torch_xla")
    with mock.patch.object(devices, "tpu_chip", lambda _: "v5e"):  # The CPU's client cannot run a TPU's kernel.
        out = attend((x := torch.randn(1, 2, 48, 16)).to("xla"), "auto")
    torch_xla.sync()
    torch.testing.assert_close(out.cpu(), attend(x, "reference"))
    assert len(check.warnings()) == 2 and all("tpu_custom_call" in warning for warning in check.warnings())


def split_case(length):
    ids = oracle.random_ids(random.Random(1), 2, length).int()
    case = oracle.causal_case(
        heads=4, kv_heads=1, q_len=length, k_len=length, head_size=16, ids=(ids, ids), stats=False
    )
    case.captured, case.mods = (
        {"x": torch.linspace(0, 1, 4)},
        lambda x: (None, lambda s, b, h, i, j: s + x[h] * (i > j)),
    )
    return case


def on_an_xla_mesh(check, strategy):
    import torch_xla.distributed.spmd as xs

    mesh = xs.Mesh(np.arange(4), (2, 2), ("heads", "tokens"))
    sharding, case = megattn.Sharding(mesh, None, "heads", "tokens", strategy), split_case(400)
    oracle.check(case, "xla", backend="pallas", sharding=sharding)
    (part,) = check.trials
    sizes = {"all_gather": (2, 256, 512), "ring": (2, 256, 256), "ulysses": (1, 512, 512)}[strategy]
    assert (*part.operands.q.shape[1:3], part.operands.k.shape[2]) == sizes and not check.warnings()
    if strategy == "ring":
        with planted("compile"), mock.patch.object(dispatch, "automatic", lambda _: "pallas"):
            oracle.check(split_case(300), "xla", sharding=sharding)
        assert "'blockwise'" in check.warnings()[-1]


@pytest.mark.parametrize("strategy", ["all_gather", "ring", "ulysses"])
def test_on_an_xla_mesh_one_chips_part_is_checked(strategy, spmd):
    spmd(on_xla, on_an_xla_mesh, strategy, devices=4)


def through_the_chips(check):
    import torch_xla.runtime as xr

    def two_hosts(shards, *rest):
        other = torch.tensor([list(b'["the other host"]'.ljust(shards[0].shape[1]))], dtype=torch.int32)
        return assemble([other, other, *shards[2:]], *rest)

    assemble = hosts.xla_compat.from_local_shards
    assert hosts.gather_for(torch.device("xla"), None) is None
    with (
        mock.patch.object(xr, "process_count", lambda: 2),
        mock.patch.object(hosts.xla_compat, "from_local_shards", two_hosts),
    ):
        found = hosts.exchange(hosts.gather_for(torch.device("xla"), None), ["\N{SNOWMAN}\0" * 5000, True])
    assert found[0] == ["the other host"] and found[1][0].startswith("\N{SNOWMAN}\0") and len(found) == 2


def test_the_hosts_of_an_xla_mesh_can_tell_each_other_through_the_chips(spmd):
    spmd(on_xla, through_the_chips, devices=4)


def on_two_ranks():
    from torch.distributed.device_mesh import init_device_mesh

    mesh, rank, folder = (
        init_device_mesh("cpu", (2,), mesh_dim_names=("tokens",)),
        dist.get_rank(),
        os.environ["FOLDER"],
    )
    for strategy in ("all_gather", "ring", "ulysses"):
        sharding = megattn.Sharding(mesh, sequence="tokens", strategy=strategy)
        with checking(Path(folder, f"{strategy}-{rank}")) as check, mock.patch.object(ladder, "confirm", None):
            oracle.check(split_case(256), backend="pallas", sharding=sharding)  # Every kernel that runs was announced.
        assert len(check.trials) == (1 + rank if strategy == "ring" else 1) and not check.warnings()

    with checking(Path(folder, f"compiled-{rank}")) as check, planted("out" if rank else None, "clearing"):
        over_heads = functools.partial(attend, sharding=megattn.Sharding(mesh, heads="tokens"))
        torch.manual_seed(0)
        assert_right(torch.compile(over_heads, fullgraph=True, backend="aot_eager"))
    assert len(check.warnings()) == 1 and {part.operands.q.shape[1] for part in check.trials} == {1}

    def gather(row):
        rows = [row.clone(), row.clone()]
        dist.all_gather(rows, row)
        return torch.cat(rows)

    # Only rank 1 has the fault. At the second start it alone remembers that.
    for context, options in ((hosts.in_step(gather, print), {}), (contextlib.nullcontext(), {"sharding": sharding})):
        with context:
            for is_planted in (rank == 1, False):
                with (
                    checking(Path(folder, f"{len(options)}-{rank}")) as check,
                    planted(is_planted and "dv", "clearing"),
                ):
                    oracle.check(split_case(256), backend="pallas", **options)
                (warning,) = check.warnings()
                assert "dv is " in warning and ("on another host" in warning) == (rank == 0)
            assert not check.trials


@on_both_stacks
def test_all_ranks_take_the_step_that_one_of_them_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", str(tmp_path))
    on_ranks(on_two_ranks, 2, tmp_path)
