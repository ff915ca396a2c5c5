"""`masks.selected` on every back end, and on both of the paths that blockwise and pallas have for it."""

import operator
import os
import random

import oracle
import pytest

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
    oracle.check(random_case(seed, stats=False, sinks=None), backend="flex")
