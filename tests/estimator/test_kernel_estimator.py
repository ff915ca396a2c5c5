"""The estimator, against arithmetic: on schedules written by hand, and on kernels whose cost is known."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from megattn.estimator import kernel as offline
from megattn.estimator.hlo import Program
from megattn.estimator.kernel import hlo, schedule
from megattn.hardware.chips import CoreRates

CHIP = CoreRates(hz=1e9, hbm=32e9, mxu=0.5, valu=4, store=1, eup=1, dma_latency=100e-9)  # a granule a cycle


def run(*bundles, operands=()):
    text = "\n".join(f"{address:#x} : {{ {bundle} }}" for address, bundle in enumerate(bundles))
    return schedule.run(text, operands, ["{0}"] * len(operands), CHIP)


@pytest.mark.parametrize(("limit", "trips"), [(1, 1), (7, 7), (-3, 1)])
def test_a_loop_runs_as_often_as_its_operand_says(limit, trips):
    kernel = run(
        "%s1_s0 = inlined_call_operand.<no memory space> [index: 0, kind: input]",
        "%s2_s1 = sadd.s32 1, %s2_s1 ;; %v1_v0 = vmatmul.bf16 %v1_v0",
        "%p3_p0 = scmp.lt.s32.totalorder %s2_s1, %s1_s0",
        "%4 = sbr.rel (%p3_p0) target bundleno = 1",
        *[""] * 4,
        "%v5_v1 = vadd.f32 %v1_v0, %v1_v0",
        operands=[np.array([limit], np.int32)],
    )
    assert kernel.issue_cycles == 1 + 7 * trips + 1 and kernel.seconds == kernel.issue_cycles / 1e9
    assert kernel.blocks[1].visits == trips and kernel.blocks[1].load(CHIP)["mxu"] == 4 / 7


@pytest.mark.parametrize(("kind", "trips"), [("kDiv", 7), ("kRem", 5)])
def test_a_loop_can_count_to_a_quotient_or_a_remainder(kind, trips):
    kernel = run(
        f"%10 = sdivrem.u32 47, 6 /* {kind} */",
        "%s1_s0 = spop.drf %10",
        "%s2_s1 = sadd.s32 1, %s2_s1",
        "%p3_p0 = scmp.lt.s32.totalorder %s2_s1, %s1_s0",
        "%4 = sbr.rel (%p3_p0) target bundleno = 2",
        *[""] * 4,
    )
    assert (kernel.blocks[1].visits, kernel.bundles) == (trips, 9)
    with pytest.raises(ValueError, match="cannot read the division"):
        run("%10 = sdivrem.s32 47, 6")


def dma(granules, semaphore):
    return f"%1 = dma.hbm_to_vmem [thread:$0] 0, {granules}, 0, [#allocation{semaphore}]"


def wait(granules, semaphore):
    return f"%2 = dma.done.wait [#allocation{semaphore}], {granules}"


def test_dmas_share_one_queue_and_overlap_with_work():
    kernel = run(dma(500, 1), dma(300, 2), *[""] * 200, wait(300, 2), wait(500, 1))
    assert kernel.dma_bytes == 800 * 32
    assert kernel.issue_cycles + kernel.stall_cycles == pytest.approx(100 + 800 + 2)
    assert run(dma(50, 1), *[""] * 200, wait(50, 1)).stall_cycles == 0


@pytest.mark.parametrize("bundles", [[dma(8, 1)], [wait(8, 1)], [dma(8, 1), wait(16, 1)]])
def test_unmatched_dmas_raise(bundles):
    with pytest.raises(RuntimeError, match="the interpretation went wrong"):
        run(*bundles)


def test_words_follow_the_tiling():
    assert hlo.words(np.arange(1, 7, dtype=np.int32).reshape(2, 3), "{1,0:T(2,2)S(6)}") == [1, 2, 4, 5, 3, 0, 6, 0]


HLO = """
ENTRY %main {
  %a = bf16[8,128]{1,0} parameter(0)
  %b = f32[8,128]{1,0} fusion(%a), kind=kLoop
  %c = f32[8,128]{1,0:S(1)} copy(%b)
  %d = f32[8,128]{1,0} custom-call(%c), custom_call_target="tpu_custom_call"
}"""


def test_xla_ops_cost_their_hbm_traffic():
    assert hlo.traffic(Program(HLO)) == (2 + 4 + 4) * 8 * 128
    assert hlo.kernel_layouts(Program(HLO)) == {"d": ["{1,0:S(1)}"]}


@pytest.mark.parametrize("op", ["f32[8]{0} while(%a)", "f32[2048,2048]{1,0} convolution(%a, %a)"])
def test_ops_that_traffic_does_not_measure_are_refused(op):
    with pytest.raises(ValueError, match="cannot be estimated"):
        hlo.traffic(Program(HLO.replace("\n}", f"\n  %e = {op}\n}}")))


def test_an_unknown_chip_is_refused():
    with pytest.raises(ValueError, match=r"'v4'.*v5e, v6e"):
        offline.estimate("v4", abs)


def test_importing_has_no_side_effects():
    code = (
        "import os, sys; before = dict(os.environ); import megattn.estimator.kernel, megattn.cli.bench; "
        "assert os.environ == before and not {'jax', 'torch', 'libtpu'} & set(sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if "TPU" not in name and "JAX" not in name}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.fixture(scope="module")
def compiled():
    """In a new process, because libtpu may have been loaded here without the dump flags."""
    script = Path(__file__).with_name("estimated_kernels.py")
    environment = os.environ | {"PYTHONPATH": str(script.parents[1] / "support")}
    return json.loads(
        subprocess.run([sys.executable, script], stdout=subprocess.PIPE, env=environment, check=True).stdout
    )


@pytest.mark.libtpu
def test_a_copy_runs_at_hbm_speed(compiled):
    moved = 2 * 32768 * 1024 * 4
    assert compiled["copy"]["bytes"] == moved
    assert 1 <= compiled["copy"]["ms"] / (1e3 * moved / 0.82e12) < 1.1


@pytest.mark.libtpu
def test_matmuls_run_near_the_rated_speed_and_follow_a_prefetched_count(compiled):
    each = (compiled["30 matmuls"]["ms"] - compiled["10 matmuls"]["ms"]) / 20
    assert 1 <= each / (1e3 * 2 * 512**3 / 197e12) < 1.3


@pytest.mark.libtpu
def test_what_steers_a_kernel_must_be_known(compiled):
    assert "its value is needed" in compiled["unknown count"]


def test_an_unused_operand_does_not_overwrite_a_register_that_its_bundle_sets():
    from megattn.estimator.kernel import RATES

    text = """
     0   :  { %s1_s8 = smov 7  ;;  %s2_s8 = inlined_call_operand.vmem [shape: f32[8], index: 0, kind: input] }
   0x1   :  { %3 = dma.hbm_to_vmem %s4_s0, %s1_s8, %s4_s0, [#allocation1] }
   0x2   :  { %5 = dma.done.wait [#allocation1], 7 }
    """
    assert schedule.run(text, [None], [""], RATES["v6e"]).dma_bytes == 7 * RATES["v6e"].dma_unit
