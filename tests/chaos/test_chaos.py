import subprocess
import sys

import pytest

from tests.support.cluster import ROOT


@pytest.mark.long
@pytest.mark.timeout(500)
@pytest.mark.parametrize(
    "flags",
    [
        # The agents' own test of the links finds the first, and only a collective finds the second.
        "--seed 5 --faults 10 --bad-nodes drops_large_packets bad_fabric_port",
        pytest.param("--seed 5 --faults 10", marks=pytest.mark.exhaustive),
        pytest.param("--state --seed 1 --faults 12", marks=pytest.mark.exhaustive),
        pytest.param("--bad-nodes", marks=pytest.mark.exhaustive),
    ],
)
def test_a_short_storm(flags):
    line = [sys.executable, "-m", "tests.chaos", *flags.split()]
    assert subprocess.run(line, cwd=ROOT, check=False).returncode == 0


@pytest.mark.long
def test_in_every_split_of_a_job_with_an_embedded_etcd_at_most_one_part_trains():
    line = ["unshare", "-rn", sys.executable, "-m", "tests.chaos.splits"]
    assert subprocess.run(line, cwd=ROOT, check=False).returncode == 0
