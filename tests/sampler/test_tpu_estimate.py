"""The estimate's replay, on a schedule small enough to count by eye."""

import os
import subprocess
import sys
from collections import deque
from pathlib import Path

import pytest

from scripts.tpu_estimate import decisions, replay, schedule

# A static loop of three trips that each read 64 bytes, then a region that a tagged comparison guards.
KERNEL = """
     0   :  { %s1_s0 = smov 0 }
   0x1 LB: > { %s2_s0 = sadd.s32 1, %s1_s0 } /* Start region 1 */
   0x2   : > { %p3_p0 = scmp.ge.s32.totalorder %s2_s0, 3 }
   0x3   : > { %4 = sbr.rel (!%p3_p0) target = $region1 }
   0x4   : > { %5 = dma.hbm_to_vmem /*hbm=*/%s9_s9, /*size_in_granules=*/2, /*vmem=*/%s8_s8, [#allocation1] }
   0x5   : > {}
   0x6   : > {}
   0x7   : > {}
   0x8   :  { %p6_p1 = scmp.gt.f32.partialorder %s7_s7, 0.25 }
   0x9   :  { %7 = sbr.rel (!%p6_p1) target = $region2 }
   0xa   :  {}
   0xb   :  {}
   0xc   :  {}
   0xd   :  {}
   0xe   :  { %v8_v0 = vmov 0 }
   0xf   :  { %v9_v1 = vmov 0 }
  0x10 PF:  {} /* Start/End empty region 2 */
"""
TOP_LEVEL = """
     0   :  { %1 = inlined_call /* %kernel = custom-call() */ }
   0x1   :  { %2 = inlined_call /* %kernel = custom-call() */ }
"""
SCHEDULE = {schedule.TOP_LEVEL: schedule.parse_kernel(TOP_LEVEL), "kernel": schedule.parse_kernel(KERNEL)}
WITHOUT_REGIONS = 2 + 2 * (1 + 3 * 7 + 6 + 1)


def recorded(*outcomes):
    return {decisions.tag_of_fraction(0.25): deque(outcomes)}


@pytest.mark.parametrize("outcomes", [(False, False), (False, True), (True, True)])
def test_a_region_counts_as_often_as_it_was_taken(outcomes):
    cost = replay.replay(SCHEDULE, recorded(*outcomes))
    assert cost.bundles == WITHOUT_REGIONS + 2 * sum(outcomes)
    assert cost.hbm_bytes.total() == 2 * 3 * 64
    assert cost.microseconds("v5e") == pytest.approx(cost.bundles / 1500)


def test_without_a_record_every_region_is_taken():
    assert replay.replay(SCHEDULE, None).bundles == WITHOUT_REGIONS + 4


@pytest.mark.parametrize("outcomes", [(True,), (True, True, True)])
def test_a_record_that_does_not_fit_the_schedule_is_refused(outcomes):
    with pytest.raises(RuntimeError, match="decisions than the interpreted"):
        replay.replay(SCHEDULE, recorded(*outcomes))


def test_importing_the_estimate_leaves_the_other_tests_their_gpu():
    code = "import jax, scripts.tpu_estimate.__main__; assert jax.config.jax_platforms == 'cuda,cpu'"
    environment = os.environ | {"JAX_PLATFORMS": "cuda,cpu"}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], check=True)
