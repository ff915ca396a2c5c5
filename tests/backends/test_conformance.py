"""The semantics that every back end shares, held against the float64 oracle on every runtime that can run here.

`--device cuda` or `--device mps` adds that hardware.
"""

import contextlib
import importlib
from typing import NamedTuple

import oracle
import pytest
import stand_ins
import torch
from self_checks import checking
from shared_cases import every_lookup

import megattn
from megattn import masks

pytestmark = pytest.mark.stacks("xla", "call-jax", "torch-tpu")


class Runtime(NamedTuple):
    backend: str
    seeds: dict  # the random cases, by stack. Each new shape costs a Pallas back end seconds.
    device: str = "cpu"
    context: object = contextlib.nullcontext
    marks: object = ()

    def check(self, case):
        oracle.check(case, self.device, backend=self.backend)


RUNTIMES = {
    "reference": Runtime("reference", {"xla": range(40), "torch-tpu": range(10)}),
    "blockwise": Runtime("blockwise", {"xla": range(60), "torch-tpu": range(20)}),
    "flex": Runtime("flex", {"xla": range(20), "torch-tpu": range(20, 26)}, context=stand_ins.flex_as_on_cuda),
    "pallas": Runtime("pallas", {"xla": range(10)}),
    "call_jax": Runtime("pallas_call_jax", {"call-jax": range(10, 18)}, "xla"),
    "torch_tpu": Runtime(
        "pallas", {"torch-tpu": range(18, 26)}, context=stand_ins.torch_tpu_on_cpu, marks=pytest.mark.libtpu
    ),
}
ON_HARDWARE = {"cuda": ("flex", "blockwise"), "mps": ("auto",)}


def pytest_generate_tests(metafunc):
    stack, device = metafunc.config.getoption("stack"), metafunc.config.getoption("device")
    chosen = {name: runtime for name, runtime in RUNTIMES.items() if stack in runtime.seeds}
    chosen |= {f"{each} on {device}": Runtime(each, {stack: range(40)}, device) for each in ON_HARDWARE.get(device, ())}
    if any(runtime.device == "xla" for runtime in chosen.values()):
        importlib.import_module("torch_xla")  # conftest then starts it before any backward pass
    if "seed" in metafunc.fixturenames:
        cases = [
            pytest.param(each, seed, id=f"{name}-{seed}", marks=each.marks)
            for name, each in chosen.items()
            for seed in each.seeds[stack]
        ]
        metafunc.parametrize(("runtime", "seed"), cases, indirect=["runtime"])
    else:
        cases = [pytest.param(each, id=name, marks=each.marks) for name, each in chosen.items()]
        metafunc.parametrize("runtime", cases, indirect=True)


@pytest.fixture
def runtime(request, tmp_path):
    """The kernels' self-check is on, and must raise no false alarm."""
    with request.param.context(), checking(tmp_path) as check:
        yield request.param
        assert not check.warnings()


def test_random_cases(runtime, seed):
    runtime.check(oracle.random_case(seed))


def test_every_kind_of_captured_tensor(runtime):
    runtime.check(every_lookup(heads=2, kv_heads=1, q_len=90, k_len=120))


def test_selected_blocks(runtime):
    ids = (torch.arange(150)[None] >= 40).int()
    case = oracle.causal_case(batch=1, heads=4, kv_heads=2, q_len=50, k_len=150, ids=(ids[:, -50:], ids))
    runtime.check(oracle.with_selection(case, block_size=16, count=3))


def test_two_softcaps_in_turn_with_padding(runtime):
    """All else is equal, so a trace or a compiled function that outlived its softcap would be used again."""
    ids = torch.tensor([[0] * 50 + [1] * 70 + [-1] * 8])
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "q_len": 128, "k_len": 128}
    for cap in (1.0, 50.0, 1.0):
        runtime.check(oracle.causal_case(**sizes, ids=(ids, ids), gain=5.0, stats=False, options={"softcap": cap}))


def test_dropout_keeps_the_same_weights_or_is_refused(runtime, monkeypatch):
    monkeypatch.setattr(torch, "randint", lambda *_, dtype, device: torch.tensor([7, 2**30], dtype=dtype).to(device))
    x = torch.randn(1, 1, 64, 16, generator=torch.Generator().manual_seed(0))

    def weights(backend, dropout, device="cpu"):
        """Values that are the identity make the output the weights."""
        q, v = x.to(device), torch.eye(64)[None, None].to(device)
        return megattn.attention(q / 4, q, v, masks.causal(), dropout=dropout, backend=backend).cpu()

    if runtime.backend == "flex":
        with pytest.raises(ValueError, match="'flex' has no dropout"):
            weights("flex", 0.25, runtime.device)
        return
    got, whole = weights(runtime.backend, 0.25, runtime.device), weights("reference", 0.0)
    assert torch.equal(got > 0, weights("reference", 0.25) > 0)
    assert 0.7 < (got > 0).sum() / (whole > 0).sum() < 0.8
    torch.testing.assert_close(got, whole * (got > 0) / 0.75)
