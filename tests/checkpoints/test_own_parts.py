"""What each rank had for itself is never reset, or exported as the model, unless it is named."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from elastic_agent import SnapshotStorage, State
from elastic_agent.cli.main import main as resilient
from elastic_agent.runtime.checkpoints.parts import MismatchError
from tests.checkpoints import own_parts


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_checkpoints_of_two_ranks_on_one(cluster, capsys):
    def restored(kind, **options):
        objects = own_parts.objects(kind, 9)
        with State(cluster.folder / kind, **options) as state:
            assert state.restore(**objects) == 1
        return objects

    def export(kind, *flags):
        return resilient(["export", str(cluster.folder / kind), str(cluster.folder / "w"), *flags])

    line = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    assert cluster.torchrun(*line, own_parts.__file__).wait() == 0

    assert not restored("alike")["net"].codebook.any()
    with pytest.raises(MismatchError, match=r"saved by 2 ranks.* reset=\['progress.position'\]"):
        restored("position")
    for name in ("progress", "progress.position"):
        assert restored("position", reset=[name])["progress"] == {"epoch": True, "position": 14}
    with pytest.raises(MismatchError, match=r"reset=\['loader'\]"):
        restored("loader")
    assert restored("loader", reset=["loader"])["loader"].batches == 0

    with pytest.raises(MismatchError, match=r"reset=\['loader.position'\]"):
        SnapshotStorage(cluster.folder / "storage")
    with SnapshotStorage(cluster.folder / "storage", reset=["loader"]) as storage:
        dcp.load(state := own_parts.flat_state(9), storage_reader=storage)
    assert (state["step"], state["loader"]) == (0, {"position": 14})

    assert export("split") == 1 and not (cluster.folder / "w").exists()
    assert "differ in net.weight, net.bias, so each may have" in capsys.readouterr().err
    assert export("split", "--from-lowest-rank", "net") == export("alike") == 0
    assert not torch.load(cluster.folder / "w", weights_only=True)["net"]["codebook"].any()
