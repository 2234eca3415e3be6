"""Stock's rendezvous alone: its handlers in threads of this process, with no agents or workers.

It has its default keep-alive. With the short one of `launchers`, 32 had not formed after 50 s.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

from examples.local_etcd import free_port


def seconds(size, runs):
    """To form the gang again in its best case: no node is lost, and all come back at once."""
    endpoint = f"127.0.0.1:{free_port()}"

    def handler(number):
        conf = {"is_host": number == 0, "last_call_timeout": 1, "local_addr": "127.0.0.1"}
        return registry.get_rendezvous_handler(
            RendezvousParameters("c10d", endpoint, "job", size, size, **conf)
        )

    def form():
        began = time.monotonic()
        list(threads.map(lambda one: one.next_rendezvous(), handlers))
        return time.monotonic() - began

    handlers = [handler(number) for number in range(size)]
    with ThreadPoolExecutor(size) as threads:
        form()
        found = median(form() for _ in range(runs))
        list(threads.map(lambda one: one.shutdown(), handlers))
    return found
