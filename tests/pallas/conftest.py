import jax
import pytest

from megattn.pallas.kernel import launch
from megattn.pallas.plan import kernel_config


@pytest.fixture
def layouts(monkeypatch):
    """The layouts that were chosen. Those that `layouts.wanted` rejects are passed over, as if VMEM were too small."""

    class Chosen(list):
        wanted = staticmethod(lambda layout: True)

    chosen, candidates = Chosen(), kernel_config._candidates
    monkeypatch.setattr(kernel_config, "_candidates", lambda *x: filter(chosen.wanted, candidates(*x)))
    monkeypatch.setattr(launch, "choose", lambda *x: chosen.append(kernel_config.choose(*x)) or chosen[-1])
    yield chosen
    jax.clear_caches()
