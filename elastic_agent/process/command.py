"""Running a command with a time limit, such as a health check."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from elastic_agent.process.kept_process import Exit, KeptProcess, Program
from elastic_agent.process.streams import Stream
from elastic_agent.process.threads import in_thread
from rendezvous.util.aio import within
from rendezvous.util.text import duration, printable, signal_name


async def run_command(
    argv: Sequence[str],
    *,
    limit: float,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    fds: Mapping[int, int] | None = None,
) -> str | None:
    """Return None if the command exits 0 within `limit` seconds, else one short line on why not.

    No shell is involved. `env` is added to the agent's variables, and `fds` maps extra descriptors
    of the command to ours. All descendants are killed when it ends, times out or is cancelled.
    """
    if not argv:
        return "cannot be run: the command is empty"
    with ExitStack() as stack:
        try:
            output = Stream()
            stack.callback(output.close)
            source = _pipe_of(stdin)
            stack.callback(os.close, source)
            fds = {0: source, 1: output.inlet, 2: output.inlet, **(fds or {})}
            process = KeptProcess(Program(argv, {**os.environ, **(env or {})}, fds))
        except (OSError, UnicodeError) as error:
            return f"cannot be run: {printable(str(error))}"
        try:
            if not await within(limit, process.ended()):
                return f"did not finish within {duration(limit)}"
            return _describe_failure(await process.ended(), output.last_line())
        finally:
            await process.stop(signal.SIGKILL, 0)


def _pipe_of(data: bytes) -> int:
    source, inlet = os.pipe()

    def fill() -> None:
        with suppress(BrokenPipeError), open(inlet, "wb") as file:
            file.write(data)

    in_thread(fill).cancel()  # Nobody waits for the thread, which ends when the pipe is closed.
    return source


def _describe_failure(ended: Exit, last_line: str) -> str | None:
    if ended.unrunnable:
        return f"cannot be run: {printable(ended.unrunnable)}"
    if ended.exit_code == 0:
        return None
    killed = ended.signal and f"was killed by {signal_name(ended.signal)}"
    how = killed or f"exited with code {ended.exit_code}"
    return f"{how}: {last_line}" if last_line else how
