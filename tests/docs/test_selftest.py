import re

import pytest

from elastic_agent.selftest.trials import FAULTS, SCRIPTS
from tests.support.manual import DOCS, commands_of, first_missing_line
from tests.support.reader import Reader

pytestmark = pytest.mark.docs


@pytest.mark.exhaustive  # CI runs the selftest on the stand-in for CUDA, in tests/selftest.
@pytest.mark.timeout(900)
def test_the_selftest_passes_on_the_cpu_and_the_gpu_check_fails(cluster):
    cluster.env["CUDA_VISIBLE_DEVICES"] = ""
    # On gloo a survivor now and then gets stuck in a send, and is restarted.
    with Reader(cluster, "how-to/test-your-gpus.md", {"kept its process": "..."}) as reader:
        [(command, shown)] = commands_of(reader.take("Run the selftest"))
        selftest = cluster.execute(*command.split())
        for script in SCRIPTS:  # Each wait has its own time limit.
            for fault in FAULTS:
                selftest.says(f"{script} script: {fault}")
        assert selftest.wait() == 0
        assert first_missing_line(shown, selftest.output) is None
        assert not list(cluster.folder.glob("resilient-selftest-*"))

        check = cluster.execute(*reader.take("Check the health of the GPUs").split())
        assert check.wait() == 1
        assert "Traceback" not in check.output


def test_the_page_shows_a_row_for_each_trial():
    page = (DOCS / "how-to" / "test-your-gpus.md").read_text()
    rows = re.findall(r"(?m)^(\w+) +(\w+ \w+) +yes ", page)
    assert rows == [(script, fault) for script in SCRIPTS for fault in FAULTS]
