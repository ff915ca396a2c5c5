"""What can be known of Apple's GPUs without one: torch's list of their kernels, and its writer of Metal shaders."""

import functools
from importlib import resources

import oracle
import pytest
import torch
import yaml
from shared_cases import every_lookup, odd_lengths_and_every_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import megattn
from megattn import masks, mods
from megattn.backends import custom_op
from megattn.backends.flex import kernel, limits
from megattn.backends.flex.mods import _for_metal

pytestmark = pytest.mark.stacks("xla", "torch-tpu")


@functools.cache
def operators():
    text = (resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}


def runs_on_mps(name):
    """It has an MPS kernel, itself or through its delegate, or is made of other operators."""
    entry = operators()[name]
    keys = {key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")}
    if "MPS" in keys or any(key.startswith("Composite") for key in keys):
        return True
    return runs_on_mps(entry["structured_delegate"]) if "structured_delegate" in entry else not keys


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.wide = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.name().removeprefix("aten::")
        self.names.add(name)
        if any(torch.is_tensor(x) and x.dtype == torch.float64 for x in tree_leaves((args, result))):
            self.wide.add(name)
        return result

    def refused(self):
        return {name for name in self.names if not runs_on_mps(name)} | self.wide


@pytest.fixture
def as_on_mps(monkeypatch):
    """CPU tensors take the branches of MPS tensors."""
    torch.overrides.is_tensor_method_or_property(len)  # fills a cache that must hold the real properties
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))
    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda _: True))


def test_the_recorder_notices_a_missing_kernel_and_float64():
    with Recorder() as recorder:
        torch.geqrf(torch.eye(2))
        torch.ones(2).double()
    assert recorder.refused() == {"geqrf", "_to_copy"}


def test_blockwise_and_the_layer_use_no_float64_and_no_operator_that_mps_lacks(as_on_mps, monkeypatch):
    monkeypatch.setattr(custom_op, "is_watched", lambda: False)  # or the recorder would see only the custom ops
    cases = [every_lookup(), odd_lengths_and_every_mask(), oracle.causal_case(stats=False, dtype=torch.bfloat16)]
    cases += [oracle.Case(1, 1, 1, 8, 4500, mods=lambda: (None, mods.Alibi(1))), *map(oracle.random_case, range(6))]
    config = megattn.AttentionConfig(hidden_size=32, num_attention_heads=2, attention_dropout=0.1, qk_layernorm=True)
    layer = megattn.SparseSelfAttention(config)
    with Recorder() as recorder:
        results = [oracle.actual(case, backend="blockwise") for case in cases]
        layer(torch.randn(2, 50, 32), torch.arange(50).repeat(2, 1) // 20).sum().backward()
    assert {"bmm.out", "exp2_", "tanh_"} <= recorder.names
    assert not recorder.refused()
    for case, got in zip(cases[:3], results, strict=False):
        oracle.assert_close(got, oracle.expected(case), case.dtype)


def test_flex_prepares_its_tiles_with_no_such_operator_either(as_on_mps, monkeypatch):
    monkeypatch.setattr(kernel, "_compiled", lambda *_: lambda q, *_: (q, None, None))
    x, ids = torch.randn(2, 2, 301, 8), torch.arange(301).repeat(2, 1) // 99
    with Recorder() as recorder:
        megattn.attention(x, x, x, masks.window(77), ids, backend="flex")
    assert "searchsorted.Tensor" in recorder.names
    assert not recorder.refused()


def test_ids_stay_apart_in_metals_float32():
    q_ids, k_ids = torch.tensor([[2**40, 2**40 + 1, -1, 5, 2**50, 0]]), torch.tensor([[2**40 + 1, -1, 0, 2**40, 7]])
    q_ranks, k_ranks = (x.float() for x in _for_metal(q_ids, k_ids))
    together = (q_ranks[0, :6, None] == k_ranks[0, :5]) & (q_ranks[0, :6, None] >= 0)
    assert torch.equal(together, (k_ids == q_ids.T) & (k_ids >= 0))


@pytest.fixture
def shaders(as_on_mps, monkeypatch):
    """Each graph that flex compiles goes to torch's Metal writer, as Inductor would hand it over, and runs unfused."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.codegen.metal_flex_attention_template import _generate_metal_shader
    from torch._inductor.decomposition import select_decomp_table

    written, real_compile = [], torch.compile

    def write(module, _):
        (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention)
        score, mask = (getattr(module, each.target) for each in (node.args[3], node.args[4][-1]))
        captured = [[each.meta["val"] for each in group] for group in node.args[7:9]]
        assert all(torch.is_tensor(x) for group in captured for x in group), "Metal takes no symbolic size"
        metas = ([(list(x.shape), list(x.stride()), x.dtype) for x in group] for group in captured)
        described = dict(zip(("score_captured", "mask_captured"), metas, strict=True))
        written.append(_generate_metal_shader(torch.float32, 16, 16, score, mask, True, 32, 1.0, **described))
        return module

    backend = aot_autograd(fw_compiler=write, decompositions=select_decomp_table())
    monkeypatch.setattr(torch, "compile", lambda f, **options: real_compile(f, **options | {"backend": backend}))
    kernel._compiled.cache_clear()
    yield written
    kernel._compiled.cache_clear()


def every_operation_that_metal_has(slopes):
    def score_mod(s, b, h, i, j):
        d = torch.minimum((i - j).abs() % 7, torch.maximum(-j, b + h))
        s = s.sin() * s.cos() - s.abs().sqrt() / (2 + s.exp()).log() + torch.minimum(s.exp2(), -s.tanh())
        return torch.where((d == 1) | (d != 2) & (d < 3) & (i <= j), torch.maximum(s, d * 0.1), s * slopes[h])

    return None, score_mod


@pytest.mark.stacks("torch-tpu")
@pytest.mark.parametrize("is_packed", [False, True])
def test_torch_writes_a_shader_for_all_that_auto_sends_it_at_any_length(shaders, monkeypatch, is_packed):
    obstacle = limits.unsupported
    monkeypatch.setattr(limits, "unsupported", lambda call, _: obstacle(call, "mps"))
    mask = masks.per_head([masks.causal() | masks.prefix(9), masks.window(40, 3) & masks.chunked(50)])
    mask = masks.per_head([masks.causal(), masks.window(40, 3)]) if is_packed else mask
    score_mod = every_operation_that_metal_has(torch.tensor([0.5, 2.0]))[1]
    for length in (200, 1100, 1101):
        q, k, ids = torch.randn(2, 2, 7, 16), torch.randn(2, 1, length, 16), torch.arange(length)[None] // 60 + 2**40
        pair = (ids[:, -7:], ids) if is_packed else None
        arguments = {"mask": mask, "segment_ids": pair, "softcap": 5.0, "score_mod": score_mod}
        got, want = (megattn.attention(q, k, k, **arguments, backend=backend) for backend in ("flex", "reference"))
        torch.testing.assert_close(got, want)
    assert len(shaders) == 2  # the second serves every length up to 2048
    assert all("metal::precise::tanh" in shader for shader in shaders)


@pytest.mark.stacks("torch-tpu")
@pytest.mark.parametrize("mask", [~masks.causal(), masks.blocks([[1]], 8)], ids=str)
def test_torch_has_no_shader_for_the_masks_that_auto_keeps_from_it(shaders, mask):
    x = torch.randn(1, 1, 8, 16)
    with pytest.raises(Exception, match="on MPS does not support op"):
        megattn.attention(x, x, x, mask, backend="flex")
