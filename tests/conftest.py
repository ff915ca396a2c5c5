import multiprocessing
import os
import runpy
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from megattn.common.imports import installed
from megattn.hardware.environment import use_offline_tpu

pytest_plugins = ["training_fixtures"]
STACKS = ("xla", "call-jax", "torch-tpu")

_STARTUP = Path(__file__).parent / "support/startup"
runpy.run_path(str(_STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_STARTUP)]))
use_offline_tpu()
os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="8", JAX_PLATFORMS="cpu")
# Compiling interpreted kernels for the CPU takes most of the suite's time. The TPU compiler does not read these flags.
_QUICK = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes --xla_cpu_parallel_codegen_split_count=1"
)
os.environ.setdefault("XLA_FLAGS", _QUICK + (" --xla_cpu_use_fusion_emitters=false" if installed("torch_xla") else ""))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stack", choices=STACKS, default="xla", help="the extra that this environment holds")
    parser.addoption("--device", choices=("cuda", "mps"), help="also run the conformance suite on this device")


def pytest_configure(config):
    config.addinivalue_line("markers", "stacks(*names): runs only where --stack is one of these")
    config.addinivalue_line("markers", "libtpu: needs libtpu, as the TPU compiler or for TorchTPU")


def pytest_collection_modifyitems(config, items):
    """A test for another stack is deselected by its marker, so that a skip always means something is missing."""

    def is_wanted(item):
        named = [set(marker.args) for marker in item.iter_markers("stacks")]
        if not set(STACKS).intersection(*named):
            raise pytest.UsageError(f"{item.nodeid} would run on no stack: name some of {STACKS}")
        return all(config.getoption("stack") in stacks for stacks in named)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("libtpu") and not installed("libtpu"):
        pytest.skip("libtpu is not installed")


@pytest.fixture(scope="session", autouse=True)
def _xla_before_autograd():
    """Autograd counts devices at its first backward pass, and torch_xla has none until it is started."""
    if "torch_xla" in sys.modules:
        sys.modules["torch_xla"].device()


@pytest.fixture(scope="session", autouse=True)
def _own_token_cache(tmp_path_factory):
    os.environ["MEGATTN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seeded():
    """No test's numbers depend on the tests that ran before it."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)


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
