"""What a script sets up before an import has the same effect in a warm round as in a cold one."""

import base64
import json
import os
import signal
import subprocess
import sys
import sysconfig
import zlib

import psutil
import pytest

from elastic_agent.workers.warm.recipe import Recipe
from tests.support.cluster import PUPPET, ROOT, until
from tests.support.etcd import stored
from tests.support.training import COUNTER

# Each has the script's lines, the library's, and an expression whose value the order decides.
CASES = {
    "logging": (
        "logging.basicConfig(filename=f'log{ROUND}', level='INFO')",
        "logging.basicConfig()",
        "logging.info('x'), Path(f'log{ROUND}').read_text()",
    ),
    "logging is only read": (
        "logging.basicConfig()",
        "IS_SET_UP = logging.getLogger('lib').hasHandlers()",
        "lib.IS_SET_UP",
    ),
    "the library configures logging": (
        "before = len(logging.root.handlers)",
        "logging.basicConfig(level='INFO')",
        "before, len(logging.root.handlers), logging.root.level",
    ),
    "its logger": (
        "logging.getLogger('lib').setLevel('ERROR'); logging.config.dictConfig({'version': 1})",
        "logging.getLogger('lib').setLevel('INFO'); LOG = logging.getLogger('other')",
        "logging.getLogger('lib').level, lib.LOG.disabled",
    ),
    "warnings": (
        "before = len(warnings.filters); warnings.filterwarnings('error', 'old')",
        "warnings.filterwarnings('ignore', 'old')",
        "before, warnings.warn('old')",
    ),
    "streams": (
        "sys.stdout, sys.stderr = out, err = io.StringIO(), io.StringIO()",
        "say = sys.stdout.write; handler = logging.StreamHandler()",
        "lib.say('a'), print('b', file=lib.handler.stream), out.getvalue(), err.getvalue()",
    ),
    "the library wraps a stream": (
        "sys.stdout = out = io.StringIO()",
        "class Loud:\n def write(self, text, say=sys.stdout.write): say(text.upper())\n"
        " flush = int\nsys.stdout = Loud()",
        "print('a'), out.getvalue()",
    ),
    "path": (
        "sys.path.insert(0, '/mine')",
        "SEEN = '/mine' in sys.path; sys.path.insert(0, '/its')",
        "lib.SEEN, sys.path",
    ),
}
IMPORTS = "import io, logging, logging.config, sys, warnings"
EMPTY_TORCH = "class default_generator: seed = int"
TAINTED = ("logging", "logging is only read")


def cold_and_warm(cluster, agent):
    agent.says("warm start is ready")
    os.kill(cluster.until_noted("seen")[0].pid, signal.SIGKILL)
    return cluster.until_noted("seen", 2)


def start(cluster, library, before, case):
    script, text, value = CASES[case]
    cluster.workers = 1
    opening = f"{IMPORTS}\nimport {before}\n{script}\nimport lib\n"
    opening += f"note('seen', value=repr(({value})), is_shared=lib.PID != os.getpid())"
    return library(opening, lib=f"{IMPORTS}\n{text}", **{before: EMPTY_TORCH})


@pytest.mark.parametrize("case", CASES)
def test_the_order_is_kept(cluster, library, case):
    """Its torch is empty, and only there because all that comes after torch is a case apart."""
    agent = start(cluster, library, "torch", case)
    cold, warm = cold_and_warm(cluster, agent)
    assert warm.value == cold.value
    assert warm.is_shared == (case not in TAINTED)
    assert "cold" not in agent.output


@pytest.mark.parametrize("case", ["logging", "warnings"])
def test_the_order_is_kept_without_torch(cluster, library, case):
    cold, warm = cold_and_warm(cluster, start(cluster, library, "plain", case))
    assert warm.value == cold.value


