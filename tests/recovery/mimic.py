"""A backend for CPUs that fails as NCCL was measured to, where gloo would raise.

It blocks when a peer is lost. Once it is aborted, every collective returns garbage at once.
"""

import contextlib
import queue
import threading

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

NAME = "gloomy"


class Mimic(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._outcomes = queue.SimpleQueue()
        self._is_aborted = False
        self._name = ""

    def abort(self):
        self._is_aborted = True
        self._outcomes.put(None)

    def _run(self, outputs, collective):
        """`collective` returns the values of `outputs`, and touches neither them nor the inputs."""

        def try_to():
            with contextlib.suppress(RuntimeError):
                self._outcomes.put(collective())

        if not self._is_aborted:
            threading.Thread(target=try_to, daemon=True).start()
        values = None if self._is_aborted else self._outcomes.get()
        for index, output in enumerate(outputs):
            output.detach().copy_(values[index]) if values else output.detach().fill_(7)
        future = torch.futures.Future()
        future.set_result(outputs)
        return _create_work_from_future(future)

    def _in_place(self, name, tensors, *options):
        copies = [tensor.detach().clone() for tensor in tensors]
        return self._run(
            tensors, lambda: getattr(self._gloo, name)(copies, *options).wait() and copies
        )

    def _gathered(self, tensor):
        parts = [torch.empty_like(tensor) for _ in range(self.size())]
        self._gloo.allgather([parts], [tensor]).wait()
        return parts

    def allreduce(self, tensors, options):
        return self._in_place("allreduce", tensors, options)

    def broadcast(self, tensors, options):
        return self._in_place("broadcast", tensors, options)

    def barrier(self, opts):
        return self._in_place("allreduce", [torch.zeros(1)])

    def allgather(self, outputs, inputs, options):
        mine = inputs[0].clone()
        return self._run(outputs[0], lambda: self._gathered(mine))

    def _allgather_base(self, output, tensor, options):
        mine = tensor.clone()
        return self._run([output], lambda: [torch.cat(self._gathered(mine))])

    def _reduce_scatter_base(self, output, tensor, options):
        mine, size = tensor.clone(), self.size()
        scale = size if options.reduceOp == dist.ReduceOp.AVG else 1
        return self._run(
            [output], lambda: [sum(self._gathered(mine)).chunk(size)[self.rank()] / scale]
        )

    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base

    def getBackendName(self):
        return NAME

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name


dist.Backend.register_backend(NAME, Mimic, devices=["cpu"])
