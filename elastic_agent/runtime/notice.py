"""Messages that must reach the user, however the script has set up `logging`."""

import sys


def notice(text: str) -> None:
    sys.stderr.write(f"[resilient] {text}\n")
    sys.stderr.flush()
