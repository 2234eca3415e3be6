import re
import shlex

import pytest

from examples.local_etcd import free_port
from tests.support.cluster import ROOT
from tests.support.reader import Reader

pytestmark = pytest.mark.docs


@pytest.mark.timeout(400)
def test_the_job_survives_a_killed_node_with_the_same_weights(cluster):
    endpoint = f"127.0.0.1:{free_port()}"
    cluster.env |= {
        "ETCD_LISTEN_CLIENT_URLS": f"http://{endpoint}",
        "ETCD_ADVERTISE_CLIENT_URLS": f"http://{endpoint}",
        "ETCD_LISTEN_PEER_URLS": f"http://127.0.0.1:{free_port()}",
    }
    # The job pauses only until the fault has been seen, which may take long on a busy machine.
    hurry = cluster.folder / "hurry"
    replace = {"localhost:2379": endpoint}

    with Reader(cluster, "tutorial/first-recovery.md", replace) as reader:
        script = cluster.folder / "examples" / "train.py"
        pause = f"time.sleep(0 if os.path.exists({str(hurry)!r}) else args.pause)"
        script.write_text(script.read_text().replace("time.sleep(args.pause)", pause))

        reader.type(f"cd {shlex.quote(str(ROOT))}")
        reader.follow("Install")
        reader.type("cd -")
        undisturbed = reader.follow("Train without a fault")
        reader.follow("Start two nodes and a spare")
        reader.follow("Kill a node")
        hurry.touch()
        recovered = reader.follow("Check the result")

    (weights,) = re.findall(r"final weights: \w+", undisturbed)
    assert weights in recovered
