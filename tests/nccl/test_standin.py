"""The stand-in behaves as the other tests take it to."""

import pytest

pytestmark = pytest.mark.nccl

SCRIPT = """
import os, time
from pathlib import Path
import torch, torch.distributed as dist
from elastic_agent.runtime.recovery.nccl import FOR_ABORT

os.environ.update(FOR_ABORT)
RANK = int(os.environ["RANK"])
torch.cuda.set_device(RANK)
dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
on_cpu = dist.new_group(backend="gloo")

for dtype in (torch.float32, torch.float64, torch.int32, torch.int64):
    numbers = torch.arange(200_000, dtype=dtype)  # several chunks
    total = numbers.cuda() * (RANK + 1)
    part = torch.empty(100_000, dtype=dtype, device="cuda")
    dist.reduce_scatter_tensor(part, total)
    assert torch.equal(part.cpu(), numbers.chunk(2)[RANK] * 3)
    dist.all_reduce(total)
    assert torch.equal(total.cpu(), numbers * 3)
name = [f"rank {RANK}"]
dist.broadcast_object_list(name, src=1)
assert name == ["rank 1"]
parts = [torch.empty(1, device="cuda") for _ in range(2)]
dist.all_gather(parts, torch.full([1], RANK + 5.0, device="cuda"), pair := dist.new_group([0, 1]))
assert [part.item() for part in parts] == [5, 6]
dist.destroy_process_group(pair)  # or the abort below would begin with it, and never return

# Random numbers follow from the device's generator alone.
before, on_host = torch.cuda.get_rng_state(), torch.get_rng_state()
first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
torch.cuda.set_rng_state(before)
assert torch.equal(torch.rand(4, device="cuda"), first) and not torch.equal(first, second)
assert torch.equal(torch.get_rng_state(), on_host)

# The CPU runs ahead of a collective that waits for its peer, and what follows it waits too.
value = torch.ones(1).cuda()
if RANK == 0:
    dist.all_reduce(value)
    copy, event = value.clone(), torch.cuda.current_stream().record_event()
    assert not event.query()
dist.barrier(on_cpu)
if RANK == 1:
    dist.all_reduce(value)
else:
    assert copy.item() == 2 and event.query()

# A cut shows as an error of the backend. An abort then frees the device, and raises nothing.
dist.barrier()
dist.barrier(on_cpu)
if RANK == 0:
    Path(os.environ["STANDIN_DIR"], "cut").touch()
dist.barrier(on_cpu)
dist.all_reduce(value)
event = torch.cuda.current_stream().record_event()
while dist.group.WORLD._get_backend(torch.device("cuda")).get_error().name != "COMM_ERROR":
    time.sleep(0.1)
assert not event.query()
dist.barrier(on_cpu)
dist.distributed_c10d._abort_process_group()
assert value.item() > 1e38
print(f"rank {RANK} has passed", flush=True)
os._exit(0)  # The watchdog may still be importing, for its traceback. An exit would abort.
"""

ON_ONE_GPU = """
import torch, torch.distributed as dist
dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
"""


def under_stock(cluster, script):
    return cluster.torchrun("--standalone", "--nproc-per-node", 2, cluster.write("run.py", script))


def test_it_computes_lets_the_cpu_run_ahead_and_returns_garbage_after_an_abort(cluster, standin):
    launcher = under_stock(cluster, SCRIPT)
    assert launcher.wait() == 0
    assert launcher.output.count("has passed") == 2


def test_it_refuses_two_ranks_on_one_gpu(cluster, standin):
    launcher = under_stock(cluster, ON_ONE_GPU)
    assert launcher.wait() == 1
    assert "invalid usage" in launcher.output
