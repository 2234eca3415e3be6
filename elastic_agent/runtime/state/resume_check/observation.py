"""Observes one step. The training thread only copies a few values, which another thread reads."""

import queue
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch

from elastic_agent.runtime.state import generators
from elastic_agent.runtime.state.resume_check.fingerprint import (
    SAMPLED_VALUES,
    Fingerprint,
    Moment,
    Sketch,
    sketch_of,
)
from elastic_agent.runtime.state.resume_check.hidden_state import HiddenState, digests_of_generators
from elastic_agent.runtime.state.sampling import sample

_INPUT_TENSORS, _OUTPUT_TENSORS = 4, 2  # of each call
_LEAVES = 32  # how many leaves of a call's arguments or output are looked at
# Another choice of kernel changes half-precision outputs by about 1%.
_TOLERANCE, _TOLERANCE_IN_FULL_PRECISION_ON_A_CPU = 0.05, 0.001
_LONGEST_POLL = 0.05
# The side thread waits this many seconds at a commit, to leave the GIL to the training thread.
_RECORDING_DELAY = 0.008


class _Sample(NamedTuple):
    shape: torch.Size  # of the whole tensor
    values: torch.Tensor  # on the host; valid once the GPU has made the copy
    is_from_gpu: bool


class Observation:
    """`fingerprints` is for a side thread, and the other methods are for the training thread."""

    def __init__(self, start: Fingerprint, hidden: HiddenState, *, modules: int, gpu: int) -> None:
        """`modules` is the number of modules whose first call is observed."""
        self._fingerprint, self._hidden, self._wanted, self._gpu = start, hidden, modules, gpu
        self._generator_names = generators.names()  # only those in the snapshot
        self._seen: set[int] = set()
        # Each item adds a part to the fingerprint. None is the last.
        self._parts: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._is_cancelled = False

    def on_call(self, module: torch.nn.Module, inputs: object, output: object) -> bool:
        if id(module) in self._seen:
            return False
        is_first = not self._seen
        self._seen.add(id(module))
        arguments = list(islice(_leaves(inputs), _LEAVES))
        numbers = [leaf for leaf in arguments if isinstance(leaf, int | float)]
        samples_in = self._samples(arguments, _INPUT_TENSORS)
        floats = (t for t in islice(_leaves(output), _LEAVES) if _is_floating_point(t))
        samples_out = self._samples(list(floats), _OUTPUT_TENSORS)
        samples = [*samples_in, *samples_out]
        uses_gpu = any(one.is_from_gpu for one in samples)
        is_precise = not (uses_gpu or torch.is_autocast_enabled("cpu"))
        moment = self._moment(is_in_a_hook=True) if is_first else None
        copied = self._flag_after_copies() if uses_gpu else None

        def add_call() -> None:
            self._wait_for(copied)
            is_half = any(one.values.element_size() < 4 for one in samples)
            is_strict = is_precise and not is_half
            self._fingerprint["calls"].append(
                {
                    "module": type(module).__name__,
                    "inputs": [*map(_sketch, samples_in), sketch_of("", numbers, are_exact=True)],
                    "outputs": list(map(_sketch, samples_out)),
                    "tolerance": _TOLERANCE_IN_FULL_PRECISION_ON_A_CPU if is_strict else _TOLERANCE,
                }
            )
            if moment:
                self._fingerprint["after_first_call"] = moment()

        self._parts.put(add_call)
        return len(self._seen) < self._wanted

    def end(self, next_step: int, counters: dict[str, int] | None) -> None:
        """Call this at the commit that ends the step."""
        moment = self._moment(is_in_a_hook=False)
        record_at = time.monotonic() + _RECORDING_DELAY

        def add_commit() -> None:
            time.sleep(max(0.0, record_at - time.monotonic()))
            self._fingerprint.update({"next_step": next_step, "at_commit": moment()})
            if counters is not None:
                self._fingerprint["counters"] = counters

        self._parts.put(add_commit)
        self._parts.put(None)

    def cancel(self) -> None:
        """Any thread may call this."""
        self._is_cancelled = True
        self._parts.put(None)

    def fingerprints(self) -> Iterator[Fingerprint]:
        """Yield the fingerprint whenever it has grown, until the step ends or this is cancelled."""
        while (add_part := self._parts.get()) and not self._is_cancelled:
            add_part()
            if not self._is_cancelled:
                yield self._fingerprint

    def _moment(self, *, is_in_a_hook: bool) -> Callable[[], Moment]:
        current = generators.get_states(max(self._gpu, 0))
        states = {name: state for name, state in current.items() if name in self._generator_names}
        hyperparameters = self._hidden.hyperparameters(only_given=is_in_a_hook)
        trained = {} if is_in_a_hook else self._hidden.trained()
        return lambda: Moment(
            generators=digests_of_generators(states),
            hyperparameters=hyperparameters,
            trained=trained,
        )

    def _samples(self, leaves: list[Any], most: int) -> list[_Sample]:
        samples = []
        for tensor in [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)][:most]:
            values = sample(tensor, SAMPLED_VALUES)
            if values is not None and (values.is_cpu or values.get_device() == self._gpu):
                on_host = values.to("cpu", non_blocking=True, copy=True)
                samples.append(_Sample(tensor.shape, on_host, not values.is_cpu))
        return samples

    def _flag_after_copies(self) -> torch.Tensor:
        """Return a flag that the GPU sets once it has copied the samples.

        A CUDA event would not do: waiting for it in another thread could end the capture of a CUDA
        graph.
        """
        flag = torch.zeros((), device="cpu", pin_memory=True)
        return flag.copy_(torch.ones((), device=f"cuda:{self._gpu}"), non_blocking=True)

    def _wait_for(self, flag: torch.Tensor | None) -> None:
        pause = 0.001
        while flag is not None and not flag.tolist() and not self._is_cancelled:
            time.sleep(pause := min(2 * pause, _LONGEST_POLL))


def _sketch(taken: _Sample) -> Sketch:
    values = taken.values.tolist()
    numbers = list(_leaves(values))
    if taken.values.is_complex():
        numbers = [number.real + number.imag for number in numbers]
    are_exact = not (taken.values.is_floating_point() or taken.values.is_complex())
    return sketch_of(f"{taken.values.dtype}{list(taken.shape)}", numbers, are_exact=are_exact)


def _leaves(value: object) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif not isinstance(value, torch.Tensor | float | int) and isinstance(value, Mapping):
        yield from _leaves(list(value.values()))
    else:
        yield value


def _is_floating_point(leaf: object) -> bool:
    """Only floating-point outputs are compared: a chosen token may flip on the last bit."""
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
