"""`masks.selected` on every back end, and on both of the paths that blockwise and pallas have for it."""

import operator
import os
import random

import oracle
import pytest
import stand_ins
import torch
from torch.utils.flop_counter import FlopCounterMode

import megattn
from megattn import masks
from megattn.backends.blockwise import gathered, passes

FIRST, LAST = map(int, os.environ.get("MEGATTN_SEEDS", "0:0").split(":"))


def seeds(count):
    return range(FIRST, LAST) or range(count)


@pytest.fixture
def gathering(monkeypatch):
    """Makes blockwise gather wherever it can, and lists the number of strips in each pass."""
    counts = []

    def divided(call):
        counts.append(len((work := gathered.divided(call)).strips))
        return work

    monkeypatch.setattr(gathered, "_dense_cost", lambda call: 1 << 62)
    monkeypatch.setattr(passes, "divided", divided)
    return counts


def random_case(seed, **fixed):
    case, rng = oracle.random_case(seed, **fixed), random.Random(-seed)
    joins = [operator.and_] * 4 + [operator.or_, lambda a, b: ~a & b, lambda a, b: (a | b) & ~b | (a & b)]
    return oracle.with_selection(
        case,
        block_size=rng.choice([1, 3, 8, 16, 32, 50, 64, 128, 200, 256]),
        count=rng.choice([1, 2, 3, 5]),
        query_block=rng.choice([1, 1, 1, 2, 7, 64, 1000]),
        join=rng.choice(joins),
        rows=rng.choice([1, None, None]),
        groups=rng.choice([1, None, None]),
        seed=seed,
    )


@pytest.mark.parametrize("seed", seeds(30))
@pytest.mark.parametrize("backend", ["reference", "blockwise"])
def test_random_cases(backend, seed):
    oracle.check(random_case(seed), backend=backend)


@pytest.mark.parametrize("seed", seeds(40))
def test_random_cases_gathered_by_blockwise(seed, gathering):
    case = random_case(seed)
    case.in_padding = float("nan")
    oracle.check(case, backend="blockwise")


@pytest.mark.parametrize("seed", seeds(8))
def test_random_cases_on_pallas(seed):
    case = random_case(seed)
    case.in_padding = float("nan")
    oracle.check(case, backend="pallas")


@pytest.mark.parametrize("seed", seeds(3))
def test_random_cases_on_flex(seed):
    with stand_ins.flex_as_on_cuda():
        oracle.check(random_case(seed), backend="flex")


@pytest.mark.parametrize("backend", ["reference", "blockwise", "pallas"])
def test_two_selections_dropout_and_an_offset(backend, gathering):
    """Dropout draws by position, so a mask_mod that says the same must give the same result."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, length, 8, requires_grad=True) for heads, length in ((4, 20), (2, 150), (2, 150)))
    first, second = torch.randint(-1, 11, (2, 2, 20, 3)), torch.randint(0, 3, (1, 1, 3, 1))
    keys, offsets = torch.arange(150), torch.tensor([100, 130])
    tables = [(first[..., None] == keys // 16).any(3), (second[:, :, torch.arange(20) // 7] == keys // 50)]
    for join in (lambda a, b: a, operator.or_, operator.and_):
        table = join(*tables) & (keys <= offsets[:, None, None, None] + torch.arange(20)[:, None])
        chosen = masks.causal() & join(masks.selected(first, 16), masks.selected(second, 50, 7))
        dense = masks.from_mod(lambda b, h, i, j: table[b, h // 2, i, j])  # noqa: B023
        results = []
        for options in ({"mask": chosen, "q_offset": offsets, "backend": backend}, {"mask": dense, "q_offset": 0}):
            torch.manual_seed(1)
            out = megattn.attention(q, k, v, dropout=0.3, **options)
            results.append([out, *torch.autograd.grad(out.sin().sum(), (q, k, v))])
        torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


def test_blockwise_scores_only_the_chosen_blocks_unless_that_is_slower():
    def products(mask):
        x = torch.zeros(1, 2, 4096, 16, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            megattn.attention(x, x[:, :1], x[:, :1], mask, backend="blockwise").sum().backward()
        return counter.get_total_flops()

    positions, causal = torch.arange(4096)[:, None], products(masks.window(4090))  # Plain causal would go to SDPA.
    earlier = torch.randint(4096, (1, 1, 4096, 600)) % (positions + 1)
    assert 0 < products(masks.causal() & masks.selected(earlier[..., :2] // 128, 128)) < 0.15 * causal
    assert 0.9 * causal < products(masks.causal() & masks.selected(earlier, 1)) < 1.2 * causal


def test_new_indices_compile_nothing():
    graphs, x = [], torch.randn(1, 2, 100, 8)

    def attend(x, indices):
        return megattn.attention(x, x, x, masks.causal() & masks.selected(indices, 16))

    compiled = torch.compile(attend, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for indices in torch.randint(7, (3, 1, 2, 100, 2)):
        torch.testing.assert_close(compiled(x, indices), attend(x, indices))
    assert len(graphs) == 1


INDICES = torch.zeros(2, 2, 10, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((INDICES.float(), 4), "must be a tensor of integers that fit int64, got float32"),
        ((INDICES.tolist(), 4), "must be a tensor of integers that fit int64, got list"),
        ((INDICES.numpy(), 4), "must be a torch tensor, got ndarray"),
        ((INDICES[0], 4), r"must have the shape \[batch or 1.*got \(2, 10, 3\)"),
        ((INDICES[..., :0], 4), "at least 1 index"),
        ((INDICES.repeat(1, 2, 1, 1), 4), r"shape \(2 or 1, 2 or 1, 10, K\).*got \(2, 4, 10, 3\)"),
        ((INDICES, 4, 3), r"shape \(2 or 1, 2 or 1, 4, K\) for .* 10 queries in blocks of 3"),
        ((INDICES, 0), "block_size must be"),
        ((INDICES, 4, 1.5), "query_block must be"),
        ((INDICES.to("meta"), 4), "indices are on meta but q is on cpu"),
    ],
)
def test_bad_input(arguments, message):
    x = torch.zeros(2, 4, 10, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        megattn.attention(x, x[:, :2], x[:, :2], masks.selected(*arguments))
