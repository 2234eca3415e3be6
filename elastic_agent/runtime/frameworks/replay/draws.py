"""Logs the random generators that a data loader draws from in the training process."""

import contextlib
import marshal
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.tensors import bytes_of

States = dict[str, bytes]  # by the generator's name

START = -1  # in place of a batch's index, for the making of the iterator
MOST_ENTRIES = 512  # of about 5 kB each


def global_generators(*, with_gpu: bool = False) -> dict[str, Any]:
    found = {"python": random, "torch": torch.default_generator}
    if numpy_random := sys.modules.get("numpy.random"):
        found["numpy"] = numpy_random
    if with_gpu and torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return found


def generators_in(owners: Mapping[str, object]) -> dict[str, Any]:
    """Return the generators among the owners' attributes."""
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += (numpy_random.Generator, numpy_random.RandomState)
    return {
        f"{owner_name}.{name}": value
        for owner_name, owner in owners.items()
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
    }


def states_of(generators: Mapping[str, Any]) -> States:
    """Bytes are quick to compare and to pickle, and `torch.load` takes them as weights only."""
    return {name: _encode(generator) for name, generator in generators.items()}


def set_states(generators: Mapping[str, Any], states: States) -> None:
    for name in states.keys() & generators.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif hasattr(generator, "setstate"):
            generator.setstate(marshal.loads(state))
        elif hasattr(generator, "set_state"):
            generator.set_state(_with_arrays(marshal.loads(state)))
        else:
            generator.bit_generator.state = _with_arrays(marshal.loads(state))


def global_states() -> States:
    return states_of(global_generators(with_gpu=True))


def set_global_states(states: States) -> None:
    set_states(global_generators(with_gpu=True), states)


def _encode(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        tensor = generator.get_state()
        return bytes(bytes_of(tensor))
    if hasattr(generator, "getstate"):
        state = generator.getstate()
    elif hasattr(generator, "get_state"):
        state = _without_arrays(generator.get_state(legacy=False))
    else:
        state = _without_arrays(generator.bit_generator.state)
    return marshal.dumps(state, 2)  # From version 3 on, equal values can give other bytes.


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return (state.tobytes(), state.dtype.str) if hasattr(state, "tobytes") else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return sys.modules["numpy"].frombuffer(*state) if isinstance(state, tuple) else state


class DrawLog:
    """The generators' states before those fetches of one pass that cannot be replayed without.

    A fetch needs an entry only if it draws from a generator that other code has drawn from since
    the loader last did, such as dropout on a CPU. So most passes have one or two entries.
    """

    def __init__(self, own_generators: Mapping[str, Any], recent: int) -> None:
        """`recent` is the number of latest fetches that can be replayed without those before."""
        self._own, self._recent_count = own_generators, recent
        self._entries: dict[int, States] = {}
        self._recent: dict[int, States] = {}
        self._left: States = {}  # as the loader's last draw has left each generator
        self.has_overflowed = False

    def begin_pass(self) -> None:
        self._entries, self._recent, self._left = {}, {}, {}

    @contextlib.contextmanager
    def recording(self, index: int) -> Iterator[None]:
        generators = self._generators()
        before = states_of(generators)
        yield
        after = states_of(generators)
        drawn = {name: state for name, state in before.items() if state != after[name]}
        self._recent.pop(index - self._recent_count, None)
        if not drawn:
            return
        self._recent[index] = drawn
        if needed := {name: s for name, s in drawn.items() if s != self._left.get(name)}:
            if len(self._entries) < MOST_ENTRIES:
                self._entries[index] = needed
            else:
                self.has_overflowed = True
        self._left |= {name: after[name] for name in drawn}

    def entry(self, index: int) -> States:
        return self._recent.get(index) or self._entries.get(index, {})

    def set(self, states: States) -> None:
        set_states(self._generators(), states)

    def own_states(self) -> States:
        return states_of(self._own)

    def state_dict(self) -> dict[str, Any]:
        return {"entries": dict(self._entries), "recent": dict(self._recent)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._entries, self._recent, self._left = dict(state["entries"]), dict(state["recent"]), {}

    def _generators(self) -> dict[str, Any]:
        return {**global_generators(), **self._own}
