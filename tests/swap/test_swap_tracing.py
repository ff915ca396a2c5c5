"""`torch.compile` and `torch.export` trace a swapped model once for all lengths."""

import pytest
import torch
from tiny_models import POSITIONS, TOKENS, assert_same, build, swapped

from megattn import masks

ONE_LAYER = {"num_hidden_layers": 1}
TUNED = {**ONE_LAYER, "no_rope_layers": [0], "floor_scale": 2, "attn_scale": 1.0}
SHARING = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
# For each case: the stock model's settings, how megattn's model is made from it, and what describes the documents.
CASES = {
    "learned positions": ("gpt2", ONE_LAYER, swapped, "segment_ids"),
    "only loaded": ("llama4_text", TUNED, lambda _: build("llama4_text", "megattn", **TUNED), "position_ids"),
    "shared keys": ("gemma4_text", SHARING, swapped, "position_ids"),
    "an override": ("mistral", ONE_LAYER, lambda eager: swapped(eager, mask=masks.window(3)), "segment_ids"),
}


class Logits(torch.nn.Module):
    """torch.export cannot give dynamic shapes to arguments that arrive in **kwargs."""

    def __init__(self, model, name):
        super().__init__()
        self.model, self.name = model, name

    def forward(self, tokens, real, ids):
        return self.model(tokens, attention_mask=real, use_cache=False, **{self.name: ids}).logits


def batch(length, name):
    """Documents of seven tokens, and one token of padding."""
    index = torch.arange(length).repeat(2, 1)
    return (
        torch.randint(3, 64, (2, length)),
        (index < length - 1).long(),
        index // 7 if name == "segment_ids" else index % 7,
    )


def check(traced, eager, name, lengths):
    for length in lengths:
        inputs = batch(length, name)
        want = torch.cat([eager(part).logits for part in inputs[0][:, :-1].split(7, 1)], 1)
        assert_same(traced(*inputs)[:, :-1], want)


@pytest.mark.parametrize("case", CASES)
@torch._dynamo.config.patch(automatic_dynamic_shapes=True)  # importing torch_xla turns this off
def test_torch_compile_makes_two_graphs_for_all_lengths(case):
    torch.compiler.reset()
    family, changes, make, name = CASES[case]
    eager, graphs = build(family, **changes), []
    model = torch.compile(Logits(make(eager), name), backend=lambda graph, _: graphs.append(1) or graph, fullgraph=True)
    check(model, eager, name, (10, 11, 17, 33, 130))
    assert len(graphs) <= 2


@pytest.mark.parametrize("case", CASES)
def test_torch_export_takes_any_length(case):
    family, changes, make, name = CASES[case]
    eager, length = build(family, **changes), torch.export.Dim("length", min=2)
    model = Logits(make(eager), name)
    program = torch.export.export(model, batch(10, name), dynamic_shapes=[{1: length}] * 3)
    check(program.module(), eager, name, (2, 10, 130))
    check(model, eager, name, (9,))


def test_a_compiled_model_refuses_packed_documents_when_it_runs():
    torch.compiler.reset()
    eager = build("lfm2", num_key_value_heads=2, intermediate_size=8, full_attn_idxs=[1])
    model = torch.compile(swapped(eager), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_same(model(TOKENS, position_ids=torch.arange(10)[None], use_cache=False).logits, eager(TOKENS).logits)
        with pytest.raises(RuntimeError, match="carries state from token to token"):
            model(TOKENS, position_ids=POSITIONS, use_cache=False)
