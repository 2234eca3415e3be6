import asyncio
import sys

import pytest

from rendezvous.util.aio import forever, within


async def cancelled(work):
    task = asyncio.ensure_future(work)
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()


def test_a_limit_that_runs_out_does_not_cut_a_cancelled_tasks_cleanup_short():
    answers = []

    async def work():
        try:
            await forever()
        finally:
            answers.append(await within(0, forever()))

    assert asyncio.run(cancelled(work()))
    assert answers == [False]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="its tasks do not count cancellations")
def test_a_limit_that_runs_out_does_not_swallow_a_cancellation():
    assert asyncio.run(cancelled(within(0, forever())))
