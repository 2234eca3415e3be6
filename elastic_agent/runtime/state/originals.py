"""Preserves the identity of the objects inside the dicts that `restore` takes.

An *original* is a mutable object that was in such a dict, at any depth, when `restore` was called.
The script may hold other references to it, as an optimizer does to a parameter. So a snapshot notes
which of its objects are originals, and a restore fills the new process's originals with their
contents. An object that the script has put into the dict later is made anew. It must not be written
into the object whose place it took, which may be a constant that is still in use.
"""

import copyreg
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from types import FunctionType, ModuleType
from typing import Any

import torch

from elastic_agent.runtime.state import stateful

# Where an original was at the start: the dict's name, and then each key, index or attribute.
Place = tuple[str | int, ...]

# These types have no contents that can change or that are saved.
_ATOMS = (int, float, complex, str, bytes, type(None), type, FunctionType, ModuleType)


class Originals:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        """Construct this before the dicts among `objects` are restored or changed."""
        self.by_place: dict[Place, Any] = {}
        self.places: dict[int, Place] = {}  # by the objects' ids
        visited: dict[int, object] = {}
        for name, obj in objects.items():
            if stateful.is_plain_dict(obj):
                for key, value in _children(dict(obj)):
                    self._add((name, key), value, visited)

    def keep_only(self, places: Set[Place]) -> None:
        """Forget all other originals, so that objects that the script has dropped can be freed."""
        if self.by_place.keys() <= places:
            return
        self.by_place = {p: obj for p, obj in self.by_place.items() if p in places}
        self.places = {id(obj): place for place, obj in self.by_place.items()}

    def outside_of(self, keys: Mapping[str, Iterable[object]]) -> "Originals":
        """Return the originals that are not under `keys`, which lists keys for each dict's name."""
        left_out = {(name, repr(key)) for name in keys for key in keys[name]}
        rest = Originals({})
        rest.by_place = {p: obj for p, obj in self.by_place.items() if p[:2] not in left_out}
        return rest

    def fill(self, states: Iterable[dict[Any, Any]], copies: Mapping[Place, Any]) -> None:
        """Fill the originals from their unpickled `copies`, and put them back into `states`."""
        targets = {
            id(copy): self.by_place[place]
            for place, copy in copies.items()
            if place in self.by_place and type(self.by_place[place]) is type(copy)
        }
        filler = _Filler(targets)
        for state in states if targets else ():
            filler.visit(state)

    def _add(self, place: Place, obj: object, visited: dict[int, object]) -> None:
        if isinstance(obj, _ATOMS) or id(obj) in visited:
            return
        visited[id(obj)] = obj
        if not _is_a_value(obj):
            self.by_place[place], self.places[id(obj)] = obj, place
        for key, value in _children(obj):
            self._add((*place, key), value, visited)


def parameters_by_place(objects: Mapping[str, Any]) -> dict[Place, torch.Tensor]:
    """Parameters count as originals too, even if the script puts one into a dict only later."""
    return {
        (name, key): parameter
        for name, module in stateful.modules_among(objects).items()
        for key, parameter in module.named_parameters()
    }


class _Filler:
    def __init__(self, targets: Mapping[int, Any]) -> None:
        self._targets = targets  # the originals, by the ids of their copies
        # By id, each object that has been visited, and what takes its place. Keeping the object
        # itself keeps its id from being reused.
        self._visited: dict[int, tuple[Any, Any]] = {}

    def visit(self, copy: Any) -> Any:
        """Return the object that takes the place of an unpickled `copy`."""
        target = self._targets.get(id(copy), copy)
        is_singleton = id(copy) in self._targets and target is copy  # such as a logger
        if isinstance(copy, _ATOMS) or is_singleton:
            return copy
        if id(copy) not in self._visited:
            self._visited[id(copy)] = copy, target
            self._visited[id(copy)] = copy, self._fill(target, copy)
        return self._visited[id(copy)][1]

    def _fill(self, target: Any, copy: Any) -> Any:
        if not _is_open(copy):
            return target if target is copy else _fill_whole(target, copy)
        before = [value for _, value in _children(copy)]
        after = [self.visit(value) for value in before]
        if target is copy and all(old is new for old, new in zip(before, after, strict=True)):
            return copy
        if isinstance(copy, tuple):
            return tuple.__new__(type(copy), after)
        try:
            _set_children(target, copy, after)
        except Exception:  # Read-only containers each raise an error of their own.
            return copy
        return target


