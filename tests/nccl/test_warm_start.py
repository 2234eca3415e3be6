"""Warm start beside a library that initializes CUDA when it is imported, as bitsandbytes does."""

import os
import signal

from tests.support.gpus import GPU, STANDIN, on

OPENING = """
is_warm = "_resilient_warm.server" in sys.modules
elastic_agent.heartbeat()
total = torch.ones(2).cuda().sum().item()
note("ready", is_warm=is_warm, own=quantizer.PID == os.getpid(), sum=total)
"""
# torch does not learn of it, so only the driver can tell.
QUANTIZER = "import ctypes, os; PID = os.getpid(); ctypes.CDLL('libcuda.so.1').cuInit(0)"


@on(STANDIN, GPU)
def test_the_rest_is_preloaded_and_a_forked_worker_can_use_its_gpu(cluster, platform):
    (folder := cluster.folder / "site-packages").mkdir()
    (folder / "quantizer.py").write_text(QUANTIZER)
    paths = [cluster.env.get("PYTHONPATH"), str(folder)]
    cluster.size, cluster.env["PYTHONPATH"] = 1, os.pathsep.join(filter(None, paths))
    del cluster.env["PYTEST_VERSION"]  # Workers collect their garbage at exit, as a user's do.
    cluster.script = [cluster.puppet_after("import torch, triton, quantizer, elastic_agent")]
    cluster.opening(OPENING)
    agent = cluster.start("a")
    agent.says("warm start is ready(.|\n)*because quantizer initializes CUDA")
    os.kill(cluster.round(1)[0].pid, signal.SIGKILL)
    forked = cluster.until_noted("ready", 2)[1]
    assert (forked.is_warm, forked.own, forked.sum) == (True, True, 2)
    cluster.finish(agent)
    assert "nanobind: leaked" not in agent.output
