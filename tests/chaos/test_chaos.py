import subprocess
import sys

import pytest

from tests.support.cluster import ROOT


@pytest.mark.long
@pytest.mark.timeout(500)
@pytest.mark.parametrize("flags", ["--seed 5 --faults 10", "--bad-nodes"])
def test_a_short_storm(flags):
    line = [sys.executable, "-m", "tests.chaos", *flags.split()]
    assert subprocess.run(line, cwd=ROOT, check=False).returncode == 0


@pytest.mark.long
def test_in_every_split_of_a_job_with_an_embedded_etcd_at_most_one_part_trains():
    line = ["unshare", "-rn", sys.executable, "-m", "tests.chaos.splits"]
    assert subprocess.run(line, cwd=ROOT, check=False).returncode == 0
