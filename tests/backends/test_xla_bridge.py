"""The kernels inside real torch_xla, on one virtual device."""

import copy

import oracle
import pytest
import torch
import torch.utils.checkpoint
from extreme_cases import extreme_case
from shared_cases import every_operation

import megattn
from megattn import masks
from megattn.backends.pallas.bridges import traced

torch_xla = pytest.importorskip("torch_xla")
metrics = pytest.importorskip("torch_xla.debug.metrics")

IDS = torch.tensor([[0] * 50 + [1] * 78, [0] * 100 + [1] * 20 + [-1] * 8])


class Layer(torch.nn.Module):
    def __init__(self, backend="pallas", softcap=20.0):
        super().__init__()
        config = megattn.AttentionConfig(
            hidden_size=32, num_attention_heads=2, num_query_groups=1, softcap=softcap, backend=backend
        )
        self.attention = megattn.SparseSelfAttention(config)

    def forward(self, hidden, ids):
        return hidden + self.attention(hidden, ids.int()), ids


class Stack(torch.nn.ModuleList):
    def forward(self, carry):
        for layer in self:
            carry = layer(*carry)
        return carry


def stack(count, backend="pallas"):
    torch.manual_seed(0)
    return Stack(Layer(backend) for _ in range(count))


def output_and_gradients(model, run, device):
    hidden = torch.randn(2, 128, 32, generator=torch.Generator().manual_seed(1)).to(device).requires_grad_()
    out = run((hidden, IDS.int().to(device)))[0]
    out.float().square().sum().backward()
    torch_xla.sync()
    return [x.detach().cpu() for x in (out, hidden.grad, *(p.grad for p in model.parameters()))]


def assert_like_the_reference(model, run, device="xla", tolerance=1e-4):
    reference = stack(len(model), "reference")
    want = output_and_gradients(reference, reference, "cpu")
    for got, wanted in zip(output_and_gradients(model, run, device), want, strict=True):
        torch.testing.assert_close(got, wanted, atol=tolerance * wanted.abs().max().item(), rtol=0)


@pytest.mark.parametrize("backend", ["pallas", "blockwise", "reference"])
@pytest.mark.parametrize("seed", range(100, 104))
def test_random_cases(backend, seed):
    oracle.check(oracle.random_case(seed), "xla", backend=backend)


@pytest.mark.parametrize("backend", ["pallas", "blockwise", "reference"])
def test_queries_that_see_nothing(backend):
    oracle.check(oracle.causal_case(q_len=128, k_len=128, ids=(IDS, IDS)), "xla", backend=backend)


@pytest.mark.parametrize("backend", ["pallas", "blockwise", "reference"])
def test_extreme_values(backend):
    oracle.check(extreme_case(1), "xla", backend=backend)


def test_torch_xla_computes_every_operation_of_a_mod_as_a_cpu_does():
    oracle.check(every_operation(), "xla", backend="blockwise")


def test_one_seed_drops_the_same_weights_on_every_back_end():
    x, outputs = torch.randn(2, 2, 128, 16).to("xla"), []
    for backend in ("pallas", "blockwise", "reference"):
        torch_xla.manual_seed(1)
        outputs.append(megattn.attention(x, x, x, dropout=0.5, backend=backend).cpu())
    assert not torch.allclose(outputs[0], megattn.attention(x, x, x, backend="reference").cpu(), atol=0.1)
    torch.testing.assert_close(outputs[1:], outputs[:1] * 2)


def test_a_mod_follows_its_tensors_with_no_compile_and_gives_nan_for_a_bad_index():
    x, table, outputs = torch.randn(1, 1, 128, 16).to("xla"), torch.randn(4).to("xla"), []
    for step in range(3):
        kinds = (torch.arange(128) % (3 + step)).to("xla")
        mask = masks.from_mod(lambda b, h, i, j, kinds=kinds: kinds[i] == kinds[j])
        bias = lambda s, b, h, i, j, kinds=kinds: s + table[kinds[j]]  # noqa: E731
        outputs.append(megattn.attention(x, x, x, mask, score_mod=bias, backend="pallas"))
        torch_xla.sync(wait=True)
        if step == 0:
            metrics.clear_all()
    assert metrics.counter_value("UncachedCompile") is None and metrics.metric_data("TransferFromDeviceTime") is None
    first, second, third = (out.cpu() for out in outputs)
    assert second.isfinite().all() and not torch.allclose(first, second) and third.isnan().all()


