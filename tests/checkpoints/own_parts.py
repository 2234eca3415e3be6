"""Saves step 1 on every rank, in folders that each have another kind of state of a rank's own."""

import random

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import elastic_agent


def objects(kind, rank):
    torch.manual_seed(rank if kind == "split" else 0)
    net = torch.nn.Linear(2, 2)
    net.register_buffer("codebook", torch.full((2, 2), float(rank)))
    more = {
        "position": {"progress": {"epoch": rank < 9, "position": rank + 5}},
        "loader": {"loader": Loader(range(9))},
    }
    generators = {
        "generator": torch.Generator().manual_seed(rank),
        "own": {"g": random.Random(rank)},
    }
    return {"net": net, **generators, **more.get(kind, {})}


class Loader(torch.utils.data.DataLoader):
    """Its state is the same on all ranks."""

    batches = 0

    def state_dict(self):
        return {"batches": 3}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def flat_state(rank):
    generator = torch.Generator().manual_seed(rank).get_state()
    return {"step": rank // 9, "loader": {"position": rank + 5}, "state": generator}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for kind in ("alike", "split", "position", "loader"):
        with elastic_agent.State(kind) as state:
            state.commit(state.restore(**objects(kind, dist.get_rank())) + 1)
    with elastic_agent.SnapshotStorage("storage") as storage:
        dcp.save(flat_state(dist.get_rank()), checkpoint_id="1", storage_writer=storage)
    dist.destroy_process_group()
