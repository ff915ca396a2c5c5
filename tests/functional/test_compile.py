"""torch.compile and torch.export, with lengths that change, against the same code run eagerly on `reference`."""

import copy
import operator

import oracle
import pytest
import torch
from shared_cases import ON_SCORES, every_lookup
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

import megattn
from megattn import AttentionConfig, SparseSelfAttention, masks, mods

pytestmark = pytest.mark.stacks("xla", "torch-tpu")
LENGTHS = 20, 21, 37, 130, 64


def every_other_key(b, h, q_idx, kv_idx):
    return (kv_idx % 2 == 0) | (q_idx == kv_idx)


LAYERS = {
    "plain": {},
    "window": {"window_size": (7, 0), "learnable_sinks": True, "softcap": 5.0, "qk_layernorm": True},
    "alibi": {"score_mod": "alibi"},
    "relative bias": {"score_mod": "relative_bias"},
    "mask_mod": {"mask_mod": f"{__file__}:every_other_key"},
    "one head": {"num_attention_heads": 1, "num_query_groups": 1},
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """Importing torch_xla turns automatic dynamic shapes off for the whole process."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(automatic_dynamic_shapes=True):
        yield


def counting(function, graphs, backend="aot_eager", **options):
    def compile_graph(graph, inputs):
        graphs.append(torch._dynamo.lookup_backend(backend)(graph, inputs))  # An attempt that restarts adds nothing.
        return graphs[-1]

    return torch.compile(function, backend=compile_graph, fullgraph=True, **options)


def layer_and_reference(**settings):
    settings = {"hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2} | settings
    layer, reference = (SparseSelfAttention(AttentionConfig(**settings | x)) for x in ({}, {"backend": "reference"}))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    reference.load_state_dict(layer.state_dict())
    return layer, reference


def inputs(length, given, batch=2):
    ids = (torch.arange(length) * 3 // length).repeat(batch, 1)
    ids[1, -2:] = -1
    named = {"segment_ids": ids, "position_ids": (torch.arange(length) % 9).repeat(batch, 1)}
    return {"hidden": torch.randn(batch, length, 32)} | {name: named[name] for name in given}


def assert_same(function, module, reference, arguments):
    def results(run, owner):
        out = run(**arguments)
        gradients = torch.autograd.grad(out.square().mean(), list(owner.parameters()))
        return out, dict(zip(dict(owner.named_parameters()), gradients, strict=True))

    torch.testing.assert_close(results(function, module), results(reference, reference), rtol=1e-4, atol=1e-4)


CALLS = [*((name, ["segment_ids"]) for name in LAYERS), ("plain", []), ("plain", ["position_ids"])]


@pytest.mark.parametrize(("name", "given"), CALLS, ids=str)
def test_a_compiled_layer_takes_every_length_with_two_graphs(name, given):
    (layer, reference), graphs = layer_and_reference(**LAYERS[name]), []
    compiled = counting(layer, graphs)
    for length in LENGTHS:
        assert_same(compiled, layer, reference, inputs(length, given))
    assert len(graphs) == 2


@pytest.mark.parametrize(("backend", "compiler"), [("pallas", "eager"), ("auto", "inductor")])
def test_dynamic_from_the_start_takes_one_graph(backend, compiler):
    (layer, reference), graphs = layer_and_reference(backend=backend, score_mod="relative_bias"), []
    compiled = counting(layer, graphs, compiler, dynamic=True)
    for length in LENGTHS[:2]:
        assert_same(compiled, layer, reference, inputs(length, ["segment_ids"], batch=3))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("name", "given", "strict"),
    [*((*call, False) for call in CALLS), ("relative bias", ["position_ids"], True)],
    ids=str,
)
def test_an_exported_layer_takes_every_length_and_batch(name, given, strict, tmp_path):
    layer, reference = layer_and_reference(**LAYERS[name])
    example, sizes = inputs(20, given, batch=3), {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(layer, (), example, dynamic_shapes=dict.fromkeys(example, sizes), strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    for length, batch in ((21, 2), (130, 5)):
        assert_same(loaded, loaded, reference, inputs(length, given, batch))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_that_was_compiled_for_inference_still_trains(mode):
    (layer, reference), arguments = layer_and_reference(score_mod="relative_bias"), inputs(20, ["segment_ids"])
    compiled = counting(layer, [])
    with mode():
        torch.testing.assert_close(compiled(**arguments), reference(**arguments), rtol=1e-4, atol=1e-4)
    assert_same(compiled, layer, reference, arguments)


def test_a_checkpointed_layer_with_a_mod_compiles_whole():
    layer, reference = layer_and_reference(score_mod="relative_bias")
    compiled = counting(lambda hidden, segment_ids: checkpoint(layer, hidden, segment_ids, use_reentrant=False), [])
    assert_same(compiled, layer, reference, inputs(20, ["segment_ids"]))


def test_an_exported_program_still_refuses_too_long_a_sequence():
    class Attend(torch.nn.Module):
        def forward(self, x):
            return megattn.attention(x, x, x, masks.window(1))

    x = torch.zeros(1, 1, 9, 8)
    program = torch.export.export(Attend(), (x,), dynamic_shapes=[{2: torch.export.Dim("length")}]).module()
    with pytest.raises(ValueError, match="at most 16777216 tokens"):
        program(x[:, :, :1].expand(1, 1, 2**24 + 1, 8))


def test_every_kind_of_captured_tensor_compiles_whole(monkeypatch):
    monkeypatch.setattr(megattn, "attention_with_stats", counting(megattn.attention_with_stats, []))
    oracle.check(every_lookup(q_len=40, k_len=50))


def test_every_operation_of_a_mod_compiles_whole():
    def attend(x, backend):
        def score_mod(s, b, h, i, j):
            return sum(function(s, i - j) for function in ON_SCORES.values()) / 8

        return megattn.attention(x, x, x, score_mod=score_mod, backend=backend)

    x = torch.randn(1, 1, 30, 8)
    torch.testing.assert_close(counting(attend, [])(x, "blockwise"), attend(x, "reference"))


def test_reflected_and_augmented_operators_compile_whole():
    def score_mod(s, b, h, i, j):
        j += 1
        s *= 0.5
        s -= 40 // j + 40 % j + (1 << j % 3) + (64 >> j % 3) / 9 + (5 ^ j) / 9 + 2 ** (j % 3)
        seen = 3 < j  # noqa: SIM300
        seen &= 20 >= i  # noqa: SIM300
        seen |= ~(True ^ (i == j))
        return s + seen

    x = torch.randn(1, 1, 30, 8)
    got = counting(megattn.attention, [])(x, x, x, score_mod=score_mod)
    torch.testing.assert_close(got, megattn.attention(x, x, x, score_mod=score_mod, backend="reference"))


class Decoder(torch.nn.Module):
    """Its mods read a dynamic length, a tensor that is made in the graph, and dtypes."""

    def __init__(self, backend="auto"):
        super().__init__()
        self.gain, self.backend = torch.nn.Parameter(torch.tensor([0.5, 2.0])), backend

    def forward(self, q, k, keep):
        length, gain = k.shape[2], self.gain.exp()

        def score_mod(score, b, h, q_idx, kv_idx):
            score = score * gain[h] + (kv_idx - length).to(score.dtype) / 8 + k[b, 0, kv_idx, kv_idx % 8]
            return torch.where(keep[b, kv_idx], score, torch.finfo(score.dtype).min)

        mask = masks.per_head([masks.causal(), masks.from_mod(lambda b, h, i, j: j >= length - 9) | masks.prefix(2)])
        first = megattn.attention(q, k, k, mask, score_mod=score_mod, backend=self.backend)
        return megattn.attention(first, k, k, score_mod=mods.Alibi(2), backend=self.backend)


def decoder_inputs(length):
    return {"q": torch.randn(2, 2, 3, 8), "k": torch.randn(2, 1, length, 8), "keep": torch.rand(2, length) < 0.7}


@pytest.mark.parametrize("tool", ["compile", "export"])
def test_mods_follow_a_dynamic_length(tool):
    module, graphs, length = Decoder(), [], torch.export.Dim("length", min=4, max=4096)
    if tool == "compile":
        run = counting(module, graphs)
    else:
        shapes = {"q": None, "k": {2: length}, "keep": {1: length}}
        run = module = torch.export.export(module, (), decoder_inputs(20), dynamic_shapes=shapes).module()
    for length in LENGTHS:
        assert_same(run, module, Decoder("reference"), decoder_inputs(length))
    assert len(graphs) <= 2


def test_a_compiled_mod_follows_what_it_reads():
    state, x = {"number": 1.0, "table": torch.randn(16)}, torch.randn(1, 1, 16, 8)
    block_mask = masks.from_block_mask(create_block_mask(every_other_key, None, None, 16, 16, "cpu", 8))

    def attend(backend):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score * state["number"] + state["table"][kv_idx]

        return megattn.attention(x, x, x, block_mask, score_mod=score_mod, backend=backend)

    compiled = counting(attend, [])
    for change in ({}, {"number": 2.0}, {"number": 3.0}, {"table": torch.randn(16)}):
        state |= change
        state["table"].mul_(2)
        torch.testing.assert_close(compiled("blockwise"), attend("reference"))


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def _without_gradient(score, *_):
    with torch.no_grad():
        return score * 2


@pytest.mark.parametrize(
    ("score_mod", "words"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, "cannot branch"),
        (lambda s, b, h, i, j: s.cumsum(0), "cumsum cannot be lowered"),
        (lambda s, b, h, i, j: _Reversed.apply(s), "autograd.Function"),
        (_without_gradient, "no_grad"),
    ],
)
def test_a_bad_mod_is_refused_as_in_eager_mode(score_mod, words):
    x = torch.randn(1, 1, 16, 8, requires_grad=True)
    with pytest.raises(ValueError, match=f"(?s){words}.*test_compile.py"):
        torch.compile(megattn.attention, backend="aot_eager")(x, x, x, score_mod=score_mod)


def test_a_mod_that_torch_cannot_follow_runs_outside_the_graph():
    x, places = torch.randn(1, 1, 16, 8), torch.randn(16, 2)

    def score_mod(score, b, h, q_idx, kv_idx):
        torch._dynamo.graph_break()
        first, second = places[kv_idx]
        return score + first * second

    got = torch.compile(megattn.attention, backend="aot_eager")(x, x, x, score_mod=score_mod)
    torch.testing.assert_close(got, megattn.attention(x, x, x, score_mod=score_mod, backend="reference"))


@torch.compiler.allow_in_graph
def _opaque(x):
    return x * 2


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: s + _opaque(i - j),
        lambda s, b, h, i, j: operator.iadd(s, torch.arange(16, device=s.device).sqrt()[j]) + s,
    ],
)
def test_unusual_mods_are_right_with_or_without_a_graph_break(score_mod):
    x = torch.randn(1, 1, 16, 8)
    got = torch.compile(megattn.attention, backend="aot_eager")(x, x, x, score_mod=score_mod)
    torch.testing.assert_close(got, megattn.attention(x, x, x, score_mod=score_mod, backend="reference"))


def test_an_index_out_of_range_gives_nan():
    x, table = torch.randn(1, 1, 16, 8), torch.randn(16)
    assert counting(megattn.attention, [])(x, x, x, score_mod=lambda s, b, h, i, j: s + table[j + 1]).isnan().all()


def test_a_copy_of_a_compiled_layer_uses_its_own_bias():
    layer, reference = layer_and_reference(score_mod="relative_bias")
    other, arguments = copy.deepcopy(layer), inputs(20, [])
    other.score_mod.reset_parameters()
    counting(other, [])(**arguments)
    assert_same(counting(layer, []), layer, reference, arguments)
