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
