"""The estimate from Mosaic's layout passes, on small kernels whose cost follows from the chip's data sheet."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from small_kernels import copy, matmuls

from megattn.estimator.kernel import mosaic, total
from megattn.estimator.kernel.operands import Trace

DATA_SHEET = {"v5e": (197e12, 0.82e12, 1.5e9), "v6e": (918e12, 1.64e12, 1.75e9)}
SQUARE = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)


@pytest.fixture(autouse=True)
def without_libtpu(monkeypatch):
    monkeypatch.setattr(total, "installed", lambda name: False)


def elementwise(function, rows=1024):
    def kernel(x, out):
        out[...] = function(x[...])

    x = jax.ShapeDtypeStruct((rows, 128), jnp.float32)
    return pl.pallas_call(kernel, jax.eval_shape(function, x)), x


@pytest.mark.parametrize("chip", DATA_SHEET)
def test_a_copy_runs_at_hbm_speed(chip):
    report, moved = total.estimate(chip, copy, jax.ShapeDtypeStruct((32768, 1024), jnp.float32)), 2 * 32768 * 1024 * 4
    assert report.kernels[0][1].dma_bytes == moved and report.method == "layout" and "layout passes" in str(report)
    assert 1 <= report.ms / (1e3 * moved / DATA_SHEET[chip][1]) < 1.1


@pytest.mark.parametrize("chip", DATA_SHEET)
def test_matmuls_run_near_the_rated_speed_and_follow_a_prefetched_count(chip):
    ten, thirty = (total.estimate(chip, matmuls, np.int32([0, n]), SQUARE).ms for n in (5, 15))
    peak, _, hz = DATA_SHEET[chip]
    assert 0 < ((thirty - ten) / 20e3 - 2 * 512**3 / peak) * hz < 512  # It takes cycles to fill and to drain the units.


def test_the_work_before_a_kernels_first_branch_counts():
    """One register of tanh issues in a cycle."""
    few, many = (total.estimate("v6e", *elementwise(jnp.tanh, n)).kernels[0][1].issue_cycles for n in (1024, 9216))
    assert 1024 <= many - few < 1200


def test_copies_that_a_kernel_starts_itself_overlap_its_work():
    def fetching(steps):
        def kernel(far, out, near, semaphores):
            transfer = pltpu.make_async_copy(far, near, semaphores.at[1])
            transfer.start()
            pl.loop(0, steps)(lambda _: out.__setitem__(..., jnp.tanh(out[...])))
            transfer.wait()

        scratch = [pltpu.VMEM((8192, 128), jnp.float32), pltpu.SemaphoreType.DMA((2,))]
        specs = {"in_specs": [pl.BlockSpec(memory_space=pl.ANY)], "scratch_shapes": scratch}
        call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), jnp.float32), **specs)
        return total.estimate("v5e", call, jax.ShapeDtypeStruct((8192, 128), jnp.float32)).kernels[0][1]

    (short, longer, long), transfer = map(fetching, (2, 100, 1000)), 8192 * 128 * 4 / 0.82e12
    assert transfer < short.seconds == pytest.approx(longer.seconds) and long.seconds > 2 * transfer
    assert long.stall_cycles < short.stall_cycles / 5


def test_an_operation_without_a_price_is_an_error():
    with pytest.raises(ValueError, match=r"no price for Mosaic's math\.sin"):
        total.estimate("v5e", *elementwise(jnp.sin))


def test_what_steers_a_kernel_must_be_known():
    with pytest.raises(ValueError, match="its value is needed"):
        total.estimate("v5e", matmuls, jax.ShapeDtypeStruct((2,), jnp.int32), SQUARE)


def test_it_names_what_is_missing(monkeypatch):
    with pytest.raises(ValueError, match=r"only it has a model of tpu7x.*libtpu"):
        total.estimate("tpu7x", abs, SQUARE)
    monkeypatch.setattr(mosaic, "has_passes", lambda: False)
    with pytest.raises(ValueError, match="this jaxlib lacks Mosaic's layout passes"):
        total.estimate("v6e", abs, SQUARE)


def test_xla_fuses_what_lies_between_two_kernels_and_a_scan_runs_each_of_its_own():
    x, size = jax.ShapeDtypeStruct((3, 256, 1024), jnp.float32), 256 * 1024 * 4
    between = Trace(lambda x: copy(jnp.tanh(copy(x.reshape(-1, 1024))) * x.reshape(-1, 1024)), [x])
    assert (between.traffic, between.temporary) == (3 * 3 * size, 2 * 3 * size)
    assert len(Trace(lambda x: jax.lax.map(copy, x), [x]).kernels) == 3
    with pytest.raises(ValueError, match="control flow"):
        Trace(lambda x: jax.lax.cond(x.sum() > 0, copy, abs, x[0]), [x])
