import multiprocessing
import os
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import pytest
from hypothesis import HealthCheck, settings

from megattn._offline_env import use_offline_tpu

use_offline_tpu()
os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="8", JAX_PLATFORMS="cpu")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _xla_before_autograd():
    """Autograd counts devices at its first backward pass, and torch_xla has none until it is started."""
    if "torch_xla" in sys.modules:
        sys.modules["torch_xla"].device()


def _enter_spmd(devices):
    os.environ["CPU_NUM_DEVICES"] = str(devices)
    import torch_xla.runtime

    torch_xla.runtime.use_spmd()


@pytest.fixture(scope="session")
def spmd():
    """`spmd(function, *args, devices=8)` runs in a process of its own, since SPMD mode cannot be switched off."""
    pools = {}

    def run(function, *args, devices=8, **kwargs):
        if devices not in pools:
            pools[devices] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter_spmd, (devices,))
        try:
            return pools[devices].submit(function, *args, **kwargs).result()
        except BrokenExecutor:
            del pools[devices]
            raise

    yield run
    for pool in pools.values():
        pool.shutdown()
