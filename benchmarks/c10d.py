"""Stock's rendezvous alone: its handlers in threads of this process, with no agents or workers.

All come back to the rendezvous at the moment of the fault, so this leaves out their noticing it.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

from examples.local_etcd import free_port

# As in `launchers`: the quickest with which it survives.
CONF = {"keep_alive_interval": 1, "keep_alive_max_attempt": 3, "last_call_timeout": 1}


def seconds(size, runs):
    """To form the gang again: after a worker has failed, and after a node was lost."""
    endpoint = f"127.0.0.1:{free_port()}"

    def handler(is_host=False):
        parameters = RendezvousParameters(
            "c10d", endpoint, "job", size, size, local_addr="127.0.0.1", is_host=is_host, **CONF
        )
        return registry.get_rendezvous_handler(parameters)

    def form():
        began = time.monotonic()
        list(threads.map(lambda one: one.next_rendezvous(), handlers))
        return time.monotonic() - began

    def replace_one():
        handlers.pop()._stop_heartbeats()
        handlers.append(handler())
        return form()

    handlers = [handler(is_host=number == 0) for number in range(size)]
    with ThreadPoolExecutor(size) as threads:
        form()
        found = [median(fault() for _ in range(runs)) for fault in (form, replace_one)]
        list(threads.map(lambda one: one.shutdown(), handlers))
    return found
