"""A warm worker cannot be told from a cold one. Where it could, it starts cold, and says why."""

import base64
import json
import os
import resource
import shutil
import signal
import sys
import zlib
from pathlib import Path

import pytest

from elastic_agent.workers.warm.recipe import ImportStep, Recipe, SharedRecipe
from tests.support.cluster import BIN, PUPPET, until
from tests.support.etcd import stored
from tests.support.observed import until_warm

BY_ROUND = (
    "MASTER_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHRUN_RESILIENT_KEEPER",
)


def noted(cluster, what, round_):
    cluster.round(round_)
    return sorted((e for e in cluster.journal(what) if e.round == round_), key=lambda e: e.rank)


def comparable(entry):
    env = entry.facts["env"]
    assert env.pop("TORCHRUN_RESILIENT_NODE") == env.pop("PET_NODE_NAME")
    for name in BY_ROUND:
        assert env.pop(name)
    return entry.facts


@pytest.mark.long
def test_a_script_cannot_tell_and_nor_can_its_user(cluster):
    shutil.copy(PUPPET, cluster.folder)
    shutil.copy(Path(__file__).with_name("observer.py"), cluster.folder)
    cluster.write("own.py", "VERSION = 1")
    cluster.size, cluster.workers, cluster.script = 1, 2, ["observer.py", "an argument"]
    cluster.env["TMPDIR"] = "/tmp"  # The path of the data loader's socket must be short.
    cluster.policy(max_restarts=9)
    a, _ = cluster.start_in_order("a", "spare")
    cold = noted(cluster, "facts", 1)
    until_warm(cluster), until_warm(cluster, "spares")
    assert "warm" in cluster.resilient("status")[1]
    [shared] = (entry.value for key, entry in stored(cluster).items() if key.startswith("recipes/"))
    assert b"hunter2" not in zlib.decompress(base64.b64decode(json.loads(shared)["packed"]))

    cluster.order(cold[0], "1 / 0")  # The seat goes to the spare, which has never run the script.
    borrowed = noted(cluster, "facts", 2)
    cluster.on("spare").says("restarts cold, because its TORCH_SECRET")
    cluster.order(borrowed[0], "sys.exit(3)")
    warm = noted(cluster, "facts", 3)
    assert [entry.is_warm for entry in (*cold, *warm)] == [False, False, True, True]
    expected = list(map(comparable, cold))
    assert list(map(comparable, warm)) == list(map(comparable, borrowed)) == expected
    seeds = [seed for entry in (*cold, *warm) for seed in entry.seeds]
    assert len(set(seeds)) == len(seeds)

    cluster.on("spare").signal(signal.SIGTERM)
    cluster.on("spare").wait()
    cluster.order(warm[0], "1 / 0")
    assert noted(cluster, "facts", 4)[0].is_warm
    causes = [r["cause"] for r in json.loads(cluster.resilient("history", "--json")[1])["rounds"]]
    assert causes[2] == causes[0]  # the exit code, and the traceback to the letter
    assert {(e.round, e.rank) for e in cluster.journal("atexit")} >= {(1, 0), (3, 0)}

    cluster.write("own.py", "VERSION = 22")
    cluster.order(cluster.round(4)[0], "sys.exit(3)")
    assert [(e.facts["own"], e.is_warm) for e in noted(cluster, "facts", 5)] == [(1, True)] * 2
    assert cluster.resilient("restart")[0] == 0
    assert [entry.facts["own"] for entry in noted(cluster, "facts", 6)] == [22, 22]
    cluster.finish(a)


def restart(cluster, round_):
    cluster.until_noted("shared", 2 * round_)
    os.kill(cluster.round(round_)[0].pid, signal.SIGKILL)
    return cluster.until_noted("shared", 2 * round_ + 2)[-1]


def test_modules_that_cannot_be_shared_are_imported_by_each_worker(cluster, library):
    cluster.env["PYTHONPATH"] += f":{cluster.folder}"
    cluster.write("plugin.py", "")
    agent = library(
        "os.environ['CACHE'] = '/tmp/' + os.environ['RANK']",
        plain="os.environ.copy()",
        ranked="os.environ.get('LOCAL_RANK')",
        above="import ranked",
        cached="os.getenv('CACHE')",
        threaded="import threading; t = threading.Timer(99, int); t.daemon = True; t.start()",
        host="import plugin",
    )
    until_warm(cluster)
    shared = vars(restart(cluster, 1))
    assert [name for name, value in shared.items() if value is True] == ["plain"]
    for why in (
        "reads LOCAL_RANK",
        "reads CACHE",
        "starts a thread",
        "imports plugin, which is the user's",
    ):
        agent.says(why)


