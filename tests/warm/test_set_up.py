"""What a script sets up before an import has the same effect in a warm round as in a cold one."""

import base64
import json
import os
import signal
import subprocess
import sys
import sysconfig
import zlib
from pathlib import Path

import psutil
import pytest

from elastic_agent.workers.warm.recipe import Recipe
from tests.support.cluster import PUPPET, ROOT, until
from tests.support.etcd import stored
from tests.support.observed import until_warm
from tests.support.training import COUNTER

# Each has the script's lines, the library's, and an expression whose value the order decides.
CASES = {
    "a patch": ("base.loss = max", "from base import loss", "lib.loss"),
    "a patch by a call": ("base.configure()", "MODE = base.MODE", "lib.MODE"),
    "a patch in one's own module": ("import shim, lib", "from base import loss", "lib.loss"),
    "a module in another's place": ("sys.modules['sched'] = os", "import sched", "lib.sched"),
    "a class that registers": ("class Mine(base.Plugin): ...", "N = len(base.PLUGINS)", "lib.N"),
    "random numbers": ("random.seed(1)", "random.random()", "random.random()"),
    "logging": (
        "logging.basicConfig(filename='log', filemode='w', level='INFO')",
        "logging.basicConfig()",
        "logging.info('x'), Path('log').read_text()",
    ),
    "a stream": (
        "sys.stdout = out = io.StringIO()",
        "say = sys.stdout.write",
        "lib.say('a'), out.getvalue()",
    ),
}
IMPORTS = "import io, logging, random, sys, base"
BASE = """
loss, MODE, PLUGINS = min, "plain", []
def configure(): global MODE; MODE = "special"
class Plugin:
    def __init_subclass__(cls): PLUGINS.append(cls)
"""
# torch's own submodules are preloaded wherever the script imports them.
TORCH = """
class default_generator: seed = int
loss, rate = min, 1
__path__ = [os.path.join(os.path.dirname(__file__), "torch-parts")]
"""


def cold_and_warm(cluster):
    until_warm(cluster)
    return before_and_after_a_restart(cluster)


def before_and_after_a_restart(cluster):
    os.kill(cluster.until_noted("seen")[0].pid, signal.SIGKILL)
    return cluster.until_noted("seen", 2)


def noting(value):
    return f"note('seen', value=repr(({value})), is_shared=lib.PID != os.getpid())"


@pytest.mark.parametrize("case", CASES)
def test_an_import_after_a_statement_that_it_could_see_is_not_preloaded(cluster, library, case):
    script, text, value = CASES[case]
    cluster.workers = 1
    cluster.write("shim.py", "import base\nbase.loss = max")
    top = f"{IMPORTS}\n{script}\nimport lib"
    agent = library(top, then=noting(value), base=BASE, lib=f"{IMPORTS}\n{text}")
    cold, warm = cold_and_warm(cluster)
    assert warm.value == cold.value and not warm.is_shared
    agent.says(r"cannot preload 1 module of lib, because \S+/(train.py:3|shim.py:2) runs first")
    assert "cold" not in agent.output


def test_variables_the_path_and_ones_own_definitions_keep_later_imports_warm(cluster, library):
    cluster.workers = 1
    cluster.write(
        "model.py", "import dataclasses\n@dataclasses.dataclass\nclass Size:\n n: int = 1"
    )
    top = "os.environ['MODE'] = 'special'\nsys.path.insert(0, '/mine')\nfrom model import Size"
    text = "import sys; SEEN = '/mine' in sys.path, os.environ['MODE']; sys.path.insert(0, '/its')"
    library(top, then=noting("lib.SEEN, sys.path"), lib=text)
    cold, warm = cold_and_warm(cluster)
    assert warm.value == cold.value and warm.is_shared


def test_a_path_that_the_first_round_lacked_starts_the_worker_cold(cluster, library):
    (cluster.folder / "patched").mkdir()
    cluster.write("patched/lib.py", "import os; PID = os.getpid()")
    cluster.workers = 1
    top = "if os.environ['TORCHELASTIC_RESTART_COUNT'] != '0': sys.path.insert(0, 'patched')"
    agent = library(top, then=noting("0"), lib="")
    assert not cold_and_warm(cluster)[1].is_shared
    agent.says("restarts cold, because its sys.path")


def test_a_late_import_of_torchs_is_preloaded_unless_it_reads_a_patch(cluster, library):
    def start():
        (parts := Path(cluster.env["PYTHONPATH"], "torch-parts")).mkdir()
        texts = {
            "binds": "from torch import loss",
            "other": "from torch import rate",
            "logs": "import logging; logging.basicConfig()",
        }
        for name, text in texts.items():
            (parts / f"{name}.py").write_text(f"import os; PID = os.getpid()\n{text}")
        return cluster.start("a")

    cluster.workers = 1
    top = "import torch as t\nt.loss = max\nfrom torch import binds, other, logs"
    then = "note('seen', loss=repr(binds.loss), pids=[binds.PID, other.PID, logs.PID])"
    agent = library(top, start, then, torch=TORCH)
    cold, warm = cold_and_warm(cluster)
    assert warm.loss == cold.loss == repr(max)
    assert [pid != warm.pid for pid in warm.pids] == [False, True, False]
    agent.says("torch.binds reads torch.loss, which the user's code replaces")


def test_the_real_torch_stays_warm_whatever_was_set_up_before_it(cluster):
    cluster.size = 1
    script = """
        import io, logging, sys, warnings
        from puppet import ROUND, Path, note, obey
        logging.basicConfig(filename=f"log{ROUND}")
        warnings.simplefilter("ignore")
        sys.path.insert(0, "/mine")
        sys.stderr = io.StringIO()
        import torch, elastic_agent
        torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
        torch.nn.functional.mse_loss = torch.nn.functional.l1_loss
        was_preloaded = "torch._dynamo" in sys.modules
        import torch._dynamo
        elastic_agent.heartbeat()
        logging.getLogger("torch.fx").warning("torch's"), logging.warning("mine")
        texts = [sys.stderr.getvalue().partition("] ")[2], Path(f"log{ROUND}").read_text()]
        note("seen", value=[texts, repr(warnings.filters)], is_warm=was_preloaded)
        obey()
    """
    cluster.script, cluster.env["PYTHONPATH"] = [cluster.write("a.py", script)], str(PUPPET.parent)
    agent = cluster.start("a")
    cold, warm = cold_and_warm(cluster)
    assert warm.value == cold.value and cold.value[0] == ["torch's\n", "WARNING:root:mine\n"]
    assert warm.is_warm and "cold" not in agent.output and "preload some" not in agent.output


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
    # A standalone job chooses its own endpoint, so this test cannot ask for its status.
    cluster.execute(cluster.folder / "top/bin/python", *line).says("warm start is ready")
    _, warm = before_and_after_a_restart(cluster)
    assert warm.is_warm and warm.is_fresh


def test_a_module_that_is_first_imported_after_a_recovery_costs_no_server(training, cluster):
    training.start("--ending", "return", script=COUNTER, seats=1, workers=2).until_warm()
    [server] = (p for p in cluster.on("node0").family() if p.name() == "resilient-warm")
    for rank, module in enumerate(["torch.utils.checkpoint", "colorsys"]):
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
