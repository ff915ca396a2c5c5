"""On a TPU VM, work that needs no chip must not start JAX's TPU back end. A back end that only counts stands in."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, jax.extend.backend, torch, megattn
from megattn.hardware import environment

started = []
jax.extend.backend.register_backend_factory("tpu", lambda: started.append(1), priority=300, fail_quietly=True)
environment.has_tpu = lambda: True

q = torch.randn(1, 1, 16, 8)
want = torch.nn.functional.scaled_dot_product_attention(q, q, q)
for _ in range(2):
    torch.testing.assert_close(megattn.attention(q, q, q, backend="pallas"), want)
assert not started, "the kernel took the chips"
jax.devices()
assert started, "the user's own JAX code is kept from the chips"
torch.testing.assert_close(megattn.attention(q, q, q, backend="pallas"), want)

from megattn.cli import check
from megattn.hardware import devices
from megattn.hardware.chips import find_slice

devices.prepare_xla = lambda *_, **__: print(os.environ.get("JAX_PLATFORMS"), flush=True) or os._exit(0)
check._prepare(find_slice("v6e-8"), {}, quick=False)
"""


@pytest.mark.stacks("xla", "torch-tpu")
def test_the_interpreter_and_check_leave_the_chips_alone():
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert result.stdout == "cpu\n", result.stderr[-4000:]
