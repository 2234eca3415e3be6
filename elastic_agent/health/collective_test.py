"""The agent's child that runs a small collective with each partner, as its workers would.

It reads its plan from standard input. A line of JSON for each partner goes to descriptor 3.

Each collective has a process of its own, forked before CUDA is touched. One that hangs on a bad
link would otherwise hold the GPU up, and so fail the links to healthy partners too.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.runtime.meeting_store import MeetingStore

_RESULTS = 3
# The partner may take this long to begin. If it takes longer, that is not the link's fault.
MEETING_WAIT = 90.0
SECONDS = {"gloo": 10, "nccl": 30}  # for connecting, and for the collective
ELEMENTS = 1 << 20
_FULL = ("out of memory", "failed to cuda calloc")


def main() -> None:
    plan = json.load(sys.stdin)
    links = [_fork(partial(_test_link, plan, partner)) for partner in plan["partners"]]
    for pid in links:
        os.waitpid(pid, 0)


def _test_link(plan: dict[str, Any], partner: dict[str, Any]) -> bool:
    """Test each local rank's GPU in turn, since each may have a network card of its own."""
    for local_rank in range(len(plan["workers"])):
        _, status = os.waitpid(_fork(partial(_try, plan, partner, local_rank)), 0)
        if (code := os.waitstatus_to_exitcode(status)) == -signal.SIGALRM:
            _say(partner, problem=f"a collective of local rank {local_rank} did not end")
        elif code < 0:
            _say(partner, untried=f"its process was killed by signal {-code}")
        if code:
            return False
    _say(partner, problem="")
    return True


def _try(plan: dict[str, Any], partner: dict[str, Any], local_rank: int) -> bool:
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
    except Exception as error:
        _say(partner, untried=_describe(error))
        return False

    signal.alarm(SECONDS[backend])
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=2)
        dist.all_reduce(values)
        if not bool((values.cpu() == 2).all()):
            raise RuntimeError("the sum is wrong")
    except Exception as error:
        if any(text in str(error).lower() for text in _FULL):
            _say(partner, untried=_describe(error))
        else:
            what = f"a collective of local rank {local_rank} failed"
            _say(partner, problem=f"{what} ({_describe(error)})")
        return False
    return True


def _meet(plan: dict[str, Any], partner: dict[str, Any], rank: int) -> dist.Store:
    """Connect to the store of the end that has rank 0."""
    host, port = (partner["address"], partner["port"]) if rank else ("localhost", plan["port"])
    return MeetingStore(host, port, plan["meeting"], plan["secret"], MEETING_WAIT)


def _prepare(backend: str) -> tuple[str, torch.Tensor]:
    values = torch.ones(ELEMENTS)
    if backend == "gloo" or (backend == "default" and not torch.cuda.is_available()):
        return "gloo", values
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return "nccl", values.cuda()


def _fork(work: Callable[[], bool]) -> int:
    if pid := os.fork():
        return pid
    code = 1
    try:
        code = 0 if work() else 1
    finally:
        os._exit(code)  # Destroying a group whose link is bad can hang.


def _say(partner: dict[str, Any], **result: str) -> None:
    os.write(_RESULTS, json.dumps({"partner": partner["agent"], **result}).encode() + b"\n")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