@pytest.mark.parametrize(
    ("script", "what"),
    [
        ("import logging; logging.basicConfig()", "logging"),
        ("sys.stdout = open(os.devnull, 'w')", "stdout"),
        ("sys.path.insert(0, os.path.abspath('patched'))", "sys.path"),
    ],
)
def test_a_set_up_that_the_first_round_lacked_starts_the_worker_cold(
    cluster, library, script, what
):
    (cluster.folder / "patched").mkdir()
    cluster.write("patched/lib.py", "import os; PID = os.getpid()")
    cluster.workers = 1
    opening = f"if ROUND > 1: {script}\nimport lib; note('seen', is_shared=lib.PID != os.getpid())"
    agent = library(opening, lib="import logging; logging.basicConfig()")
    assert not cold_and_warm(cluster, agent)[1].is_shared
    agent.says(f"starts again, cold: it has another {what}")
    cluster.write("journal", "")  # The lines before the import have run twice.


def test_the_real_torch_stays_warm_whatever_was_set_up_before_it(cluster):
    cluster.size = 1
    cluster.opening("""
        import io, logging, warnings
        logging.basicConfig(filename=f"log{ROUND}")
        warnings.simplefilter("ignore")
        sys.path.insert(0, "/mine")
        sys.stderr = io.StringIO()
        import torch, elastic_agent
        elastic_agent.heartbeat()
        logging.getLogger("torch.fx").warning("torch's"), logging.warning("mine")
        texts = [sys.stderr.getvalue().partition("] ")[2], Path(f"log{ROUND}").read_text()]
        is_warm = "_resilient_warm.server" in sys.modules
        note("seen", value=[texts, repr(warnings.filters)], is_warm=is_warm)
    """)
    agent = cluster.start("a")
    cold, warm = cold_and_warm(cluster, agent)
    assert warm.value == cold.value and cold.value[0] == ["torch's\n", "WARNING:root:mine\n"]
    assert warm.is_warm and "cold" not in agent.output and "imports some itself" not in agent.output


def test_a_venv_that_takes_in_anothers_packages_by_a_pth_file_starts_warm(cluster):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", cluster.folder / "top"], check=True
    )
    [packages] = cluster.folder.glob("top/lib/*/site-packages")
    (cluster.folder / "project").mkdir()
    cluster.write("project/editable.py", "import os; PID = os.getpid()")
    layers = [sysconfig.get_path("purelib"), ROOT, cluster.folder / "project"]
    (packages / "layers.pth").write_text("\n".join(map(str, layers)))
    cluster.opening("""
        import editable, torch, elastic_agent
        elastic_agent.heartbeat()
        is_warm = "_resilient_warm.server" in sys.modules
        note("seen", is_warm=is_warm, is_fresh=editable.PID == os.getpid())
    """)
    line = ["-m", "torch.distributed.run", "--agent", "resilient", "--standalone", PUPPET]
    _, warm = cold_and_warm(cluster, cluster.execute(cluster.folder / "top/bin/python", *line))
    assert warm.is_warm and warm.is_fresh


def test_a_module_that_is_first_imported_after_a_recovery_costs_no_server(training, cluster):
    training.start("--ending", "return", script=COUNTER, seats=1, workers=2).until_warm()
    [server] = (p for p in cluster.on("node0").family() if p.name() == "resilient-warm")
    for rank, module in enumerate(["yaml", "tenacity"]):
        os.kill(training.ranks[rank].pid, signal.SIGKILL)
        training.restarts()
        for each in range(2):
            training.order(each, "pause", f"os.environ['PART'] = '{each}'; import {module}")
        until(lambda: module in shared_modules(cluster))  # noqa: B023
    os.kill(training.ranks[0].pid, signal.SIGKILL)
    training.restarts()
    assert server in psutil.Process(training.ranks[0].pid).parents()
    assert "cold" not in cluster.on("node0").output


def shared_modules(cluster):
    [shared] = (entry.value for key, entry in stored(cluster).items() if key.startswith("recipes/"))
    text = zlib.decompress(base64.b64decode(json.loads(shared)["packed"]))
    return Recipe.model_validate_json(text).modules
