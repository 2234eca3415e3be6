"""Keeps torchdata's `StatefulDataLoader` from drawing random numbers because of a restart.

Every new iterator of a data loader draws a seed. An undisturbed job makes one iterator in each
epoch, so an extra iterator would shift all later random numbers, such as dropout's. The patches go
on the loader's class, because the script may have given us only a wrapper around the loader.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from elastic_agent.runtime.state import generators


@contextlib.contextmanager
def not_started_by_state_dict() -> Iterator[None]:
    """Within this block, `state_dict` makes no iterator for a loader that has none yet.

    Such an iterator would also fix the order of the data before the script has called `set_epoch`.
    """
    if (loader_class := _loader_class()) is None:
        yield
        return
    state_dict = loader_class.state_dict

    def state_without_starting(loader: Any) -> Any:
        return (loader.next_iter_state or {}) if loader._iterator is None else state_dict(loader)

    loader_class.state_dict = state_without_starting
    try:
        yield
    finally:
        loader_class.state_dict = state_dict


def resume_without_drawing(restored: Iterable[object]) -> None:
    """Keep an iterator that resumes an epoch from advancing the restored random generators.

    These are the global generators, and any `torch.Generator` among the `restored` objects.
    """
    if (loader_class := _loader_class()) is None:
        return
    get_iterator = getattr(loader_class._get_iterator, "unpatched", loader_class._get_iterator)
    own_generators = [obj for obj in restored if isinstance(obj, torch.Generator)]

    @functools.wraps(get_iterator)
    def get_resumed_iterator(loader: Any) -> Any:
        with contextlib.ExitStack() as undo:
            if (saved := loader.next_iter_state) is not None:
                undo.enter_context(generators.preserved())
                for generator in own_generators:
                    undo.callback(generator.set_state, generator.get_state())
            iterator = get_iterator(loader)
        if saved and not loader.num_workers:
            # When torchdata rereads a stream to find its place, it counts those batches twice. The
            # next resume would then skip as many batches that were never trained on.
            iterator._num_yielded = saved["_num_yielded"]
        return iterator

    vars(get_resumed_iterator)["unpatched"] = get_iterator
    loader_class._get_iterator = get_resumed_iterator


def _loader_class() -> Any:
    return getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)
