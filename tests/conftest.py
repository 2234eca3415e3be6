import contextlib
import signal
import sys

import pytest

from examples.local_etcd import LocalEtcd
from tests.support.cluster import Cluster
from tests.support.gpus import StandIn
from tests.support.training import Training

# A shell's `&` and nohup ignore these. Agents would inherit that, and honour it.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """Begin with the tests that have the longest time limits, so none runs alone at the end."""

    def limit(item):
        mark = item.get_closest_marker("timeout")
        return mark.args[0] if mark else 0

    items.sort(key=limit, reverse=True)


def pytest_collection_finish():
    """Beside other tests, torch's threads would mostly spin, waiting for each other."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer():
    """Make the time limit raise `SystemExit`, which pytest also reports as a failure.

    asyncio hands almost any other exception to the task that happens to be running. That would end
    one simulated agent, say, and the test would go on and report a fault that is not there.
    """
    is_set = yield
    fail = signal.getsignal(signal.SIGALRM)

    def on_alarm(number, frame):
        try:
            fail(number, frame)
        except pytest.fail.Exception as failure:
            raise SystemExit(failure.msg) from None

    if callable(fail):  # `--timeout-method thread` uses no signal.
        signal.signal(signal.SIGALRM, on_alarm)
    return is_set


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Agents keep their key in the home folder, so the tests get one of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder := tmp_path_factory.mktemp("home")))
        yield folder


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    with LocalEtcd(tmp_path_factory.mktemp("etcd") / "shared") as server:
        yield server


@pytest.fixture
def cluster(etcd, tmp_path):
    with contextlib.closing(Cluster(tmp_path / "job", etcd.endpoint)) as made:
        yield made
        made.check_promises()


@pytest.fixture
def standin(cluster):
    """The cluster's processes get the stand-in for CUDA and NCCL."""
    made = StandIn(cluster.folder / "standin")
    cluster.env |= made.env
    return made


@pytest.fixture
def platform(request, cluster):
    """Set the cluster up for gloo, the stand-in or real GPUs, and return torch's backend."""
    if request.param == "gloo":
        cluster.env["CUDA_VISIBLE_DEVICES"] = ""
        return "gloo"
    if request.param == "standin":
        request.getfixturevalue("standin")
    return "nccl"


@pytest.fixture
def training(cluster):
    return Training(cluster)


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes to a policy file, and returns its path."""

    def write(content):
        path = tmp_path / "policy.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
