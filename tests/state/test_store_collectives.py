import socket
import threading

import torch.distributed as dist

from elastic_agent.runtime import store_collectives
from rendezvous.util.net import listen


def test_a_rank_of_a_large_job_waits_its_turn_at_a_store_whose_backlog_is_full(monkeypatch):
    monkeypatch.setattr(store_collectives, "CONNECT_WAIT", 0.2)
    listener, hosted = listen(), []
    where = ("127.0.0.1", listener.getsockname()[1])
    listener.listen(0)

    def serve():
        options = {"master_listen_fd": listener.detach(), "use_libuv": False}
        hosted.append(dist.TCPStore(*where, is_master=True, wait_for_workers=False, **options))

    late = threading.Timer(2, serve)
    with socket.create_connection(where):  # It fills the backlog.
        late.start()
        try:
            member = store_collectives.StoreCollectives(where, "round", rank=0, size=10_000)
        finally:
            late.join()
    member.put("step", 7)
    assert member.get("step") == 7
