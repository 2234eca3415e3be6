"""Copies stdin to stdout, for a process that outlives the agent and still writes to its pipe.

Without a reader, that process would die of SIGPIPE at its next line. This file is run as
`python -I -S relay.py`, so it imports the standard library only. It ends when the pipe is closed.
"""

import os
import select
from contextlib import suppress


def main() -> None:
    os.set_blocking(0, True)
    with suppress(OSError):  # a pseudo-terminal's way to say "end of file"
        while data := os.read(0, 1 << 16):
            with suppress(OSError):  # The console is gone, which must not end the writer.
                write(data)


def write(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(1, data) :]
        except BlockingIOError:
            select.select([], [1], [])


if __name__ == "__main__":
    main()
