"""When torch has changed what the probe reads, the probe says so, and no hang is reported."""

import importlib.util
import time

import pytest

from elastic_agent.boot import _resilient_probe
from elastic_agent.runtime.recovery import link
from tests.support.observed import history

# A torch of which the probe can read the counters, until the `change` is made.
TORCH = """
import types, elastic_agent
class Group:
    _get_sequence_number_for_group = lambda self: 1
c10d = types.ModuleType("torch.distributed.distributed_c10d")
c10d.torch = torch = types.ModuleType("torch")
torch._C = types.SimpleNamespace(_distributed_c10d=None)
c10d._world = types.SimpleNamespace(pg_names={Group(): "0"})
c10d.is_nccl_available = lambda: False
c10d.get_backend = lambda group: "custom"
def refuse(*_):
    raise RuntimeError("not supported")
exec(open("change").read())
sys.modules.update({"torch": torch, c10d.__name__: c10d})
elastic_agent.heartbeat()
"""
UNCOUNTED = "Group._get_sequence_number_for_group = Group._get_backend = refuse\n"
UNCOUNTED += "Group._device_types = ['cpu']\n"
# It counts, but has neither a flight recorder nor `get_error`.
UNKNOWN_ON_A_GPU = """
c10d.is_nccl_available, torch.device = lambda: True, str
c10d.Backend = types.SimpleNamespace(backend_capability={})
Group._get_backend = lambda self, device: types.SimpleNamespace(name=lambda: "nccl3")
"""
HANG_TIMEOUT = 1


def start(cluster, change):
    cluster.size, cluster.workers = 1, 2
    cluster.policy(timeouts={"hang": HANG_TIMEOUT}, warm_start=False)
    cluster.write("change", change)
    cluster.opening(TORCH)
    return cluster.start("a")


@pytest.mark.parametrize(
    "change", ["", f"{UNCOUNTED}c10d.get_backend = lambda _: 'fake'"], ids=["counted", "fake"]
)
def test_a_probe_that_can_see_reports_the_same_workers_as_hung(cluster, change):
    agent = start(cluster, change)
    cluster.round(2)
    cause = history(cluster)["rounds"][0]["cause"]
    assert (cause["kind"], cause["rank"]) == ("hang", None)
    assert "blind" not in agent.output


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ("del c10d._world.pg_names", "AttributeError: .*pg_names"),
        ("Group._get_sequence_number_for_group = lambda self: object()", "TypeError: .*JSON"),
        ("Group._get_sequence_number_for_group = lambda self: [1]", "counts: .*integer"),
        (UNCOUNTED, "the backend 'custom' does not count its collectives"),
        (UNKNOWN_ON_A_GPU, "the backend 'nccl3' cannot be tracked"),
    ],
    ids=[
        "a name is gone",
        "a value is no JSON",
        "a value has another type",
        "uncounted",
        "unknown",
    ],
)
def test_a_blind_probe_says_so_once_and_reports_no_hang(cluster, change, why):
    agent = start(cluster, change)
    agent.says(f"the probe in rank . is blind: .*{why}")
    time.sleep(3 * HANG_TIMEOUT)  # Nothing is to happen, so there is no condition to wait for.
    cluster.finish(agent)
    assert agent.output.count("is blind") == 1
    assert cluster.status()["restarts"] == 0


@pytest.mark.parametrize("name", [*_resilient_probe._WAITING_IN, *link._NOT_INTERRUPTED])
def test_the_modules_whose_frames_are_looked_for_by_name_exist(name):
    spec = importlib.util.find_spec(name)
    assert name == "logging" or not spec.submodule_search_locations, "its code has moved below it"
