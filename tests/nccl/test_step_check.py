"""The step checks with tensors on a GPU."""

import pytest

from tests.support.gpus import GPU, on

GRAPHS = """
import sys, torch, elastic_agent
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)).cuda()
optimizer = torch.optim.Adam(net.parameters(), capturable=True)
batch = torch.ones(4, 8, device="cuda")

def update(loss_of):
    for _ in range(2):
        loss_of(batch).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=sys.argv[1] == "captured")

with elastic_agent.State() as state:
    first = state.restore(net=net, optimizer=optimizer)
    if sys.argv[1] == "captured":
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            update(lambda batch: net(batch).sum())
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            update(lambda batch: net(batch).sum())
        step = graph.replay
    else:
        for parameter in net.parameters():
            parameter.grad = torch.zeros_like(parameter)
        compiled = torch.compile(net, mode="reduce-overhead")
        step = lambda: update(lambda batch: compiled(batch).sum())
    for number in range(first + 1, 60):
        batch.fill_(float("nan") if number == 40 else 1)
        step()
        state.commit(number)
"""


@on(GPU)
@pytest.mark.parametrize("how", ["captured", "compiled"])
def test_a_bad_step_is_found_under_cuda_graphs(cluster, platform, how):
    cluster.size, cluster.script = 1, [cluster.write("train.py", GRAPHS), how]
    agent = cluster.start("node0", "--max-restarts", "0")
    assert agent.wait() == 1
    assert "step 40 went wrong on rank 0" in agent.output
