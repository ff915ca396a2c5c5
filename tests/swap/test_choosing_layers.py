"""choose_layers, against swapping each set of layers and running the whole model."""

import copy
import itertools
import math

import nano_models
import pytest
import torch
from tiny_models import PADDING, TOKENS, build, swapped
from torch import nn

import megattn
from megattn import masks
from megattn.swap import choose_layers

WINDOW = masks.window(1) | (masks.causal() & masks.prefix(1))
BATCH = {"input_ids": TOKENS, "attention_mask": PADDING}
COUNTS = (PADDING[:, 1:] * PADDING[:, :-1]).bool()


@torch.no_grad()
def cost(model, layers, counts=COUNTS, inputs=BATCH, **overrides):
    pair = swapped(model), megattn.swap_attention(swapped(model), list(layers), **overrides)
    before, after = (x(**inputs).logits[:, :-1].log_softmax(2)[counts] for x in pair)
    added = (before - after).gather(1, TOKENS[:, 1:][counts][:, None]).mean()
    return (before.exp() * (before - after)).sum(1).mean().item(), added.item()


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"mask": WINDOW}),
        ("gpt2", {"selector": {"kind": "moba", "block_size": 2, "blocks": 2}}),
        ("gemma4_text", {"mask": masks.causal() & masks.chunked(3)}),  # Its later layers take keys by a side door.
    ],
)
def test_the_costs_are_those_of_the_swap_and_the_model_is_left_alone(family, overrides, capsys):
    model = build(family, num_hidden_layers=4).train()
    before = copy.deepcopy(model)
    plan = choose_layers(model, [BATCH], 2, **overrides)
    assert "Trying layers" in capsys.readouterr().err and str(plan).count("chosen") == 3 and len(plan.layers) == 2
    assert model.training and model.config.to_dict() == before.config.to_dict()
    assert str(megattn.swap.report(model)) == str(megattn.swap.report(before))
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())
    for layers, found in [(plan.layers, plan.cost), *(([n], x) for n, x in plan.alone.items())]:
        assert found == pytest.approx(cost(model.eval(), layers, **overrides), abs=2e-5)


def test_labels_and_documents_say_which_predictions_count_and_an_earlier_swap_stays():
    model, ids = swapped(build("llama"), [1], softcap=1.0), torch.tensor([[0] * 4 + [1] * 5 + [-1]] * 3)
    labels, inputs = TOKENS.masked_fill(torch.arange(10) == 7, -100), {"input_ids": TOKENS, "segment_ids": ids}
    plan = choose_layers(model, [inputs | {"labels": labels}], 1, mask=WINDOW, progress=False)
    counts = (ids[:, 1:] == ids[:, :-1]) & (labels[:, 1:] >= 0)
    assert plan.cost == pytest.approx(cost(model, plan.layers, counts, inputs, mask=WINDOW), abs=2e-5)
    assert [(x.swapped, x.overrides) for x in megattn.swap.report(model).layers] == [
        (False, {}),
        (True, {"softcap": 1}),
    ]


def test_earlier_layers_are_not_run_again():
    model, calls = build("llama", num_hidden_layers=6), []
    for number, block in enumerate(model.model.layers):
        block.mlp.register_forward_hook(lambda *_, number=number: calls.append(number))
    choose_layers(model, [TOKENS], 6, mask=WINDOW, progress=False)
    # Each runs unchanged, alone to verify the replay, and with all changed. It also runs for each trial before it.
    assert [calls.count(number) for number in range(6)] == [3 + number + 1 for number in range(6)]


class Redundant(nn.Module):
    """Either of its first two layers can bring an earlier token along, and the others add a little each."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Mean() for _ in range(5))

    def forward(self, x):
        found = [layer(x) for layer in self.layers]
        return 5 + torch.maximum(found[0], found[1]) + 0.8 * found[2] + 0.85 * found[3] + 0.9 * found[4]


class Mean(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(0 * x[:, None], x[:, None], x[:, None], is_causal=True)[:, 0]


def test_layers_that_stand_in_for_each_other_are_not_both_changed():
    model, x = Redundant(), torch.linspace(1, 0, 12)[None, :, None].expand(1, 12, 4)
    plan = choose_layers(model, [x], 2, mask=masks.window(0), progress=False)
    assert [plan.alone[n].divergence for n in (0, 1)] == [0, 0] and math.isnan(plan.cost.added_loss)
    assert plan.layers == [0, 2]


def test_a_budget_of_loss_and_probes():
    model = build("llama", num_hidden_layers=5)
    tokens = model.generate(
        TOKENS[:, :2], do_sample=False, min_new_tokens=8, max_new_tokens=8
    )  # A change costs on these.
    whole = choose_layers(model, [tokens], 5, mask=WINDOW, progress=False)
    budget = (min(x.added_loss for x in whole.alone.values()) + whole.cost.added_loss) / 2
    plan = choose_layers(model, [tokens], max_loss=budget, mask=WINDOW, progress=False)
    added = [x(tokens, labels=tokens).loss.item() for x in (swapped(model, plan.layers, mask=WINDOW), model)]
    assert 0 < len(plan.layers) < 5 and added[0] - added[1] <= budget
    with pytest.raises(ValueError, match="within max_loss -1: the cheapest adds"):
        choose_layers(model, [tokens], max_loss=-1, mask=WINDOW, progress=False)

    alone = choose_layers(model, [TOKENS], 1, mask=WINDOW, progress=False)
    probed = choose_layers(model, [TOKENS[:, :2]], 1, probes=[TOKENS], mask=WINDOW, progress=False)
    assert probed.layers == alone.layers != [0] and probed.cost.divergence < 1e-6


def test_other_code_gets_the_best_pair():
    model = nano_models.GPT(flash=False)
    model.h.extend(nano_models.CausalSelfAttention() for _ in range(2))
    tokens = torch.randint(32, (2, 12))

    def error(layers):
        return (
            (
                (swapped(model, layers, mask=WINDOW)(tokens)[0] - (x := model(tokens)[0])).square().sum(2)
                / x.square().sum(2)
            )
            .mean()
            .item()
        )

    plan = choose_layers(model, [(tokens,)], 2, mask=WINDOW, progress=False)
    assert plan.cost.divergence == pytest.approx(min(map(error, itertools.combinations(range(4), 2))), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 3}, "count is 3, but only 2 layers"),
        ({"count": None}, "give one of the two"),
        ({"batches": TOKENS}, "a list of one or more batches, got Tensor"),
        ({"mask": None, "backend": "blockwise"}, "no override changes the result"),
        ({"batches": [{"input_ids": TOKENS, "labels": 0 * TOKENS - 100}]}, "no finite output to compare"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(arguments, message):
    model = build("llama")
    with pytest.raises((TypeError, ValueError), match=message):
        choose_layers(model, **{"batches": [TOKENS], "count": 1, "mask": WINDOW} | arguments)
    assert model.config._attn_implementation == "eager"


def test_a_model_on_xla_gives_the_same_choice():
    pytest.importorskip("torch_xla")
    model = build("llama")
    want = choose_layers(model, [TOKENS], 1, mask=WINDOW, progress=False)
    got = choose_layers(model.to("xla"), [TOKENS.to("xla")], 1, mask=WINDOW, progress=False)
    assert got.layers == want.layers and got.cost == pytest.approx(want.cost, abs=1e-4)
