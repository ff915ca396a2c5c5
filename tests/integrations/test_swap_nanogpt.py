"""Models in the style of nanoGPT and minGPT, and classes that the user describes."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nano_models import GPT, IDS, CausalSelfAttention
from tiny_models import assert_same, differ, swapped
from torch import nn

import megattn
from megattn import masks

TOKENS = torch.randint(32, (2, 12), generator=torch.Generator().manual_seed(0))


def results(model, *calls):
    model.zero_grad()
    outputs = [model(TOKENS, **call) for call in calls or [{}]]
    sum(loss for _, loss in outputs).backward()
    return {"out": outputs[0][0].detach()} | {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("layers", [None, [1]])
def test_a_swap_changes_nothing_and_can_be_undone(flash, layers):
    stock = GPT(flash=flash)
    generator = torch.get_rng_state()
    model = swapped(stock, layers, check=TOKENS)
    assert torch.equal(torch.get_rng_state(), generator)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert_same(results(model), results(stock))
    assert differ(megattn.swap_attention(model, layers, mask=masks.window(1))(TOKENS)[0], stock(TOKENS)[0])
    megattn.swap.restore(model)
    assert [sorted(vars(module)) for module in model.modules()] == [sorted(vars(module)) for module in stock.modules()]
    assert torch.equal(model(TOKENS)[0], stock(TOKENS)[0])


@pytest.mark.parametrize("flash", [False, True])
def test_the_modules_own_dropout_applies(flash):
    model, want = swapped(GPT(flash=flash, rate=0.5)), GPT()(TOKENS)[0]
    assert differ(model(TOKENS)[0], want)
    assert_same(model.eval()(TOKENS)[0], want)


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
        lambda model: megattn.swap_attention(torch.compile(megattn.swap.restore(model), backend="eager")),
    ],
    ids=["itself", "copy", "pickle", "compiled", "compiled first"],
)
def test_segment_ids_reach_the_layers_and_last_for_one_call(duplicate):
    stock = GPT()
    model = duplicate(swapped(stock))
    assert_same(model(TOKENS, segment_ids=IDS)[0], torch.cat([stock(x)[0] for x in TOKENS.split([5, 7], 1)], 1))
    assert_same(model(TOKENS)[0], stock(TOKENS)[0])


class Positioned(GPT):
    """Adds absolute positions as nanoGPT does, or from a plain parameter as early minGPT does."""

    def __init__(self, table=True):
        super().__init__()
        self.wpe = nn.Embedding(12, 16) if table else nn.Parameter(torch.randn(12, 16))

    def forward(self, idx):
        index = torch.arange(idx.shape[1])
        x = self.wte(idx) + (self.wpe(index) if callable(self.wpe) else self.wpe[index])
        for layer in self.h:
            x = x + layer(x)
        return x, x.sin().mean()


def test_learned_positions_restart_with_each_document():
    stock, ids = Positioned(), torch.tensor([[0] * 5 + [1] * 7, [4] * 9 + [2] * 3])
    model = swapped(stock)
    got = model(TOKENS, segment_ids=ids)[0]
    for row, sizes in enumerate(([5, 7], [9, 3])):
        assert_same(got[row], torch.cat([stock(x[None])[0][0] for x in TOKENS[row].split(sizes)]))
    assert_same(model(TOKENS)[0], stock(TOKENS)[0])
    assert not megattn.swap.restore(model).wpe._forward_pre_hooks


@torch._dynamo.config.patch(automatic_dynamic_shapes=True)  # importing torch_xla turns this off
def test_torch_compile_restarts_positions_in_two_graphs_for_all_lengths():
    torch.compiler.reset()
    stock, graphs = Positioned(), []
    model = torch.compile(swapped(stock), backend=lambda graph, _: graphs.append(1) or graph, fullgraph=True)
    for length in (6, 7, 9, 12):
        tokens, ids = TOKENS[:, :length].clone(), (torch.arange(length) // 4).repeat(2, 1)
        assert_same(model(tokens, segment_ids=ids)[0], torch.cat([stock(x)[0] for x in tokens.split(4, 1)], 1))
    assert len(graphs) <= 2


def test_documents_that_cannot_be_parted_are_refused():
    convolved = GPT()
    convolved.wte = nn.Sequential(convolved.wte, nn.Conv1d(12, 12, 3, padding=1))
    for stock, words in (
        (Positioned(table=False), r"\(Positioned\) counts positions"),
        (convolved, r"wte\.1 \(Conv1d\) carries"),
    ):
        with pytest.raises(ValueError, match=words):
            swapped(stock)(TOKENS, segment_ids=IDS)
        assert_same(swapped(stock)(TOKENS, segment_ids=IDS * 0)[0], stock(TOKENS)[0])


class Mixer(nn.Module):
    """Neither its name nor its parts show that it mixes tokens, and it starts out doing nothing."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(16))

    def forward(self, x):
        return x.cumsum(1) * self.gain


