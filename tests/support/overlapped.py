"""Cases for a snapshot that is copied beside the next step. As a script, it runs them on a GPU."""

import contextlib
import os
import weakref
from pathlib import Path

import torch

from elastic_agent.runtime.state.copying import on_gpu
from elastic_agent.runtime.state.copying.copier import Copier
from elastic_agent.runtime.state.devices import NO_GPU, PinnedMemory
from elastic_agent.runtime.state.packing import Packer
from elastic_agent.runtime.threads import in_thread
from tests.support.snapshots import buffer_for


def _swap_two_values(weight):
    weight.data[7, 3:5] = weight.data[7, 3:5].flip(0)


def _change_the_last_bit(weight):
    one = torch.ones(1, dtype=torch.int32).to(weight.device)
    weight.data.view(torch.int32)[99, 100:101].add_(one)


# None of these raises the weight's version.
WRITES = {
    "clipping": lambda weight: weight.data.clamp_(-0.01, 0.01),
    "all signs": lambda weight: weight.data.neg_(),
    "two signs": lambda weight: weight.data[5, 8:10].neg_(),
    "the last bit": _change_the_last_bit,
    "two values swapped": _swap_two_values,
    "rows reversed": lambda weight: weight.data.copy_(weight.data.flip(0)),
}


class Training:
    """A model whose snapshot is not copied before `is_intact` or the next `step` asks for it."""

    def __init__(self, device="cpu", **options):
        layers = torch.nn.Linear(101, 400), torch.nn.BatchNorm1d(400), torch.nn.Linear(400, 99)
        self.net, self._device = torch.nn.Sequential(*layers).to(device), torch.device(device)
        self.weight, self.frozen = layers[0].weight, layers[2].weight.requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), **options)
        self._objects = {"net": self.net, "optimizer": self.optimizer}
        self._packer, self.copier = Packer(self._objects), Copier(may_overlap=True)
        self._pinned = PinnedMemory(0 if self._device.type == "cuda" else NO_GPU)
        self._buffer = self.plan = None

    def backward(self):
        self.net(torch.randn(4, 101).to(self._device)).square().sum().backward()

    def step(self):
        self.backward()
        self.optimizer.step()

    def commit(self, may_be_lost=True):
        packed = self._packer.pack(self._objects)
        self._expected = {name: one.cpu().clone() for name, one in packed.tensors.items()}
        self.plan = self.copier.plan(packed, self._objects)
        if not self._buffer or self._buffer.capacity < self.plan.layout.size:
            self._buffer = buffer_for(self.plan)
            self._pinned.pin([self._buffer.mapped()])
        if self._device.type == "cuda":
            with torch.cuda.stream(on_gpu._side_stream(self._device)):
                torch.cuda._sleep(10**9)
        self._pending = self.copier.begin(packed, self._buffer, may_be_lost=may_be_lost)
        self.copier.note_commit()

    def is_intact(self):
        is_intact, places = self._pending.finish().is_intact, self.plan.places_in(self._buffer)
        assert not is_intact or all(
            torch.equal(places[n], one) for n, one in self._expected.items()
        )
        return is_intact

    def close(self):
        self.copier.close()
        self._pinned.unpin()


def only_the_optimizer_waits(training):
    training.step()
    for _ in range(4):
        training.commit()
        training.step()  # Its forward pass changes the running mean.
        assert training.is_intact()


def a_write_is_noticed(training, write):
    training.step()
    training.commit()
    write(training.weight)
    assert not training.is_intact()


def a_replaced_tensor_is_followed_and_not_kept(training):
    training.step()
    training.commit()
    assert training.is_intact()
    old = weakref.ref(training.weight.untyped_storage())
    training.weight.data = training.weight.data + 1
    training.step()
    assert old() is None
    training.commit()
    assert training.is_intact()


@contextlib.contextmanager
def capturing_a_graph():
    if "STANDIN_DIR" in os.environ:
        (order := Path(os.environ["STANDIN_DIR"], "graph-0")).touch()
        yield
        order.unlink()
    else:
        counter = torch.zeros(1, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            counter += 1
            yield
        graph.replay()
        assert counter.item() == 1


def the_side_thread_may_wait_while_the_script_captures_a_graph(training):
    training.step()
    training.commit()
    with capturing_a_graph():
        assert in_thread(training.is_intact).result()


if __name__ == "__main__":
    on_gpu._ROWS = 3  # so that tensors span several batches
    with contextlib.closing(Training("cuda:0")) as on_a_gpu:
        only_the_optimizer_waits(on_a_gpu)
        for one in WRITES.values():
            a_write_is_noticed(on_a_gpu, one)
        a_replaced_tensor_is_followed_and_not_kept(on_a_gpu)
        the_side_thread_may_wait_while_the_script_captures_a_graph(on_a_gpu)
