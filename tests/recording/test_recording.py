"""What `record` sees equals what the weights themselves say."""

import math

import pytest
import torch
from layer_kinds import make_layer
from nano_models import GPT, IDS
from oracle import dense_attention
from tiny_models import PADDING, TOKENS, assert_same, build, swapped
from torch import nn

import megattn
from megattn import masks


def entropy_of(weights, real):
    return (torch.special.entr(weights).sum(3) * real).sum((0, 2)) / real.sum()


class Caller(nn.Module):
    def forward(self, *arguments, **options):
        return megattn.attention(*arguments, **options)


@pytest.mark.parametrize("backend", ["blockwise", "pallas"])
@pytest.mark.parametrize("with_all", [False, True])
def test_each_figure_equals_float64(backend, with_all):
    q, (k, v), ids = torch.randn(2, 4, 12, 8), torch.randn(2, 2, 2, 12, 8), torch.where(IDS.flip(1) > 0, 0, -1)
    options, slopes, model = {}, torch.rand(4), Caller()
    if with_all:
        options = {"softcap": 2.0, "sinks": torch.randn(4)}
        options["score_mod"] = lambda s, b, h, i, j: torch.where(i - j == 2, -math.inf, s - slopes[h] * (i - j))
    with megattn.record(model, weights=True) as records:
        model(q, k, v, masks.window(4), ids, dropout=0.5, backend=backend, **options)
    visible = (ids[:, :, None] + ids[:, None] == 0)[:, None].tril().triu(-4)
    weights, _, most = dense_attention(
        q.double(), k.double(), torch.eye(12).expand(2, 2, -1, -1).double(), visible, **options
    )
    with_sink = torch.cat([weights, (1 - weights.sum(3, keepdim=True)).clamp(min=0)], 3)
    (found,) = records
    assert_same(found.weights.double(), weights)
    assert_same(found.max_logit.double(), most.amax((0, 2)))
    assert_same(found.entropy.double(), entropy_of(with_sink, (ids >= 0)[:, None]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_swapped_model_shows_the_weights_of_eager_attention(mode):
    eager = build("llama")
    model, real = swapped(eager), PADDING[:, None]
    with mode(), megattn.record(model, weights=True) as records:
        model(TOKENS, attention_mask=PADDING)
    assert [x.name for x in records] == ["model.layers.0.self_attn", "model.layers.1.self_attn"]
    for found, want in zip(records, eager(TOKENS, attention_mask=PADDING, output_attentions=True)[-1], strict=True):
        assert_same(found.weights * real[..., None], want.detach() * real[..., None])
        assert_same(found.entropy, entropy_of(found.weights, found.weights.sum(3)[:, :1].round()))


@pytest.mark.parametrize("kind", ["plain", "gated", "latent", "learned bias", "latent moba"])
def test_the_layer_gives_the_same_results_while_it_is_recorded(kind):
    layer, hidden = make_layer(kind), torch.randn(2, 12, 32)
    want = layer(hidden)
    with megattn.record(layer, weights=True) as records:
        assert torch.equal(layer(hidden), want)
    assert all(x.grad is None for x in layer.parameters()) and not records[0].weights.triu(1).any()
    assert_same(records[0].entropy, entropy_of(records[0].weights, torch.ones(2, 1, 12)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_goes_on_unchanged_with_dropout_checkpoints_and_compilation(reentrant):
    def gradients():
        torch.manual_seed(1)
        return torch.autograd.grad(model(IDS)[1], model.wte.weight) if not reentrant else backward()

    def backward():
        model.zero_grad()
        model(IDS)[1].backward()
        return model.wte.weight.grad

    model = swapped(GPT(reentrant=reentrant, rate=0.3))
    want = gradients()
    model.compile(backend="eager")
    with megattn.record(model) as records:
        torch.testing.assert_close(gradients(), want)
    assert [(x.name, x.weights) for x in records] == [("h.0", None), ("h.1", None)]


def test_what_cannot_be_recorded_is_refused():
    model, long = GPT(), torch.zeros(1, 1, 4097, 8)
    with pytest.raises(ValueError, match="GPT made no call"), megattn.record(model):
        model(IDS)
    with pytest.raises(ValueError, match="at most 4096 keys"), megattn.record(model := Caller(), weights=True):
        model(long, long, long)


def test_a_picture_shows_each_heads_weights_with_its_tokens(tmp_path):
    weights = torch.rand(2, 3, 2, 3)
    figure = megattn.plot_weights(weights, ["a", "$\\b$", "c"], row=1)
    figure.savefig(tmp_path / "weights.png")
    assert [axes.images[0].get_array().tolist() for axes in figure.axes[:3]] == weights[1].tolist()
    assert [x.get_text() for x in figure.axes[0].get_yticklabels()] == ["$\\b$", "c"]
    with pytest.raises(ValueError, match="2 labels"):
        megattn.plot_weights(weights, "ab")
