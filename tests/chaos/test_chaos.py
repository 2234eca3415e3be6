import subprocess
import sys

import pytest

from tests.support.cluster import ROOT


@pytest.mark.long
@pytest.mark.timeout(500)
def test_a_short_storm():
    line = [sys.executable, "-m", "tests.chaos", "--seed", "5", "--faults", "10"]
    assert subprocess.run(line, cwd=ROOT, check=False).returncode == 0
