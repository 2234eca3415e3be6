from rendezvous.util.net import free_port


def test_ports_that_are_picked_together_differ():
    for _ in range(10):
        assert len({free_port() for _ in range(200)}) == 200
