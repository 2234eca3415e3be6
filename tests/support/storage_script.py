"""FSDP2 with `torch.distributed.checkpoint`, whose state is laid out as torchtitan's is."""

import argparse
import hashlib
import pickle
import signal  # noqa: F401 (for orders)

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from journal import OVERHEAD, RANK, Steps, again_unchanged, note
from spoiling import Spoiler
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import elastic_agent

parser = argparse.ArgumentParser()
parser.add_argument("--unchanged", action="store_true", help="it never saves")
parser.add_argument("--save-steps", type=int)
parser.add_argument("--keep-from", type=int, help="keep one checkpoint, and the multiples of this")
parser.add_argument("--folder", default="out")
args = parser.parse_args()
spoiler = Spoiler(args.folder, is_undisturbed=args.unchanged)


class Model:
    def state_dict(self):
        note("snapshot")
        return dict(zip(("net", "optimizer"), get_state_dict(net, optimizer), strict=True))

    def load_state_dict(self, saved):
        set_state_dict(
            net, optimizer, model_state_dict=saved["net"], optim_state_dict=saved["optimizer"]
        )


class Loader:
    position = RANK

    def state_dict(self):
        return {"position": pickle.dumps(self.position)}

    def load_state_dict(self, saved):
        self.position = pickle.loads(saved["position"])


if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 15), torch.nn.Dropout(), torch.nn.Linear(15, 1))
fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer, loader, steps = torch.optim.AdamW(net.parameters()), Loader(), Steps()
state, step, is_last = {"model": Model(), "loader": loader}, 0, False
torch.manual_seed(RANK)

if not args.unchanged:
    options = {"save_every": 10_000, "overhead": OVERHEAD}
    if args.save_steps:  # With no limit on the overhead, the checkpoints are of exact multiples.
        options = {"save_every": args.save_steps, "overhead": None, "keep": 1}
    storage = elastic_agent.SnapshotStorage(args.folder, keep_every=args.keep_from, **options)
    if step := storage.step:
        dcp.load(state, storage_reader=storage)
steps.begin(step)
while not is_last:
    loader.position += 2
    loss = net(torch.randn(4, 8) + loader.position % 7).square().mean()
    spoiler.spoil(step + 1, loss).backward()
    if step + 1 not in spoiler.omitted:
        optimizer.step()
    optimizer.zero_grad()
    is_last = steps.end(step := step + 1)
    if not args.unchanged and (storage.is_due(step) or is_last):
        dcp.save(state, storage_writer=storage)
if not args.unchanged:
    storage.close()

weights = b"".join(p.full_tensor().detach().numpy().tobytes() for p in net.parameters())
note("ended", weights=hashlib.sha256(weights).hexdigest(), evaluated=[])
if args.unchanged:
    dist.destroy_process_group()
else:
    again_unchanged()
