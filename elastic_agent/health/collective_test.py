"""A child process of the agent that runs a small collective with each partner, as workers would.

The plan comes on standard input. One line of JSON for each partner goes to descriptor 3.

Each collective runs in its own process, forked before CUDA is touched. Otherwise a collective that
hangs on a bad link would block the GPU, and fail the links to healthy partners too.
"""

import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.runtime.meeting_store import MeetingStore

_RESULTS = 3
# How long to wait for the partner to begin. A later partner does not count against the link.
MEETING_WAIT = 90.0
SECONDS = {"gloo": 10, "nccl": 30}  # for connecting, and for the collective
ELEMENTS = 1 << 20
_OUT_OF_MEMORY = ("out of memory", "failed to cuda calloc")


def main() -> None:
    plan = json.load(sys.stdin)
    links = [_fork(partial(_test_link, plan, partner)) for partner in plan["partners"]]
    for pid in links:
        os.waitpid(pid, 0)


def _test_link(plan: dict[str, Any], partner: dict[str, Any]) -> bool:
    """Test each local rank's GPU in turn, since each may have a network card of its own."""
    for local_rank in range(len(plan["workers"])):
        _, status = os.waitpid(_fork(partial(_test_gpu, plan, partner, local_rank)), 0)
        if (code := os.waitstatus_to_exitcode(status)) == -signal.SIGALRM:
            _report(partner, problem=f"a collective of local rank {local_rank} did not end")
        elif code < 0:
            _report(partner, untried=f"its process was killed by signal {-code}")
        if code:
            return False
    _report(partner, problem="")
    return True


def _test_gpu(plan: dict[str, Any], partner: dict[str, Any], local_rank: int) -> bool:
    os.environ.update(plan["workers"][local_rank])
    rank = int(plan["agent"] > partner["agent"])
    try:
        meeting = _meet(plan, partner, rank)
        store = dist.PrefixStore(f"{max(plan['agent'], partner['agent'])}/{local_rank}", meeting)
        try:
            backend, values = _prepare(plan["backend"])
        except Exception:
            store.set(f"ready/{rank}", "no")
            raise
        store.set(f"ready/{rank}", backend)
        if store.get(f"ready/{1 - rank}").decode() != backend:
            raise RuntimeError(f"{partner['address']} cannot use {backend} now")
        if backend == "nccl":
            store.set(f"gpu/{rank}", gpu := _identify(values.device))
            if store.get(f"gpu/{1 - rank}").decode() == gpu:
                raise RuntimeError(f"{partner['address']} uses the same GPU, which NCCL refuses")
    except Exception as error:
        _report(partner, untried=_describe(error))
        return False

    signal.alarm(SECONDS[backend])
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=2)
        dist.all_reduce(values)
        if not bool((values.cpu() == 2).all()):
            raise RuntimeError("the sum is wrong")
    except Exception as error:
        if any(text in str(error).lower() for text in _OUT_OF_MEMORY):
            _report(partner, untried=_describe(error))
        else:
            what = f"a collective of local rank {local_rank} failed"
            _report(partner, problem=f"{what} ({_describe(error)})")
        return False
    finally:
        with contextlib.suppress(dist.DistError):
            store.set(f"done/{rank}", "")
    # NCCL's kernel can end before its last data is sent, and an exit now would lose that data.
    with contextlib.suppress(dist.DistError):  # The store is gone once the partner has finished.
        store.get(f"done/{1 - rank}")
    return True


def _meet(plan: dict[str, Any], partner: dict[str, Any], rank: int) -> dist.Store:
    """Connect to the store that the side with rank 0 hosts."""
    host, port = (partner["address"], partner["port"]) if rank else ("localhost", plan["port"])
    return MeetingStore(host, port, plan["meeting"], plan["secret"], MEETING_WAIT)


def _prepare(backend: str) -> tuple[str, torch.Tensor]:
    values = torch.ones(ELEMENTS)
    if backend == "gloo" or (backend == "default" and not torch.cuda.is_available()):
        return "gloo", values
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return "nccl", values.cuda()


def _identify(gpu: torch.device) -> str:
    """Name the GPU as NCCL tells it from others, by its host too."""
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return f"{torch.cuda.get_device_properties(gpu).uuid} on {host}"


def _fork(work: Callable[[], bool]) -> int:
    if pid := os.fork():
        return pid
    code = 1
    try:
        code = 0 if work() else 1
    finally:
        os._exit(code)  # Destroying a group whose link is bad can hang.


def _report(partner: dict[str, Any], **result: str) -> None:
    os.write(_RESULTS, json.dumps({"partner": partner["agent"], **result}).encode() + b"\n")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