@pytest.mark.parametrize("place", [0, 2])
def test_any_part_that_mixes_tokens_is_found_by_trying_it(place):
    stock = GPT()
    stock.h.insert(place, Mixer())
    with pytest.raises(ValueError, match=rf"h\.{place} \(Mixer\) carries state"):
        swapped(stock)(TOKENS, segment_ids=IDS)


def test_a_table_of_positions_is_found_whatever_it_is_called():
    class Renamed(GPT):
        def forward(self, idx):
            return self.h[0](self.wte(idx) + self.clock(torch.arange(idx.shape[1]) + 2)) + self.h[1](self.wte(idx))

    stock = Renamed()
    stock.clock = nn.Embedding(14, 16)
    assert_same(swapped(stock)(TOKENS, segment_ids=IDS), torch.cat([stock(x) for x in TOKENS.split([5, 7], 1)], 1))


def test_a_copy_uses_its_own_weights():
    model = swapped(GPT())
    twin, want = copy.deepcopy(model), model(TOKENS)[0]
    nn.init.zeros_(model.h[0].c_attn.weight)
    assert torch.equal(twin(TOKENS)[0], want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_each_call_with_its_own_ids(reentrant):
    calls = [{"segment_ids": IDS}, {}, {"segment_ids": IDS.flip(1)}]
    model = swapped(GPT(reentrant=reentrant))
    assert_same(results(model, *calls), results(swapped(GPT()), *calls))
    assert_same(model.forward(TOKENS)[0], GPT()(TOKENS)[0])  # this call passes no hook, so it would find stale ids


def test_checkpointed_layers_that_torch_compile_leaves_out_still_get_the_ids():
    torch.compiler.reset()
    model = swapped(GPT(reentrant=False))
    for layer in model.h:
        layer.c_attn.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    model.compile(backend="eager")
    for call in ({"segment_ids": IDS}, {}, {"segment_ids": IDS.flip(1)}):
        assert_same(results(model, call), results(swapped(GPT()), call))
    calls = [{"segment_ids": IDS}, {}, {"segment_ids": IDS.flip(1)}]
    assert_same(results(model, *calls), results(swapped(GPT()), *calls))


def test_a_call_sees_no_ids_of_another_thread_or_of_an_interrupted_call():
    model, plain, meanwhile = swapped(GPT()), GPT()(TOKENS)[0], []
    packed = model(TOKENS, segment_ids=IDS)[0]

    def call_from_another_thread(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            meanwhile.append(pool.submit(model, TOKENS).result()[0])

    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    hook = model.h[1].register_forward_pre_hook(call_from_another_thread)
    assert_same(model(TOKENS, segment_ids=IDS)[0], packed)
    assert_same(meanwhile[0], plain)
    hook = model.h[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(TOKENS, segment_ids=IDS)
    assert_same(model(TOKENS)[0], plain)


def test_what_a_call_cannot_honour_is_refused():
    with pytest.raises(ValueError, match=r"segment_ids would not reach h\.1"):
        swapped(GPT(), [0])(TOKENS, segment_ids=IDS)
    model = swapped(GPT())
    megattn.swap.restore(model.h)
    with pytest.raises(ValueError, match="segment_ids would not reach"):
        model(TOKENS, segment_ids=IDS)
    with pytest.raises(ValueError, match=r"segment_ids must have shape \(2, 12\)"):
        swapped(GPT())(TOKENS, segment_ids=IDS[:, :5])
    with pytest.raises(TypeError, match=r"takes only its input, got \['mask'\]"):
        swapped(GPT(flash=False)).h[0](torch.zeros(1, 2, 16), mask=torch.ones(2, 2))


class ByHand(CausalSelfAttention):
    scale = 8**-0.5

    def __init__(self):
        super().__init__()
        self.flash = False

    def mix(self, q, k, v):
        hidden = torch.ones(q.shape[2], q.shape[2]).tril().triu(-self.span(q.shape[2])) == 0
        return (q @ k.mT * self.scale).masked_fill(hidden, -torch.inf).softmax(3) @ v

    def span(self, length):
        return length


class Unscaled(ByHand):
    scale = 1.0


class Windowed(ByHand):
    def span(self, length):
        return 300


class Normed(ByHand):
    def __init__(self):
        super().__init__()
        self.q_norm = nn.LayerNorm(8)


@pytest.mark.parametrize(
    ("attention", "words"),
    [(Unscaled, "computes more than"), (Windowed, "computes more than"), (Normed, "also q_norm")],
)
def test_a_look_alike_is_refused_even_while_its_output_weights_are_zero(attention, words):
    model = GPT(attention)
    nn.init.zeros_(model.h[0].c_proj.weight)
    with pytest.raises(ValueError, match=rf"h\.0 has c_attn and c_proj, but.*{words}.*register\({attention.__name__}"):
        megattn.swap_attention(model)
    assert not any(layer.swapped for layer in megattn.swap.report(model).layers)


class LateWindow(ByHand):
    def span(self, length):
        return 1500


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pattern_that_shows_only_on_long_inputs_is_refused_when_one_comes(compiled):
    torch.compiler.reset()
    model = swapped(GPT(LateWindow))
    run = torch.compile(model, backend="eager") if compiled else model
    assert_same(run(TOKENS)[0], GPT()(TOKENS)[0])
    with pytest.raises(ValueError, match="a LateWindow cannot be swapped: it computes more than causal"):
        run(torch.zeros(1, 2000, dtype=torch.long))


def test_a_model_on_the_meta_device_can_be_swapped():
    with torch.device("meta"):
        model = megattn.swap_attention(GPT(flash=False))
    stock = GPT(flash=False)
    model.load_state_dict(stock.state_dict(), assign=True)
    assert_same(model(TOKENS)[0], stock(TOKENS)[0])


class OneHeadAttention(nn.Module):
    def forward(self, x):
        return (x @ x.roll(1, -1).mT * 0.05 + torch.full(x.shape[1:2] * 2, -torch.inf).triu(1)).softmax(2) @ x


def test_teaching_the_swap_a_class(monkeypatch):
    def forward(module, attend, x, scale=0.05):
        return attend(x[:, None], x.roll(1, -1)[:, None], x[:, None], masks.causal(), scale=scale)[:, 0]

    monkeypatch.setattr("megattn.swap.registered._registered", {})
    stock = GPT(OneHeadAttention)
    with pytest.raises(ValueError, match=r"h\.0 is a OneHeadAttention.*register"):
        swapped(stock)
    megattn.swap.register(OneHeadAttention, lambda *args: forward(*args, scale=1.0))
    with pytest.raises(ValueError, match="the swap changes the outputs"):
        swapped(stock, check=TOKENS)
    megattn.swap.register(OneHeadAttention, forward)
    model = swapped(stock, check=TOKENS)
    assert_same(results(model), results(stock))
    assert_same(model(TOKENS, segment_ids=IDS)[0][:, 5:], stock(TOKENS[:, 5:])[0])
