"""Logs the random generators that a data loader draws from in the training process."""

import _random
import ctypes
import marshal
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch

from elastic_agent.runtime.state.generators import is_generator

T = TypeVar("T")
States = dict[str, bytes]  # by the generator's name

START = -1  # the batch index under which the creation of the iterator is logged
MAX_ENTRIES = 512  # for one pass, at about 5 kB each


def global_generators(*, with_gpu: bool = False) -> dict[str, Any]:
    found = {"python": random, "torch": torch.default_generator}
    if numpy_random := sys.modules.get("numpy.random"):
        found["numpy"] = numpy_random
    if with_gpu and torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return found


def generators_in(owners: Mapping[str, object]) -> dict[str, Any]:
    """Return the generators among the owners' attributes."""
    return {
        f"{owner_name}.{name}": value
        for owner_name, owner in owners.items()
        for name, value in getattr(owner, "__dict__", {}).items()
        if is_generator(value) and not isinstance(value, random.SystemRandom)
    }


def states_of(generators: Mapping[str, Any]) -> States:
    """Encode states as bytes, which are quick to compare and load with `weights_only=True`."""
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
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
    if hasattr(generator, "getstate"):
        state = generator.getstate()
    elif hasattr(generator, "get_state"):
        state = _without_arrays(generator.get_state(legacy=False))
    else:
        state = _without_arrays(generator.bit_generator.state)
    return marshal.dumps(state, 2)  # From version 3 on, equal values can give other bytes.


def _reader_of(generator: Any) -> Callable[[], bytes]:
    """Return a quick function whose result changes when the generator's state does.

    Python's and NumPy's global generators take tens of microseconds to return their state, and are
    usually unchanged. So the memory of their Mersenne Twisters is read directly.
    """
    if generator is random:
        twister, header = vars(random)["_inst"], object.__basicsize__
        size = _random.Random.__basicsize__ - header
        return partial(ctypes.string_at, id(twister) + header, size)
    if hasattr(generator, "get_bit_generator"):  # the module `numpy.random`
        bits = generator.get_bit_generator()
        if type(bits) is generator.MT19937:  # The state is 624 words, and a position among them.
            return lambda: ctypes.string_at(bits.ctypes.state_address, 625 * 4)
    return partial(_encode, generator)


class _Watched:
    """Caches a generator's encoded state until the generator changes."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._read = generator, _reader_of(generator)
        self._seen = self._state = b""

    def state(self) -> bytes:
        if (seen := self._read()) != self._seen:
            is_encoded = isinstance(self._generator, torch.Generator)
            self._seen, self._state = seen, seen if is_encoded else _encode(self._generator)
        return self._state


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return (state.tobytes(), state.dtype.str) if hasattr(state, "tobytes") else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return sys.modules["numpy"].frombuffer(*state) if isinstance(state, tuple) else state


class DrawLog:
    """Logs the generator states that are needed to replay the fetches of one pass.

    A fetch needs an entry only if other code, such as dropout on a CPU, has drawn from the same
    generator since the loader last did. So most passes have one or two entries.
    """

    def __init__(self, own_generators: Mapping[str, Any], recent: int) -> None:
        """The last `recent` fetches are always logged, so that a replay can skip earlier ones."""
        self._own, self._recent_count = own_generators, recent
        self.has_overflowed = False
        self.begin_pass()

    def begin_pass(self) -> None:
        self._entries: dict[int, States] = {}
        self._recent: dict[int, States] = {}
        self._left: States = {}  # each generator's state after the loader's last draw from it
        self._watched = {name: _Watched(each) for name, each in self._generators().items()}

    def record(self, index: int, fetch: Callable[..., T], *args: Any) -> T:
        """Call `fetch`, and log the prior state of each generator that it draws from."""
        before = [watched.state() for watched in self._watched.values()]
        result = fetch(*args)
        after = [watched.state() for watched in self._watched.values()]
        self._recent.pop(index - self._recent_count, None)
        if after != before:
            self._note(index, zip(self._watched, before, after, strict=True))
        return result

    def _note(self, index: int, states: Iterable[tuple[str, bytes, bytes]]) -> None:
        moved = {name: (before, after) for name, before, after in states if before != after}
        drawn = {name: before for name, (before, _) in moved.items()}
        self._recent[index] = drawn
        if needed := {name: s for name, s in drawn.items() if s != self._left.get(name)}:
            if len(self._entries) < MAX_ENTRIES:
                self._entries[index] = needed
            else:
                self.has_overflowed = True
        self._left |= {name: after for name, (_, after) in moved.items()}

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
