"""The semantics that every back end shares, held against the float64 oracle."""

import oracle
import pytest


@pytest.fixture(params=["reference", "blockwise", "pallas"])
def backend(request):
    return request.param


@pytest.mark.parametrize("seed", range(40))
def test_random_cases(backend, seed):
    oracle.check(oracle.random_case(seed), backend=backend)
