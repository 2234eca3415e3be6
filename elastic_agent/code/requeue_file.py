"""Saves the kept code in a file, so that it outlasts the agents when the job is requeued."""

import json
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from elastic_agent.code import Files, transfer

log = logging.getLogger(__name__)


class RequeueFile:
    """Every method blocks."""

    def __init__(self, path: Path, *, is_requeued: bool) -> None:
        self._path, self._is_requeued = path, is_requeued

    def load(self) -> Files | None:
        if not self._is_requeued:
            return None
        try:
            with open(self._path, "rb") as file:
                if os.fstat(file.fileno()).st_uid != os.getuid():
                    raise PermissionError("another user owns it")
                return transfer.from_json(json.load(file))
        except (OSError, ValueError) as error:
            message = "the job runs its files as they are now: cannot read %s (%s)."
            log.warning(message, self._path, error)
            return None

    def save(self, files: Files) -> None:
        try:
            # A temporary file has mode 600, so other users cannot read the code.
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as pending:
                json.dump(transfer.to_json(files), pending)
            os.replace(pending.name, self._path)
        except OSError as error:
            log.warning("a requeue would run the files as they are then: %s.", error)

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
