"""Temporarily overrides methods and attributes of single objects."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


class Patches(contextlib.ExitStack):
    """Overrides that are undone together."""

    def replace(self, owner: object, name: str, value: object) -> None:
        self.enter_context(replaced(owner, name, value))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper` called with the original method, followed by the caller's arguments."""
        self.replace(owner, name, partial(wrapper, getattr(owner, name)))


def do_nothing(*_: object, **__: object) -> None:
    pass
