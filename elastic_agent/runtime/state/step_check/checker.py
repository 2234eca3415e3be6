"""Runs one rank's checks at the right moments, and halts the training after a bad step.

check                        when                                           waits for the GPU
a few values                 at every step; a side thread reads them        no
all weights, and replicas    on every snapshot, in the side thread          no
all weights, and replicas    before a trainer's own save, and at the end    yes
all weights and gradients    at every step of a trial                       yes
"""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.errors import BadStepError, Cancelled
from elastic_agent.runtime.snapshot_server.client import Attachment
from elastic_agent.runtime.state import optimizer_steps, sharding
from elastic_agent.runtime.state.skipping import Ranges, SkippedStep, are_alike, is_among
from elastic_agent.runtime.state.step_check.findings import Finding, Findings
from elastic_agent.runtime.state.step_check.replicas import Replicas, Vote, digests_of
from elastic_agent.runtime.state.step_check.signs import Observer, PendingSigns, Signs, SignsReadout
from elastic_agent.runtime.state.step_check.weights import Selection, Weights
from elastic_agent.runtime.store_collectives import StoreCollectives

_HALT_WAIT = 120.0  # seconds to wait for the agent to stop this worker
_LAST_WORDS_WAIT = 0.5  # for the GPU, in a worker that is failing
# A GPU's signs go to the host this often, at the same commits on every rank. So no rank halts for a
# step of which another rank, which then waits for it, has yet to send the signs.
_STEPS_IN_A_READOUT = 8

_Selected = tuple[Selection, dict[str, list[str]]]  # and `Inspection.replicated`


class Inspection(NamedTuple):
    """The check of one snapshot."""

    passes: Callable[[], bool]  # for any thread
    is_quick: bool  # `passes` has no tensor to read
    replicated: dict[str, list[str]]  # the snapshot's names of replicated tensors, by group


