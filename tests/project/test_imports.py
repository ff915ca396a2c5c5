"""Importing megattn loads no more than it must, and changes nothing in the process."""

import os
import subprocess
import sys

import pytest

# A machine's own variables, without those that conftest sets. JAX stays on the CPU, so that libtpu is never loaded.
PLAIN = {name: value for name, value in os.environ.items() if "TPU" not in name}


def run(program):
    done = subprocess.run([sys.executable, "-c", program], env=PLAIN, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import megattn, megattn.masks; megattn.masks.causal().to_dense(4)", "torch jax torch_xla transformers"),
        ("import megattn.pallas", "torch torch_xla"),
        ("import megattn.cli.bench", "torch jax omegaconf"),
        ("from megattn import SparseSelfAttention", "jax torch_xla transformers matplotlib"),
    ],
)
def test_what_an_import_leaves_unloaded(statement, absent):
    loaded = run(f"import sys; {statement}; print(*sys.modules)").split()
    assert "megattn" in loaded and not set(absent.split()) & set(loaded)


def test_neither_importing_nor_a_call_leaves_a_trace_in_the_process():
    run("""
import os, sys, jax, torch, torch._dynamo, matplotlib.figure
from jax._src import xla_bridge
jax.devices()

def state():
    finders = [each for each in sys.meta_path if type(each).__module__.startswith("megattn.common")]
    return dict(os.environ), set(xla_bridge.FORCE_FORWARD_COMPAT_LOWERING_PLATFORMS), dict(jax.config.values), finders

import jax.experimental.pallas.tpu
before = state()
import megattn, megattn.pallas, megattn.swap, megattn.plot, megattn.bench, megattn.cli, megattn.estimator.kernel
assert state()[:3] == before[:3] and len(state()[3]) == 1  # the finder that waits for transformers
x = torch.ones(1, 1, 8, 8)
megattn.attention(x, x, x, backend="pallas")
megattn.pallas.attention(*[x.numpy()] * 3)
assert state()[:3] == before[:3]
import transformers.modeling_utils
assert "megattn" in transformers.AttentionInterface()
assert {finder.name for finder in state()[3]} == {"transformers.trainer", "peft.peft_model"}
""")


def test_libtpu_would_find_the_offline_variables_whenever_a_call_starts_jax():
    assert run("""
import os, jax.extend.backend, torch, megattn, megattn.pallas
from jax._src import xla_bridge
start, seen = xla_bridge._init_backend, []
xla_bridge._init_backend = lambda name: seen.append(os.environ.get("TPU_SKIP_MDS_QUERY")) or start(name)
x = torch.ones(1, 1, 8, 8)
megattn.attention(x, x, x, backend="pallas")
jax.extend.backend.clear_backends()
megattn.pallas.attention(*[x.numpy()] * 3)
print(*seen)
""").split() == ["1", "1"]
