"""Two rows of the benchmark, held to docs/performance.md. An estimate is deterministic, so nothing is timed."""

import re
from pathlib import Path

import pytest

from megattn import bench
from megattn.estimator.kernel.report import MOST_BUNDLES

pytestmark = pytest.mark.libtpu


@pytest.mark.parametrize(("chip", "name"), [("v5e", "documents"), ("v6e", "gpt2")])
def test_the_estimate_is_at_most_5_percent_above_the_documented_one(chip, name, monkeypatch):
    monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)
    page = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    documented = float(re.search(rf"^\| {chip} \| {name} \|.* \| ([\d.]+) \|$", page, re.M)[1])  # on the xla stack
    report = bench.estimate(bench.WORKLOADS[name], chip)
    assert 0 < report.ms <= 1.05 * documented
    assert report.temp_bytes < 5e6
    assert max(kernel.bundles for _, kernel in report.kernels) <= MOST_BUNDLES