class StepChecker:
    """Unless noted, call the methods from the training thread, with the rank's GPU current."""

    def __init__(
        self,
        attachment: Attachment,
        collectives: StoreCollectives,
        step: int,
        skipped: Ranges,
        *,
        may_be_garbage: Callable[[], bool],
    ) -> None:
        """`step` is the restored step, and `skipped` are the steps whose updates are left out."""
        rules, self._attachment, self._rank = attachment.step_rules, attachment, collectives.rank
        self._is_checked, self._skipped = rules["is_checked"], skipped
        self._compares_replicas = (
            self._is_checked and rules["compares_replicas"] and collectives.size > 1
        )
        # The bad step that this round repeats, until it has passed.
        self._on_trial = rules["trial"] and self._is_checked and rules["trial"]["bad_step"]
        self._wants_a_snapshot = self._has_same_inputs = False
        self._is_cut_off = threading.Event()
        self._weights, self._replicas = Weights(self._is_cut_off.is_set), Replicas()
        self._observer, self._parameters_chosen_at = Observer(), 0
        self._findings = Findings(
            step, send=self._report, may_be_garbage=may_be_garbage, is_over=self._is_cut_off
        )
        self._first_step = self._step = self._identical_at = step
        self._unsent: list[PendingSigns] = []
        self._skip: SkippedStep | None = None
        self._sum_before_skip: float | None = None
        self._connect, self._timeout = collectives.clone, collectives.timeout
        self._collectives: StoreCollectives | None = None  # the training thread's own connection
        self._meetings = 0
        self._selected: tuple[object, _Selected] | None = None  # with the layout that it is for

    @property
    def trial_until(self) -> int:
        """Up to this step the restored snapshot must be kept, for the next trial."""
        return int(self._on_trial["seen_at"]) - 1 if self._on_trial else 0

    def watch(self, objects: Mapping[str, Any]) -> None:
        """Call this once the objects are restored, before the first step."""
        if self._is_checked or self._skipped:
            self._weights.watch(objects)
            optimizer_steps.intercept(self._before_update)
            self._begin_step()

    def end_step(self, step: int) -> None:
        """Call this at each commit. Halts if this step or an earlier one is known to be bad."""
        if step > self._step:
            after, self._step = self._step, step
            if self._skipped and not are_alike(after, step, self._skipped):
                self._say(
                    f"warning: steps {after + 1} to {step} share one commit, so "
                    f"{'all' if self._skip else 'none'} of their updates are skipped."
                )
            if self._skip:
                self._end_skip(self._skip)
            if self._is_checked:
                self._observe(after, step)
            self._begin_step()
        self.halt_if_bad()

    def wants_a_snapshot(self) -> bool:
        """Whether a trial needs a snapshot of this commit. All ranks get the same answer, once."""
        is_wanted, self._wants_a_snapshot = self._wants_a_snapshot, False
        return is_wanted

    def inspect(
        self, tensors: Mapping[str, torch.Tensor], copy_of: Callable[[str], torch.Tensor]
    ) -> Inspection:
        """Begin to check a snapshot of `tensors`, whose copies on the host `copy_of` returns."""
        if not self._is_checked:
            return Inspection(lambda: True, True, {})
        self._send_signs()
        step, (selection, replicated) = self._step, self._select(tensors)
        complete = self._weights.inspect_snapshot(selection, copy_of)
        is_quick = not (selection.copied or selection.live)
        return Inspection(lambda: self._findings.judge(step, complete()), is_quick, replicated)

    def accepts_replicas(
        self,
        step: int,
        vote: Vote,
        *,
        any_differs: bool,
        discard: Callable[[], None] = lambda: None,
    ) -> bool:
        """Return whether the state may be kept. All ranks call this after a vote, in any thread.

        If it may not, every rank calls `discard` before any rank reports the drift.
        """
        vote.forget()
        if not any_differs:
            self._identical_at = max(self._identical_at, step)
            return True
        if (standing := vote.count()) == "by design":
            self._compares_replicas = False
            self._say("the replicas differ, as with local SGD, so they are no longer compared.")
            return True
        discard()
        vote.wait_for_all()
        evidence = {"odd": "origin", "paired": "state"}.get(standing, "none")
        after = min(self._identical_at, step - 1)
        self._findings.report(Finding("drift", after, step, step, evidence, "the replicas differ"))
        return False

    def before_own_save(self, step: int) -> None:
        """Halt unless the state is good on every rank. All ranks must call this."""
        self.end_step(step)
        if self._is_checked:
            self._check_together()
        if self._compares_replicas:
            self._compare_live(f"saving/{self._meetings}", self._replicated())
        self.halt_if_bad()

    def skips(self, step: int) -> bool:
        return is_among(step, self._skipped)

    def is_finite(self) -> bool:
        """Check this rank's weights, and report nothing. This waits for the GPU."""
        return not (self._is_checked and self._weights.inspect_now())

    def at_end(self, timeout: float) -> None:
        """Check the steps since the last snapshot. Wait `timeout` seconds for other replicas."""
        findings = self._findings
        self._send_signs()
        findings.read(self._is_cut_off.is_set)
        if self._is_checked and findings.recent and not findings.first:
            # Weights that the script has changed since its last commit are no step's result.
            is_as_committed = self._sum_of_parameters() == findings.recent[-1].parameters
            if is_as_committed and findings.finite_at != self._step:
                findings.judge(self._step, self._weights.inspect_now())
            groups = self._replicated() if self._identical_at != self._step else {}
            if groups and not findings.first:
                collectives = self._own_collectives()
                collectives.timeout, collectives.cancels_at_timeout = timedelta(0, timeout), True
                self._compare_live(f"ending/{self._step}", groups if is_as_committed else {})
        self.halt_if_bad()

    def before_failing(self) -> None:
        """Report a bad step that the script may have noticed first, and raised an error for."""
        deadline = time.monotonic() + _LAST_WORDS_WAIT
        with contextlib.suppress(Exception):  # The worker's own error matters more.
            self._send_signs()
            self._findings.read(lambda: time.monotonic() > deadline)

    def halt_if_bad(self) -> None:
        """Wait for the agent to end the round. Without an agent, raise."""
        if (found := self._findings.first) is None:
            return
        if not (self._attachment.is_the_agents and self._is_cut_off.wait(_HALT_WAIT)):
            what = f"on rank {self._rank}, {found.what}" if found.what else "see the other ranks"
            raise BadStepError(
                f"step {found.step} went wrong: {what}. No state from that step on is saved."
            )

    def cut_off(self) -> None:
        """Any thread may call this."""
        self._is_cut_off.set()
        if self._collectives:
            self._collectives.cancel()

    def close(self) -> None:
        self._observer.stop()
        optimizer_steps.stop_intercepting(self._before_update)
        self._is_cut_off.set()
        self._findings.join()

    def _select(self, tensors: Mapping[str, torch.Tensor]) -> _Selected:
        """Find the watched tensors in a snapshot. Most snapshots have them where the last had."""
        compares = self._compares_replicas and self._step != self._first_step
        layout = list(tensors), self._weights.changes, compares
        if self._selected and self._selected[0] == layout:
            return self._selected[1]
        names = {_identity(tensor): name for name, tensor in tensors.items()}
        selection = self._weights.select(lambda tensor: names.get(_identity(tensor)))
        replicated = {
            group: [name for tensor in parts if (name := names.get(_identity(tensor)))]
            for group, parts in self._replicated().items()
        }
        self._selected = None if selection.live else (layout, (selection, replicated))
        return selection, replicated

    def _begin_step(self) -> None:
        self._skip = None
        if self._skipped and is_among(self._step + 1, self._skipped):
            self._skip = SkippedStep(self._weights.modules)
            self._sum_before_skip = self._sum_of_parameters()
        if self._is_checked:
            # A skipped step may well have a bad loss, which then explains nothing.
            self._observer.begin_step(bool(self._on_trial), bool(self._skip))

    def _before_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        is_watched = self._weights.note_step(optimizer)
        if self._skip and is_watched:
            return self._skip.before_update(optimizer, args, kwargs)
        return None

    def _end_skip(self, skip: SkippedStep) -> None:
        skip.end()
        if not skip.has_met_an_optimizer and self._sum_of_parameters() != self._sum_before_skip:
            raise BadStepError(
                f"the update of step {self._step} was to be skipped, but the parameters have "
                "changed. Only the uncompiled step() of a torch.optim.Optimizer can be skipped."
            )
        self._say(f"the update of step {self._step} is skipped.")

    def _sum_of_parameters(self) -> float | None:
        """Sum the few parameters that are watched at every step. This waits for the GPU."""
        if self._weights.changes != self._parameters_chosen_at:
            self._choose_parameters(wait=True)
        signs = self._read_now(self._observer.end_step(self._step, self._step))
        return signs.parameters if signs else None

    def _read_now(self, pending: PendingSigns) -> Signs | None:
        steps = SignsReadout([pending]).read(self._is_cut_off.is_set)
        return steps[0] if steps else None

    def _send_signs(self) -> None:
        if unsent := self._unsent:
            self._unsent = []
            self._findings.read_later(SignsReadout(unsent))

    def _choose_parameters(self, *, wait: bool) -> None:
        if self._weights.settle(wait=wait):
            self._parameters_chosen_at = self._weights.changes
            self._observer.choose_parameters(self._weights.finite_at_first())

    def _observe(self, after: int, step: int) -> None:
        if self._weights.changes != self._parameters_chosen_at:
            self._choose_parameters(wait=False)
        pending = self._observer.end_step(after, step)
        if not self._on_trial:
            self._unsent.append(pending)
            if not pending.on_gpu or len(self._unsent) == _STEPS_IN_A_READOUT:
                self._send_signs()
        elif signs := self._read_now(pending):
            self._findings.recent.append(signs)
            self._check_trial_step(self._on_trial, signs)

    def _check_trial_step(self, bad: Mapping[str, Any], signs: Signs) -> None:
        if (signs.step, self._rank) == (bad["step"], bad["rank"]):
            self._has_same_inputs = bool(signs.inputs) and signs.inputs == bad["inputs"]
        self._check_together()
        if self._findings.first or self._is_cut_off.is_set():
            return
        # Keep the last good step, which a job that fails will save, and the step that has passed.
        has_passed = signs.step >= bad["seen_at"]
        self._wants_a_snapshot = has_passed or signs.step == bad["after"]
        if has_passed:
            self._on_trial = None
        if has_passed and self._rank == 0:
            result = {"has_same_inputs": self._has_same_inputs}
            self._attachment.snapshot_server.report("trial passed", result)

    def _check_together(self) -> None:
        """Check all weights, and halt if any rank's are bad."""
        findings, self._meetings = self._findings, self._meetings + 1
        good_before = findings.finite_at
        self._send_signs()
        is_bad = not findings.judge(self._step, self._weights.inspect_now())
        with contextlib.suppress(Cancelled):
            flags = [int(is_bad), int(self._has_same_inputs)]
            any_is_bad, same = self._own_collectives().maximum(f"check/{self._meetings}", flags)
            self._has_same_inputs = bool(same)
            if any_is_bad:
                findings.finite_at = good_before
                findings.report_non_finite(self._step, "")
        self.halt_if_bad()

    def _compare_live(self, topic: str, groups: Mapping[str, list[torch.Tensor]]) -> None:
        collectives = self._own_collectives()
        with contextlib.suppress(Cancelled):
            # Frozen weights are left to the snapshots: under PEFT they dwarf what is saved.
            trained = {
                name: [p for p in parts if p.requires_grad] for name, parts in groups.items()
            }
            vote = Vote(collectives, topic, digests_of(trained))
            [any_differs] = collectives.maximum(topic, [int(vote.differs)])
            self.accepts_replicas(self._step, vote, any_differs=bool(any_differs))

    def _own_collectives(self) -> StoreCollectives:
        if self._collectives is None:
            self._collectives = self._connect()
            self._collectives.timeout = self._timeout
        if self._is_cut_off.is_set():
            self._collectives.cancel()
        return self._collectives

    def _replicated(self) -> dict[str, list[torch.Tensor]]:
        if not self._compares_replicas or self._step == self._first_step:
            return {}
        return self._replicas.groups(self._weights.parameters.values())

    def _report(self, finding: Finding) -> None:
        self._attachment.snapshot_server.report(
            "bad step", finding._asdict() | {"rank": self._rank}
        )

    def _say(self, text: str) -> None:
        if self._rank == 0:
            notice(text)


def _identity(tensor: torch.Tensor) -> object:
    """A parameter shares its memory with its entry in a `state_dict`."""
    local = sharding.local_of(tensor)
    return local.data_ptr(), local.numel(), local.dtype
