"""The back end that `auto` takes on each device, and what a missing package does."""

import logging
import sys

import pytest
import torch

import megattn
from megattn import masks
from megattn.backends import dispatch as _choice
from megattn.backends.flex import limits
from megattn.core.call import Call
from megattn.core.operands import Operands
from megattn.core.settings import Settings
from megattn.formulas.graph import Formula, Node
from megattn.hardware import devices

X = torch.zeros(2, 2, 8, 16)
ROUNDED = Formula((Node("score", "float"), Node("cast", "int", (0,)), Node("cast", "float", (1,))))


def call(x=X, k=None, **settings):
    k = x if k is None else k
    return Call(Settings(**{"mask": masks.causal()} | settings), Operands(x, k, k))


@pytest.fixture(autouse=True)
def _forget_choices():
    def clear():
        _choice._logged_once.cache_clear()
        limits._missing_on_cuda.cache_clear()

    clear()
    yield
    clear()


@pytest.fixture
def modern_gpus(monkeypatch):
    monkeypatch.setattr(limits, "_missing_on_cuda", lambda: None)
    monkeypatch.setattr(limits, "_is_torch_2_13", lambda: True)


@pytest.mark.parametrize(
    ("device", "given", "backend", "words"),
    [
        ("cuda", call(X.clone().requires_grad_(), needs_lse=True, needs_max=True, softcap=5.0), "flex", "has a kernel"),
        ("cuda", call(torch.zeros(1, 1, 8, 1024)), "blockwise", "no room in shared memory"),
        ("cuda", call(dropout=0.1), "blockwise", "no dropout"),
        ("cuda", call(X.double()), "blockwise", "no float64"),
        ("mps", call(softcap=5.0), "flex", "has a kernel"),
        ("mps", call(X.clone().requires_grad_()), "blockwise", "no backward pass on mps"),
        ("mps", call(needs_lse=True), "blockwise", "no lse"),
        ("mps", call(needs_lse=True, needs_max=True), "blockwise", "no row maxima"),
        ("mps", call(k=X[:1].expand_as(X)), "blockwise", "no batch broadcast"),
        ("mps", call(mask=~masks.causal()), "blockwise", "no mask ~causal()"),
        ("mps", call(score_mod=ROUNDED), "blockwise", "no int operation 'cast'"),  # Metal would not round
        ("cpu", call(), "blockwise", "no TPU or GPU"),
        ("tpu", call(), "pallas", "is a TPU"),
    ],
)
def test_the_choice_and_its_reason(modern_gpus, device, given, backend, words):
    choice = _choice.explain(given, device)
    assert choice.backend == backend and words in choice.reason


def test_an_older_torch_or_gpu_or_no_triton_means_blockwise(monkeypatch):
    monkeypatch.setattr(limits, "_is_torch_2_13", lambda: False)
    assert _choice.explain(call(), "mps")[:2] == ("blockwise", "flex has no kernel for mps before torch 2.13")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    for has_triton, words in ((False, "without Triton"), (True, "below compute capability 8.0")):
        monkeypatch.setattr(limits, "installed", lambda _, found=has_triton: found)
        limits._missing_on_cuda.cache_clear()
        assert words in _choice.explain(call(), "cuda").reason


@pytest.mark.parametrize(
    ("chip", "level", "words"), [(None, "INFO", "is no TPU"), ("v5e", "WARNING", "JAX is missing")]
)
def test_on_xla_with_no_tpu_or_no_jax_it_runs_static_torch_and_says_so_once(chip, level, words, monkeypatch, caplog):
    metrics = pytest.importorskip("torch_xla.debug.metrics")

    x = torch.randn(1, 2, 40, 8)
    on_xla, compiles = x.to("xla"), []
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.setattr(devices, "_absent_chip", chip)
    metrics.clear_all()
    with caplog.at_level(logging.INFO, "megattn"):
        for size in (7, 25):
            ids = torch.arange(40)[None] // size
            got = megattn.attention(on_xla, on_xla, on_xla, masks.causal(), ids.to("xla")).cpu()
            torch.testing.assert_close(got, megattn.attention(x, x, x, masks.causal(), ids, backend="reference"))
            compiles.append(metrics.counter_value("UncachedCompile"))
    (record,) = caplog.records
    assert record.levelname == level and "'blockwise' on xla" in record.message and words in record.message
    assert compiles[0] == compiles[1] and not metrics.executed_fallback_ops()


@pytest.mark.parametrize(
    ("backend", "device", "missing", "words"),
    [
        ("pallas", "cpu", "jax", r"'pallas' needs JAX: run `pip install '.\[xla\]'`"),
        ("pallas_call_jax", "xla", "flax", r"needs flax.*pip install '.\[call-jax\]'"),
        ("pallas_call_jax", "cpu", "flax", "runs on XLA tensors, not on cpu: use backend='pallas'"),
    ],
)
def test_a_named_back_end_never_falls_back(backend, device, missing, words, monkeypatch):
    pytest.importorskip("torch_xla")
    monkeypatch.setitem(sys.modules, missing, None)
    x = torch.zeros(1, 1, 3, 5).to(device)
    with pytest.raises((ImportError, ValueError), match=words):
        megattn.attention(x, x, x, backend=backend)
