"""The hooks that track the new backend's collectives do not change what a script does."""

import pytest

from tests.support.gpus import GPU, STANDIN, on

SCRIPT = """
import gc, os, time, weakref
import torch, torch.distributed as dist

RANK = int(os.environ["RANK"])
torch.cuda.set_device(device := torch.device("cuda", RANK % torch.cuda.device_count()))
os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo")
dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
dist.all_reduce(on_cpu := torch.ones(1), async_op=True).wait()
dist.all_reduce(on_gpu := torch.ones(1).cuda())
assert on_cpu.item() == on_gpu.item() == 2

# A collective that the backend refuses is not left pending, and one in a coalesced batch ends.
try:
    dist.all_reduce(on_gpu, op=dist.ReduceOp.BAND)
except (RuntimeError, ValueError):
    pass
with dist._coalescing_manager(device=device):
    dist.all_reduce(on_gpu)

# A tensor that the script drops is freed, however often it has been in a collective.
for times in (1, 3):
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    large = torch.ones(1 << 18).cuda()
    for _ in range(times):
        dist.all_reduce(large, async_op=True).wait()
    del large
    while torch.cuda.memory_allocated() > before:
        time.sleep(0.05)

group = dist.new_group(backend="nccl")
dist.all_reduce(on_gpu, group=group)
torch.cuda.synchronize()
dist.destroy_process_group(group)
group = weakref.ref(group)
gc.collect()
assert group() is None

print("passed", flush=True)
if RANK == 1:
    dist.all_reduce(on_gpu)
time.sleep(999)
"""


@pytest.mark.parametrize("debug", ["OFF", pytest.param("DETAIL", marks=pytest.mark.exhaustive)])
@on(STANDIN, GPU)
def test_nothing_is_kept_alive_and_nothing_is_left_pending(cluster, platform, debug):
    cluster.env["TORCH_DISTRIBUTED_DEBUG"] = debug
    cluster.size, cluster.workers, cluster.script = 1, 2, [cluster.write("script.py", SCRIPT)]
    cluster.policy(timeouts={"hang": 5}, max_restarts=0, warm_start=False)
    agent = cluster.start("a")
    assert agent.wait() == 1
    assert agent.output.count("passed") == 2 and "is blind" not in agent.output
    why = "the others waited for it in a collective"
    if debug == "DETAIL":  # Rank 1 waits in torch's check, which the original backend never counts.
        why += "|it was in no collective"
    agent.says(f"rank 0 on a hung .({why})")
