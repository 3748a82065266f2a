import pytest

from benchmarks.held import faults
from benchmarks.held.rig import Rig


@pytest.mark.long
@pytest.mark.timeout(400)
def test_no_held_job_is_lost_or_stranded_when_anything_is_killed():
    with Rig() as rig:
        verdict = faults.run(rig, 6_000, seed=1, patience=150)
    assert (verdict.faults, verdict.lost, verdict.left_behind, verdict.out_of_order) == (5, 0, 0, 0)
