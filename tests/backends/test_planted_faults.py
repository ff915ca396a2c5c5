"""The seeded random cases can fail: each of these faults, planted in a back end, is caught."""

import oracle
import pytest

from megattn import cache_clear
from megattn.backends.blockwise import passes
from megattn.backends.blockwise import plan as blockwise_plan
from megattn.backends.pallas.bridges import traced
from megattn.core.schedule import schedule
from megattn.masks.bands import Window
from megattn.pallas.kernel.scores import TileScores
from megattn.pallas.plan import tables as pallas_plan


def window_off_by_one(patch):
    patch(Window, "_range", lambda self, position: (position - self.left + 1, position + self.right))


def dropped_tile(patch):
    def without_the_last(*arguments):
        tables = schedule(*arguments)
        runs = tables.runs.copy()
        runs[-1:, 1] -= 1
        return tables._replace(runs=runs)

    for plan in (blockwise_plan, pallas_plan):
        patch(plan, "schedule", without_the_last)


def no_softcap_derivative(patch):
    logits = TileScores.logits
    patch(TileScores, "logits", lambda *args, **kwargs: logits(*args, **kwargs)._replace(slope=None))
    patch(passes, "through_softcap", lambda d_scores, block: d_scores)


@pytest.fixture
def no_cached_plans():
    cache_clear(), traced.cache_clear()
    yield
    cache_clear(), traced.cache_clear()


@pytest.mark.parametrize("plant", [window_off_by_one, dropped_tile, no_softcap_derivative])
def test_the_random_cases_catch(plant, monkeypatch, no_cached_plans):
    def fails(seed, backend):
        try:
            oracle.check(oracle.random_case(seed), backend=backend)
        except AssertionError:
            return True
        return False

    plant(monkeypatch.setattr)
    suspects = (seed for seed in range(40) if fails(seed, "blockwise"))
    assert any(fails(seed, "pallas") for seed in suspects)
