"""Has a worker run the user's files as the job has read them, whatever is on the disk now.

Nothing is copied to another path, so `__file__` and `sys.path` are as usual. A file that is
unchanged is loaded by Python in the ordinary way. `elastic_agent.code.exchange` is the other end.
"""

from __future__ import annotations

import os
import sys

from .kept import VARIABLE, KeptFiles
from .modules import serve_modules
from .opening import serve_files
from .script import serve_script


def install() -> bool:
    """Return whether the worker's own Python processes need these hooks too."""
    if not (where := os.environ.pop(VARIABLE, "")):
        return False
    try:
        kept = KeptFiles(where)
    except OSError as error:  # A wrapper has put this worker in another container.
        print(
            f"[resilient] warning: this worker runs its files as they are now: {error}.",
            file=sys.stderr,
        )
        return False
    sys.addaudithook(kept.audit)
    serve_modules(kept)
    serve_script(kept)
    if kept.edited or (kept.configuration and not kept.is_first_round):
        serve_files(kept)
    if kept.edited:  # A data loader's spawned process, say, imports the script again.
        os.environ[VARIABLE] = where
    return bool(kept.edited)
