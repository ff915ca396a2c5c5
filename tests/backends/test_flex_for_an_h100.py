"""The flex back end's Triton kernels, compiled for sm_90 with Inductor's and Triton's real compilers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parents[1] / "support"
SHARED_BYTES = 232_448


def shared_bytes(*cases):
    """A case is the dtype, the head size, the number of queries, the size of a group, whether it has gradients, and
    perhaps what its mask reads.
    """
    command = [sys.executable, SUPPORT / "absent_gpu.py", json.dumps(cases)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


def test_large_heads_and_tables_of_pairs_fit_the_shared_memory_in_both_passes():
    cases = [(dtype, size, 256, 1, True) for dtype, size in [("bfloat16", 192), ("bfloat16", 512), ("float32", 160)]]
    cases += [("bfloat16", 64, 256, 2, True, reads) for reads in ("selection", "table")]
    for case, kernels in zip(cases, shared_bytes(*cases), strict=True):  # float32 first finds each row's maximum
        assert len(kernels) == 2 + (case[0] == "float32") and 0 < max(kernels) <= SHARED_BYTES


@pytest.mark.stacks("torch-tpu")
def test_few_queries_in_a_large_group_compile_on_torch_2_13():
    for (kernel,) in shared_bytes(("bfloat16", 64, 100, 4, False), ("bfloat16", 64, 1, 4, False)):
        assert 0 < kernel <= SHARED_BYTES