def test_a_module_may_tune_the_garbage_collector(cluster, library):
    then = "import gc; note('collector', thresholds=gc.get_threshold())"
    library("", then=then, tuned="import gc; gc.set_threshold(1234, 5, 6)")
    until_warm(cluster)
    assert restart(cluster, 1).tuned
    assert [entry.thresholds[:2] for entry in cluster.journal("collector")] == [[1234, 5]] * 4


def test_a_server_that_dies_costs_one_cold_start_and_no_worker(cluster, library):
    agent = library("", plain="")
    until_warm(cluster)
    assert restart(cluster, 1).plain
    [server] = (process for process in agent.family() if process.name() == "resilient-warm")
    server.kill()
    agent.says("no warm start: the fork server has died")
    assert cluster.status()["restarts"] == 1
    assert not restart(cluster, 2).plain
    agent.says("workers start cold: the fork server has died")
    until_warm(cluster)
    assert restart(cluster, 3).plain
    cluster.finish()


def test_under_python_m_an_edit_makes_a_start_cold_only_if_it_is_deployed_and_may_matter(
    cluster, library
):
    def start():
        (cluster.folder / "train.py").rename(module)
        return cluster.start("a")

    def deploy(round_, text):
        module.write_text(text)
        assert cluster.resilient("restart")[0] == 0
        return cluster.until_noted("shared", 2 * round_ + 2)[-1]

    def recipes():
        return [key for key in stored(cluster) if key.startswith("recipes/")]

    (cluster.folder / "project").mkdir()
    module, cluster.script = cluster.folder / "project" / "train.py", ["-m", "project.train"]
    agent = library("", start, plain="")
    until_warm(cluster)
    launched = module.read_text()
    module.write_text("1 / 0")
    assert restart(cluster, 1).plain
    cluster.start("b")
    until_warm(cluster, "spares")

    assert deploy(2, f"RATE = 2\n{launched}").plain
    until(lambda: len(recipes()) == 2, "the imports of the new code")
    assert deploy(3, f"RATE = 3\n{launched}").plain
    assert not deploy(4, f"import json; json.loads('1')\n{launched}").plain
    agent.says("workers start cold: .*train.py has changed")


# While the file `broken` exists, the agent cannot make the file in which it passes a recipe on.
WITH_AN_ERROR = """
import os
from elastic_agent.cli.main import main
real = os.memfd_create
def memfd_create(name):
    if os.path.exists("broken"):
        raise {}("no room")
    return real(name)
os.memfd_create = memfd_create
raise SystemExit(main())
"""


@pytest.mark.parametrize(
    ("error", "warning"),
    [("OSError", "no warm start: no room"), ("KeyError", "warm start has failed .KeyError")],
)
def test_an_error_in_warm_start_ends_neither_the_agent_nor_its_forked_workers(
    cluster, library, error, warning
):
    def start():
        program, arguments = WITH_AN_ERROR.format(error), map(str, cluster.arguments())
        return cluster.execute(sys.executable, "-c", program, "run", *arguments)

    agent = library("", start, plain="")
    until_warm(cluster)
    assert restart(cluster, 1).plain
    broken = cluster.write("broken", "")
    cluster.order(cluster.round(2)[0], "import colorsys")  # The server is to import it too.
    agent.says(warning)
    until(lambda: not cluster.status()["seats"][0]["warm"])
    for worker in cluster.round(2):
        cluster.order(worker, "note('alive')")
    cluster.until_noted("alive", 2)
    assert cluster.status()["restarts"] == 1

    broken.unlink()
    if error == "OSError":
        until_warm(cluster)
    assert restart(cluster, 2).plain == (error == "OSError")
    cluster.finish(agent)


def test_a_package_that_is_installed_between_rounds_is_seen(cluster, library):
    agent = library("", plain="")
    until_warm(cluster)
    Path(cluster.env["PYTHONPATH"], "new.py").touch()
    assert not restart(cluster, 1).plain
    agent.says("workers start cold: packages have been installed or removed")


def test_a_variable_that_changes_from_round_to_round_still_has_its_effect(cluster, library):
    top = "os.environ['MODE'] = os.environ['TORCHELASTIC_RESTART_COUNT']"
    agent = library(top, moody="print('mode', os.environ['MODE'])")
    until_warm(cluster)
    assert not restart(cluster, 1).moody
    agent.says("restarts cold, because its MODE(.|\n)*mode 1")


