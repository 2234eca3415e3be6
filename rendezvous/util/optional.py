"""Work that a job can do without, such as a log or warm start. Its failure is only a warning."""

import contextlib
import logging
from collections.abc import Awaitable, Iterator

from rendezvous.util.aio import forever

log = logging.getLogger(__name__)


@contextlib.contextmanager
def warning_on_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s has failed (%r). The job continues without it.", what, error)


async def optional(what: str, work: Awaitable[object]) -> None:
    """Run `work` and then wait for ever, so that neither its end nor its failure ends a `race`."""
    with warning_on_failure(what):
        await work
    await forever()
