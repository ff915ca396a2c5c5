"""Two rows of the benchmark, held to the recorded times of Tokamax. An estimate is deterministic, and times nothing."""

import pytest

from megattn import bench
from megattn.bench import peers
from megattn.estimator.kernel.report import MOST_BUNDLES


@pytest.mark.parametrize(("chip", "name"), [("v5e", "documents"), ("v6e", "gpt2")])
def test_the_estimate_beats_tokamax_within_the_limits_of_memory_and_code(chip, name, monkeypatch):
    monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)
    report = bench.estimate(bench.WORKLOADS[name], chip)
    assert 0 < report.ms <= peers.record("tokamax", chip, bench.WORKLOADS[name])["ms"] / 1.5
    assert report.temp_bytes < 5e6
    assert max(kernel.bundles for _, kernel in report.kernels) <= MOST_BUNDLES
