"""What `State` and `@recoverable` do to a GPU: its contexts, its streams and its memory."""

import os

import pytest

from tests.support.cluster import ROOT
from tests.support.gpus import GPU, STANDIN, on
from tests.support.observed import restore_in

KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.mark.parametrize(
    "script",
    [[], pytest.param(["--state"], marks=pytest.mark.exhaustive)],
    ids=["recoverable", "state"],
)
@on(STANDIN, GPU)
def test_no_thread_of_a_rank_makes_a_context_on_another_gpu(training, cluster, platform, script):
    saving = [*script, "--checkpoint-dir", "ckpt", "--save-every", 2]
    training.start("--backend", platform, *saving, seats=1, workers=3, warm_start=False)
    training.order(2, "collective", KILL)
    training.restarts() if script else training.recovers(replaced=[2])
    for rank in range(3):
        training.order(rank, "pause", "note('later', contexts=gpus_with_a_context())")
    for entry in cluster.until_noted("later", 3):
        assert entry.contexts == [training.ranks[entry.rank].gpu]
    training.ends_as_if_undisturbed()


@on(STANDIN, GPU)
def test_a_script_that_binds_its_group_to_a_gpu_need_not_make_it_current(training, platform):
    """Dropout draws from the generator of the rank's own GPU, so that is the one to restore."""
    training.start("--backend", platform, "--bind", seats=1, workers=2, warm_start=False)
    training.order(1, "collective", KILL)
    training.recovers(replaced=[1])
    newcomer = training.ranks[1]
    assert newcomer.contexts == [newcomer.gpu]  # Later, torch's optimizer makes one on GPU 0.
    training.ends_as_if_undisturbed()


BESIDE_A_COLLECTIVE = """
import os, threading, time
import torch, torch.distributed as dist
from elastic_agent.runtime.state.copying.copier import Copier
from elastic_agent.runtime.state.devices import PinnedMemory
from elastic_agent.runtime.state.packing import Packer
from tests.support.snapshots import buffer_for

RANK = int(os.environ["RANK"])
torch.cuda.set_device(RANK % torch.cuda.device_count())
os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo")
dist.init_process_group("nccl")
urgent = dist.new_group(pg_options=dist.ProcessGroupNCCL.Options(is_high_priority_stream=True))
layers = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(40)).cuda()
for group in (None, urgent):
    dist.all_reduce(torch.ones(1).cuda(), group=group)
torch.cuda.synchronize()

copier, optimizer = Copier(may_overlap=True), torch.optim.SGD(layers.parameters())
optimizer.step()
buffer = buffer_for(plan := copier.plan(packed := Packer({}).pack({"layers": layers}), {}))
PinnedMemory(torch.cuda.current_device()).pin([buffer.mapped()])
pending = copier.begin(packed, buffer, may_be_lost=True)
if RANK == 1:
    while not os.path.exists("copied"):
        time.sleep(0.05)
works = [dist.all_reduce(torch.ones(1).cuda(), group=g, async_op=True) for g in (None, urgent)]
if RANK == 0:
    copying = threading.Thread(target=pending.finish)
    copying.start()
    copying.join(30)
    print("the copy", "waits" if copying.is_alive() else "has ended", flush=True)
    open("copied", "w").close()
for work in works:
    work.wait()
torch.cuda.synchronize()
dist.destroy_process_group()
"""


@on(STANDIN, GPU)
def test_a_snapshots_copy_does_not_queue_behind_a_collective(cluster, platform):
    cluster.size, cluster.workers = 1, 2
    cluster.script = [cluster.write("beside.py", BESIDE_A_COLLECTIVE)]
    cluster.env["PYTHONPATH"] = os.pathsep.join([str(ROOT), cluster.env.get("PYTHONPATH", "")])
    agent = cluster.start("a")
    assert agent.says("the copy (waits|has ended)")[1] == "has ended"
    assert agent.wait() == 0


@pytest.mark.timeout(600)
@on(STANDIN, GPU)
def test_reserved_memory_does_not_grow_with_each_fsdp_recovery(training, cluster, platform):
    training.start("--backend", platform, "--sharded", seats=1, workers=2)
    training.until_warm()
    reserved = []
    # Only in a collective does the survivor have live memory on one of FSDP's own streams.
    for moment in ("pause", "optimizer", "commit", "collective", "collective"):
        training.order(1, moment, "os.kill(os.getpid(), signal.SIGKILL)")
        training.recovers(replaced=[1])
        reserved.append(training.ranks[0].reserved)
    assert 0 < reserved[-1] <= reserved[0]
    training.ends_as_if_undisturbed()


@on(STANDIN)
def test_a_survivor_in_a_half_made_communicator_gets_a_new_process_and_its_old_state(
    training, cluster, platform
):
    # Rank 0 begins to make a communicator, which needs both ranks. The stand-in shows it by a file.
    until_begun = "while not list(Path(os.environ['STANDIN_DIR']).glob('comm-*')): time.sleep(0.05)"
    unbind = "dist.group.WORLD.bound_device_id = None"  # or it would be split off the first
    begin = "dist.all_reduce(torch.ones(1).cuda(), group=dist.new_group())"
    training.order(0, "step5", f"{unbind}\n{begin}")
    training.order(1, "step5", f"{until_begun}\n{KILL}")
    training.start("--backend", platform, seats=1, workers=2, warm_start=False)
    training.recovers(replaced=[0, 1])
    cluster.on("node0").says("rank 0 has not left its recoverable function")
    assert restore_in(cluster, 2) in [(4, "memory"), (5, "memory")]
    training.ends_as_if_undisturbed()


WHERE_IT_WAS = """
import gc, torch, torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from tests.support.snapshots import through_memory

torch.cuda.set_device(0)
dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
last = torch.cuda.device_count() - 1

def build():
    net = fully_shard(torch.nn.Linear(1024, 1024), offload_policy=CPUOffloadPolicy())
    optimizer = torch.optim.AdamW(net.parameters())
    gc.collect()  # Sharding has put each weight on the GPU, and a cycle may still refer to it.
    torch.cuda.reset_peak_memory_stats()
    return {"net": net, "optimizer": optimizer, "progress": {}}

def step(net, optimizer, progress):
    for parameter in net.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    table = torch.arange(6.0).view(2, 3).to(f"cuda:{last}")
    progress.update(table=table, turned=table.T)

old, new = through_memory(build, step)
assert torch.cuda.max_memory_allocated() < 1024 * 1024
moments = [things["optimizer"].state[things["net"].weight]["exp_avg"] for things in (old, new)]
assert moments[1].to_local().is_cpu and torch.equal(*(m.to_local() for m in moments))
table, turned = new["progress"].values()
assert (table.device.index, turned.data_ptr(), turned.stride()) == (last, table.data_ptr(), (1, 3))
assert table.cpu().tolist() == [[0, 1, 2], [3, 4, 5]]
dist.destroy_process_group()
"""


@on(STANDIN, GPU)
def test_a_tensor_goes_back_to_its_own_device_and_offloaded_state_to_none(cluster, platform):
    cluster.size, cluster.script = 1, [cluster.write("where.py", WHERE_IT_WAS)]
    cluster.env["PYTHONPATH"] = os.pathsep.join([str(ROOT), cluster.env.get("PYTHONPATH", "")])
    cluster.policy(max_restarts=0, warm_start=False)
    assert cluster.start("a").wait() == 0
