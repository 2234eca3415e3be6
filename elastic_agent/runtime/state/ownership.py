"""Who owns a checkpoint folder: the live job that claims it, and the runs that have used it."""

import atexit
import contextlib
import os
import socket
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.checkpoints import json_lines
from elastic_agent.runtime.checkpoints.access import exists, is_lasting
from elastic_agent.runtime.checkpoints.claim import Claim
from elastic_agent.runtime.checkpoints.files import METADATA, index_file
from elastic_agent.runtime.checkpoints.folder import OUR_STEP, Folder, is_earlier
from elastic_agent.runtime.checkpoints.parts import MismatchError
from elastic_agent.runtime.run import is_this_run, run_id
from elastic_agent.runtime.snapshot_server.client import Attachment
from elastic_agent.runtime.state.disk_access import DiskAccess
from elastic_agent.runtime.store_collectives import StoreCollectives
from elastic_agent.runtime.threads import in_thread

CATCH_UP_EVERY = 1.0  # seconds


class Ownership:
    """Every rank has an instance, but only rank 0 reads the folder's log of runs."""

    def __init__(self, folder: Path, label: str = "") -> None:
        """Trainings that have different labels can share a folder."""
        self.folder = folder
        self._log = folder / f"_resilient{label}_runs.jsonl"
        self.skip_log = folder / f"_resilient{label}_skips.jsonl"
        self._claims = str(folder / f"_resilient{label}_claim_")
        self._owner = run_id() or f"{socket.gethostname()}-{os.getpid()}"
        self._claim = Claim(self._claims, self._owner, "worker")
        self._undone_steps: list[int] = []
        self._is_released = threading.Event()
        self.launches: list[dict[str, Any]] = []  # the earliest first

    def acquire(
        self, attachment: Attachment, collectives: StoreCollectives, disk: DiskAccess
    ) -> None:
        """Claim the folder. Call this on every rank: all raise if the job must not use it."""
        self._undone_steps = attachment.resume_rules["undone_steps"]
        if collectives.rank == 0:
            atexit.register(self.release)
            collectives.put("refusal", disk.attempt(self._claim_folder, self.folder) or "")
        if refusal := collectives.get("refusal"):
            raise MismatchError(refusal)
        if collectives.rank in (0, collectives.size - 1):  # two nodes, as one may be lost
            attachment.snapshot_server.keep_claim(self._claims, self._owner)

    def catch_up(self, folder: Folder, writer: str) -> Future[None]:
        """Take `folder` over in the background. For rank 0, if the restore could not do so.

        The thread retries until the disk is back, and yields to a later round or another job.
        """

        def take_over() -> None:
            if refusal := self._claim_folder():
                notice(f"warning: {refusal}")
            elif not (is_earlier(writer, folder.writer()) or self._is_released.is_set()):
                folder.take_over(writer)

        def keep_trying() -> None:
            while not self._is_released.wait(CATCH_UP_EVERY):
                with contextlib.suppress(OSError):
                    take_over()
                    return

        return in_thread(keep_trying)

    def release(self) -> None:
        self._is_released.set()
        self._claim.release()
        atexit.unregister(self.release)

    @property
    def own_launch(self) -> dict[str, Any] | None:
        """This run's record. There is none until its first round has chosen what to begin from."""
        return next((one for one in reversed(self.launches) if is_this_run(one["run"])), None)

    def accepts(self, saved_by: str) -> bool:
        """A new run accepts any run's checkpoints, and then only its own and `began_from`'s."""
        launch = self.own_launch
        return launch is None or saved_by in (launch["run"], launch["began_from"])

    def continue_from(self, saved_by: str) -> None:
        """Accept an earlier run's checkpoints from now on, as the job rolls back to one."""
        if (launch := self.own_launch) and not self.accepts(saved_by):
            self.launches.append(launch | {"began_from": saved_by})
            json_lines.append(self._log, self.launches[-1])

    def is_undone(self, step: int, saved_by: str) -> bool:
        """Whether the checkpoint was saved by a code update that has been rolled back."""
        return step in self._undone_steps and saved_by in ("", run_id())

    def note_launch(self, *, began_from: str | None, asked: str | bool | None) -> None:
        """Log this run, the run that it `began_from`, and what the script `asked` to resume."""
        launch = {
            "run": run_id(),
            "script": os.path.basename(sys.argv[0]),
            "asked": asked,
            "began_from": began_from,
        }
        if self.own_launch or self.launches[-1:] == [launch]:
            return
        try:
            json_lines.append(self._log, launch)
        except OSError as error:
            if not is_lasting(error):
                raise

    def _claim_folder(self) -> str:
        """Claim the folder and read its log. Return the reason if the job must not use it."""
        folder = self.folder
        has_parts = exists(folder / METADATA) or exists(index_file(folder, 0))
        if has_parts or OUR_STEP.fullmatch(folder.name):
            return (
                f"{folder} is one step of a checkpoint folder. To resume from the newest step, "
                f"give {folder.parent}. To go back to this one, copy it into a new folder, and "
                "give that."
            )
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if rival := self._claim.acquire():
            return (
                f"{folder} is in use by another job ({rival}). Give each job a folder of its own, "
                "or wait for that job to end."
            )
        self.launches = json_lines.read(self._log)
        return ""
