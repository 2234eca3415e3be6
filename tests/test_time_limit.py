import asyncio
import signal

import pytest

from tests.simulation import clock


@pytest.mark.timeout(240)  # so that the signal has its handler under `--timeout 0` too
@pytest.mark.parametrize("run", [asyncio.run, clock.run], ids=["real", "simulated"])
def test_a_test_that_runs_out_of_time_inside_a_task_is_ended_and_not_that_task_alone(run):
    async def runs_out_of_time():
        signal.raise_signal(signal.SIGALRM)

    async def main():
        await asyncio.gather(runs_out_of_time(), return_exceptions=True)

    with pytest.raises(SystemExit, match="Timeout"):
        run(main())
