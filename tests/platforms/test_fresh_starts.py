from types import SimpleNamespace

import pytest

from elastic_agent.platforms.slurm.fresh_starts import FreshStarts


@pytest.mark.parametrize(
    ("began_at_step_0", "counts"),
    [
        ([False, True, True], [0, 1, 2]),
        ([False, True, False, True], [0, 1, 0, 1]),
        ([False, False, False], [0, 0, 0]),
    ],
)
def test_only_starts_from_step_0_in_a_row_count(tmp_path, began_at_step_0, counts):
    for requeues, (began, count) in enumerate(zip(began_at_step_0, counts, strict=True)):
        step = SimpleNamespace(folder=str(tmp_path), job="7", requeues=requeues)
        for _ in ("the arbiter", "a standby"):
            assert FreshStarts(step).count_at_time_limit(began_at_step_0=began) == count


def test_a_start_from_step_0_after_any_other_requeue_does_not_count(tmp_path):
    step = SimpleNamespace(folder=str(tmp_path), job="7", requeues=3)
    assert FreshStarts(step).count_at_time_limit(began_at_step_0=True) == 0
