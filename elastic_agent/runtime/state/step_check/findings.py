"""Reads each step's signs in a side thread, and reports this rank's first bad step to the agent."""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple

from elastic_agent.runtime.state.step_check.signs import Signs, SignsReadout
from elastic_agent.runtime.threads import in_thread

READ_EVERY = 0.2  # seconds
_REMEMBERED = 256  # steps, as the side thread may be that far past a snapshot that is being checked


class Finding(NamedTuple):
    """The fields of the job's `BadStep` record, which explains them."""

    kind: str
    after: int
    step: int
    seen_at: int
    evidence: str
    what: str
    inputs: str = ""


class Findings:
    """Any thread may call the methods."""

    def __init__(
        self,
        step: int,
        *,
        send: Callable[[Finding], None],
        may_be_garbage: Callable[[], bool],
        is_over: threading.Event,
    ) -> None:
        self._send, self._may_be_garbage, self._is_over = send, may_be_garbage, is_over
        self.first: Finding | None = None
        self.finite_at = step  # the last step at which all weights were found to be finite
        self.recent: deque[Signs] = deque(maxlen=_REMEMBERED)  # of the last steps that were read
        self._unread: deque[SignsReadout] = deque()
        self._lock = threading.RLock()
        self._reader = in_thread(self._keep_reading)

    def read_later(self, readout: SignsReadout) -> None:
        self._unread.append(readout)

    def read(self, is_cancelled: Callable[[], bool], until: float = math.inf) -> None:
        """Read the signs of the steps up to `until`. This waits for the GPU, until cancelled."""
        with self._lock:
            while self._unread and not self.first and self._unread[0].first_step <= until:
                if (steps := self._unread[0].read(is_cancelled)) is None:
                    return
                self._unread.popleft()
                for signs in steps:
                    self.recent.append(signs)
                    if not math.isfinite(signs.parameters):
                        self.report(self._from_signs(signs))

    def judge(self, step: int, problem: str | None) -> bool:
        """Return whether the state at `step` is good, given the result of its inspection."""
        if problem:
            self.read(self._is_over.is_set, until=step)  # The signs may show an earlier step.
            self.report_non_finite(step, problem)
        if problem != "" or (self.first and self.first.step <= step):
            return False
        self.finite_at = step
        return True

    def report_non_finite(self, step: int, problem: str) -> None:
        """Report a full check that has failed. `problem` is "" if it failed on another rank."""
        with self._lock:
            signs = next((one for one in self.recent if one.step == step), None)
            if signs and signs.own_fault:
                self.report(_of_origin(signs, seen_at=step))
            else:
                evidence, after = "state" if problem else "none", min(self.finite_at, step - 1)
                self.report(Finding("non_finite", max(after, 0), step, step, evidence, problem))

    def report(self, finding: Finding) -> None:
        with self._lock:
            # An aborted collective returns garbage, which is no fault of the step.
            if not (self.first or self._may_be_garbage()):
                self.first = finding
                self._send(finding)

    def join(self) -> None:
        """Wait for the side thread: its return from torch during the interpreter's exit aborts."""
        futures.wait([self._reader], timeout=1)

    def _keep_reading(self) -> None:
        while not self._is_over.wait(READ_EVERY):
            self.read(is_cancelled=lambda: True)

    def _from_signs(self, signs: Signs) -> Finding:
        if not signs.own_fault:
            what = "the parameters are not finite"
            return Finding("non_finite", signs.after, signs.step, signs.step, "state", what)
        # A few parameters may show a fault one step late, when it has spread to every rank's loss.
        before = self.recent[-min(len(self.recent), 2)]
        is_late = before.own_fault and before.step > self.finite_at
        return _of_origin(before if is_late else signs, seen_at=signs.step)


def _of_origin(signs: Signs, seen_at: int) -> Finding:
    return Finding(
        "non_finite", signs.after, signs.step, seen_at, "origin", signs.own_fault, signs.inputs
    )