def test_new_segment_ids_cause_no_trace_no_compile_and_no_read_to_the_host():
    model, hidden = stack(12).to("xla"), torch.randn(2, 128, 32).to("xla")
    traced.cache_clear()
    for step in range(5):
        if step == 1:
            assert metrics.counter_value("UncachedCompile") > 0
            metrics.clear_all()
        ids = (torch.arange(128) // (20 + step)).repeat(2, 1).to("xla")
        model.zero_grad()
        model((hidden, ids))[0].sum().backward()
        torch_xla.sync(wait=True)
    assert traced.cache_info().misses == 2  # forward and backward
    assert metrics.counter_value("CachedCompile") == 4
    assert metrics.counter_value("UncachedCompile") is None
    assert metrics.metric_data("TransferFromDeviceTime") is None
    assert not metrics.executed_fallback_ops()


def test_each_softcap_keeps_its_own_trace():
    for cap in (1.0, 50.0):
        case = oracle.causal_case(q_len=128, k_len=128, gain=30.0, stats=False, options={"softcap": cap})
        oracle.check(case, "xla", backend="pallas")


def test_under_autocast():
    model = stack(1).to("xla")

    def run(carry):
        with torch.autocast("xla", torch.bfloat16):
            assert model[0].attention(*carry).dtype == torch.bfloat16
            return model(carry)

    assert_like_the_reference(model, run, tolerance=3e-2)


def test_under_activation_checkpointing():
    from torch_xla.utils.checkpoint import checkpoint

    model = stack(2).to("xla")
    assert_like_the_reference(model, lambda carry: (checkpoint(lambda *x: model(x)[0], *carry),))


@pytest.mark.parametrize("backend", ["pallas", "blockwise"])
def test_under_scan_layers(backend):
    from torch_xla.experimental.scan_layers import scan_layers

    model = stack(3, backend).to("xla")

    def run(carry):
        result = scan_layers(model, (carry[0], carry[1].float()))  # it can carry only floats
        assert ("megattn" in torch_xla._XLAC._get_xla_tensors_hlo([result[0]])) == (backend == "pallas")
        return result

    assert_like_the_reference(model, run)


@pytest.mark.parametrize("backend", ["pallas", "blockwise"])
def test_under_torch_compile_on_xla(backend):
    model = stack(3, backend).to("xla")
    assert_like_the_reference(model, torch.compile(model, backend="openxla", fullgraph=True))


def test_a_compiled_graph_holds_the_kernels_and_follows_their_settings():
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph)

    @torch.compile(backend=backend, fullgraph=True)
    def attend(x, left, softcap):
        return megattn.attention(x, x, x, masks.window(left), softcap=softcap, backend="pallas")

    x = torch.randn(1, 1, 64, 16, requires_grad=True)
    for left, softcap in ((3, 1.0), (9, 2.0), (20, 3.0)):
        want = megattn.attention(x, x, x, masks.window(left), softcap=softcap, backend="reference")
        torch.testing.assert_close(attend(x, left, softcap), want)
    attend(x, 20, 3.0).sum().backward()
    assert "megattn.pallas_forward" in graphs[0]
    assert "megattn.pallas_backward" in graphs[-1]


def test_a_copied_layer_shares_the_trace():
    layer = Layer()
    carry = torch.randn(2, 128, 32), IDS.int()
    layer(*carry)
    misses = traced.cache_info().misses
    copy.deepcopy(layer)(*carry)
    assert traced.cache_info().misses == misses