def _set_children(target: Any, copy: Any, children: list[Any]) -> None:
    if isinstance(copy, list | deque):
        target.clear()
        target.extend(children)
    elif isinstance(copy, dict):
        items = list(zip(copy, children, strict=True))
        for key, value in items[:1]:
            target[key] = value  # A read-only dict raises here, before it is cleared.
        target.clear()
        for key, value in items:
            target[key] = value
    else:
        if _is_pickled_as_it_is(copy):
            for name in _attributes(target).keys() - _attributes(copy).keys():
                object.__delattr__(target, name)
        for name, value in zip(_attributes(copy), children, strict=True):
            object.__setattr__(target, name, value)


def _is_a_value(obj: object) -> bool:
    """Whether `obj` is hashed by its contents, like a tuple or a path, and so must not change."""
    return type(obj).__hash__ not in (None, object.__hash__, torch.Tensor.__hash__)


def _is_open(obj: object) -> bool:
    """Whether an object's state is its items or attributes, which can be filled one by one."""
    if isinstance(obj, dict | list | deque | tuple):
        return True
    is_closed = stateful.is_stateful(obj) or hasattr(obj, "__setstate__")
    return not is_closed and not isinstance(obj, set) and bool(_attributes(obj))


def _children(obj: Any) -> Iterator[tuple[str | int, Any]]:
    if isinstance(obj, dict):
        for index, (key, value) in enumerate(obj.items()):
            # Other keys go by index: their `repr` may have an address, which a restart changes.
            yield repr(key) if isinstance(key, str | int) else index, value
    elif isinstance(obj, list | deque | tuple):
        yield from enumerate(obj)
    elif _is_open(obj):
        yield from _attributes(obj).items()


def _attributes(obj: object) -> dict[str, Any]:
    slots = vars(copyreg)["_slotnames"](type(obj))
    in_slots = {name: getattr(obj, name) for name in slots if hasattr(obj, name)}
    return {**getattr(obj, "__dict__", {}), **in_slots}


def _is_pickled_as_it_is(obj: object) -> bool:
    """False if the object's class may leave attributes out of a pickle on purpose."""
    methods = ("__getstate__", "__reduce__", "__reduce_ex__")
    return all(getattr(type(obj), m, None) is getattr(object, m, None) for m in methods)


def _fill_whole(target: Any, copy: Any) -> Any:
    """Return `target` with the state of `copy`, or else `copy`, if that kind cannot be filled."""
    numpy = sys.modules.get("numpy")
    if isinstance(target, torch.Tensor):
        _fill_tensor(target, copy)
    elif numpy and isinstance(target, numpy.ndarray):
        if (target.shape, target.dtype) != (copy.shape, copy.dtype) or not target.flags.writeable:
            return copy
        target[...] = copy
    elif hasattr(target, "bit_generator"):  # NumPy's `Generator`
        target.bit_generator.state = copy.bit_generator.state
    elif isinstance(target, set):
        target.clear()
        target.update(copy)
    elif isinstance(target, bytearray):
        target[:] = copy
    elif stateful.is_stateful(target):
        stateful.set_state(target, stateful.state_of(copy))
    elif hasattr(target, "__setstate__"):
        match copy.__reduce_ex__(4):
            case (_, _, state, *_) if state is not None:
                target.__setstate__(state)
            case _:
                return copy
    else:
        return copy
    return target


def _fill_tensor(target: torch.Tensor, copy: torch.Tensor) -> None:
    """Fill a subclass or a sparse tensor. `TensorBuilder` fills dense ones directly."""
    try:
        torch.utils.swap_tensors(target, copy)
    except RuntimeError:  # Autograd, or a weak reference, holds on to the tensor as it is.
        with torch.no_grad():
            target.copy_(copy)