# It has the two flags that the real one sets when it initializes CUDA.
TORCH = """
import sys, types
default_generator = types.SimpleNamespace(seed=lambda: None)
cuda = sys.modules["torch.cuda"] = types.ModuleType("torch.cuda")
cuda.init = lambda: setattr(cuda, "_initialized", True)
cuda._is_in_bad_fork = lambda: hasattr(cuda, "_initialized") and os.getpid() != PID
"""


def test_of_modules_that_initialize_cuda_only_they_and_their_importers_are_left_out(
    cluster, library
):
    agent = library(
        "",
        adapters="import quantizer",
        quantizer="import torch; torch.cuda.init(); import innocent",
        torch=TORCH,
        innocent="",
        careful="try: import quantizer\nexcept ImportError: pass",
        asking="import importlib.util; importlib.util.find_spec('quantizer')",
        kernels="import torch; torch.cuda.init()",
    )
    until_warm(cluster)
    agent.says("because quantizer initializes CUDA")
    shared = restart(cluster, 1)
    assert shared.torch and shared.innocent and shared.asking
    assert not (shared.quantizer or shared.adapters or shared.careful or shared.kernels)


@pytest.mark.parametrize(
    ("opening", "torch", "why"),
    [
        (
            "",
            "class cuda: _is_in_bad_fork = lambda: os.getpid() != PID",
            "an import initializes CUDA",
        ),
        ("os.environ['OMP_PLACES'] = os.environ['RANK']", "", "workers differ in OMP_PLACES"),
    ],
)
def test_where_no_fork_would_do_workers_start_cold(cluster, library, opening, torch, why):
    agent = library(opening, torch=torch)  # No GPU is needed to poison this torch.
    agent.says(f"no warm start: {why}")
    assert not restart(cluster, 1).torch
    agent.says(f"workers start cold: {why}")


# There is no GPU to be near to, so each worker is given a CPU.
WITH_NUMA = """
import os
from torch.numa import binding
from elastic_agent.cli.main import main
cpus = sorted(os.sched_getaffinity(0))
def choose(gpu_index=0, device_index=0, **_):  # torch has renamed that argument.
    return {cpus[-gpu_index - device_index]}
binding._get_validated_logical_cpus_to_bind_to = choose
raise SystemExit(main())
"""


@pytest.mark.parametrize("pinning", [{}, {"OMP_PROC_BIND": "false"}], ids=["warm", "cold"])
def test_numa_binding_is_the_same_after_a_restart(cluster, library, pinning):
    pytest.importorskip("torch.numa.binding")

    def start():
        arguments = map(str, cluster.arguments("--numa-binding", "node"))
        return cluster.execute(sys.executable, "-c", WITH_NUMA, "run", *arguments, env=pinning)

    agent = library("", start, "note('bound', cpus=list(os.sched_getaffinity(0)))", plain="")
    if not pinning:
        until_warm(cluster)
    assert restart(cluster, 1).plain == (not pinning)
    cpus = sorted(os.sched_getaffinity(0))
    for round_ in (1, 2):
        assert [entry.cpus for entry in noted(cluster, "bound", round_)] == [cpus[:1], cpus[-1:]]
    if pinning:
        agent.says("workers start cold: OMP_PROC_BIND would place threads before NUMA binding")


def test_a_recipe_from_the_store_is_used_only_with_the_jobs_own_seal():
    recipe = Recipe(
        steps=[ImportStep(env={"OMP_X": "1", "HF_TOKEN": "t", "LD_PRELOAD": "x"}, modules=["a"])]
    )
    shared = SharedRecipe.of(recipe, b"ours")
    assert shared.verified(b"ours").steps[0].env == {"OMP_X": "1"}
    assert shared.verified(b"theirs") is None
    assert (
        shared.replace(packed=SharedRecipe.of(Recipe(steps=[]), b"ours").packed).verified(b"ours")
        is None
    )


def test_the_agent_has_the_hard_limit_on_files_and_its_workers_the_soft_one(cluster, library):
    def start():
        arguments = map(str, cluster.arguments())
        return cluster.execute("prlimit", "--nofile=128:1024", BIN / "resilient", "run", *arguments)

    then = "import resource; note('limit', files=resource.getrlimit(resource.RLIMIT_NOFILE))"
    agent = library("", start, then, plain="")
    until_warm(cluster)
    assert agent.process.rlimit(resource.RLIMIT_NOFILE) == (1024, 1024)
    assert restart(cluster, 1).plain
    assert [entry.files for entry in cluster.journal("limit")] == [[128, 1024]] * 4
