"""Keeps a fingerprint of the step after each snapshot, and compares it if that step is repeated.

The ranks agree on the outcome, and rank 0 tells its agent. If the same inputs gave other outputs,
the arbiter may restart the job cold or fail it. Until it does, all ranks wait, and the rank that
saw the difference seals no snapshot, so that the next round restores the same step again.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from functools import partial
from typing import Any

import torch

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.errors import last_line
from elastic_agent.runtime.snapshot_server.client import AgentAttachment
from elastic_agent.runtime.state import optimizer_steps
from elastic_agent.runtime.state.resume_check.comparison import Comparison, compare
from elastic_agent.runtime.state.resume_check.fingerprint import Fingerprint
from elastic_agent.runtime.state.resume_check.hidden_state import HiddenState
from elastic_agent.runtime.state.resume_check.module_calls import HookBudget, module_calls
from elastic_agent.runtime.state.resume_check.observation import Observation
from elastic_agent.runtime.state.sources import Restored
from elastic_agent.runtime.store_collectives import StoreCollectives
from elastic_agent.runtime.threads import SideThread, done

_MOST_MODULES = 4
_HALT_WAIT = 120.0  # seconds to wait for the agent to stop this worker


class ResumeChecker:
    """Unless noted, call the methods from the training thread, with the rank's GPU current."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        attachment: AgentAttachment,
        collectives: StoreCollectives,
        restored: Restored,
        *,
        may_be_garbage: Callable[[], bool],
        advice: str,
    ) -> None:
        """`advice` introduces the list of what was not restored, as in "Hand to restore()"."""
        self._snapshot_server, self._rules = attachment.snapshot_server, attachment.resume_rules
        self._rank, self._connect = collectives.rank, collectives.clone
        self._restored, self._may_be_garbage, self._advice = restored, may_be_garbage, advice
        self._hidden, self._calls = HiddenState(objects), module_calls()
        self.budget, self._is_watching_calls = HookBudget(), False
        trained = sum(map(bool, self._hidden.trained().values()))
        self._modules = min(max(trained, 1), _MOST_MODULES)
        self._step, self._stride = restored.step, 1  # the last commit, and its increment
        self._observation: Observation | None = None
        self._repetition: Observation | None = None
        self._collectives: StoreCollectives | None = None
        self._has_other_outputs: futures.Future[bool] = done(False)  # on this rank
        self._must_halt: futures.Future[bool] = done(False)
        self._is_cut_off, self._has_failed = threading.Event(), False
        # The reference is no use if the step's first run was a bad step.
        first, last = attachment.step_rules["doubtful"] or (0, 0)
        self._lacks_a_reference, self._is_known_inexact = first <= restored.step + 1 <= last, False
        self._side = SideThread()  # An error there means that the round is over, and is ignored.
        if restored.source and self._rank == 0:
            self._side.submit(partial(self._send, "unchecked"))

    def begin_repeated_step(self) -> None:
        """Call this once the objects and the random generators are restored."""
        if self._restored.version and self._step == self._restored.step:
            with self._unless_it_fails():
                optimizer_steps.forget_first_steps()
                has_gradients = self._hidden.has_gradients()
                self._repetition = self._observe({}, has_gradients=has_gradients, with_calls=True)

    def after_snapshot(self, version: str) -> None:
        with self._unless_it_fails():
            observation = self._observe(
                self._hidden.counters(since_restore=False),
                has_gradients=self._hidden.is_accumulating_gradients(),
                with_calls=self.budget.allows_observation(),
            )
            self._side.submit(partial(self._record, version, observation))

    def at_commit(self, step: int) -> None:
        if step == self._step:
            return
        is_repeated = self._restored.version and self._step == self._restored.step
        self._step, self._stride = step, step - self._step
        self._hidden.note_commit()
        observation, self._observation = self._observation, None
        if observation:
            self._calls.stop()
            if self._is_watching_calls:
                self.budget.note_observation(self._calls.seconds)
            with self._unless_it_fails(observation):
                counters = self._hidden.counters(since_restore=True) if is_repeated else None
                observation.end(step, counters)
        if is_repeated:
            self._has_other_outputs, self._must_halt = futures.Future(), futures.Future()
            self._side.submit(self._check)
        self.wait(0)

    def report_inexact(self, difference: str) -> None:
        """Report what the restore itself has found. The repeated step is then not compared."""
        self._is_known_inexact = True
        self._side.submit(partial(self._send, "inexact", difference=difference))

    def allows_snapshot(self) -> bool:
        """Whether a snapshot may be sealed. Waits for the comparison. Any thread may call this."""
        return not (self._has_other_outputs.result() and self._must_halt.result())

    def wait(self, timeout: float | None) -> None:
        """Wait for the outcome of a comparison, and for the round's end if the outcome halts it."""
        if not self._must_halt.done():
            futures.wait([self._must_halt], timeout)
        must_halt = self._must_halt.done() and self._must_halt.result()
        if must_halt and not self._is_cut_off.wait(_HALT_WAIT):
            raise RuntimeError(
                f"the step after step {self._restored.step} gave other outputs when it was "
                "repeated, and the agent has not ended the round."
            )

    def cut_off(self) -> None:
        """Any thread may call this."""
        self._is_cut_off.set()
        for observation in filter(None, (self._observation, self._repetition)):
            observation.cancel()
        if self._collectives:
            self._collectives.cancel()

    def close(self) -> None:
        """End the side thread: its return from torch during the interpreter's exit would abort."""
        self._calls.stop()
        self.cut_off()
        futures.wait([self._side.close()], timeout=1)

    def _observe(
        self, counters: dict[str, int], *, has_gradients: bool, with_calls: bool
    ) -> Observation:
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
        start = Fingerprint(
            hardware=torch.cuda.get_device_name(gpu) if gpu >= 0 else "CPU",
            next_step=self._step + self._stride,
            counters=counters,
            has_gradients=has_gradients,
            calls=[],
            after_first_call=None,
            at_commit=None,
        )
        observation = Observation(start, self._hidden, modules=self._modules, gpu=gpu)

        def on_call(*call: Any) -> bool:
            with self._unless_it_fails(observation):
                return observation.on_call(*call)
            return False

        if with_calls:
            self._calls.watch(on_call)
        self._observation, self._is_watching_calls = observation, with_calls
        return observation

    @contextlib.contextmanager
    def _unless_it_fails(self, observation: Observation | None = None) -> Iterator[None]:
        """Turn an error in the block into one warning, as the check must never fail the script."""
        try:
            yield
        except Exception as error:
            if observation:
                observation.cancel()
            if not (self._has_failed or self._is_cut_off.is_set()):
                self._has_failed = True
                notice(f"warning: rank {self._rank} cannot check a resume: {last_line(error)}")

    # The methods below run in the side thread.

    def _record(self, version: str, observation: Observation) -> None:
        for fingerprint in observation.fingerprints():
            if self._may_be_garbage():
                return
            self._snapshot_server.keep_fingerprint(version, fingerprint)

    def _check(self) -> None:
        assert self._restored.version
        has_other_outputs, must_halt = self._has_other_outputs, self._must_halt
        try:
            first = self._snapshot_server.fingerprint(self._restored.version)
            found, hardware = self._compare_with(first)
            has_other_outputs.set_result(found.has_other_outputs)
            must_halt.set_result(self._agree(found, hardware))
        finally:
            if not has_other_outputs.done():
                has_other_outputs.set_result(False)
            if not must_halt.done():  # The ranks have not agreed, so this rank decides alone.
                must_halt.set_result(has_other_outputs.result())
        if first:  # The rank may have a new neighbour, and the same step may be restored again.
            self._snapshot_server.keep_fingerprint(self._restored.version, first)

    def _compare_with(self, first: Fingerprint | None) -> tuple[Comparison, str]:
        """Compare the repeated step with `first`. Also return the hardware that both ran on."""
        with self._unless_it_fails():
            is_checked = self._rules["is_checked"] and not self._is_known_inexact
            if first and self._repetition and is_checked and not self._lacks_a_reference:
                for again in self._repetition.fingerprints():
                    if again["at_commit"] and not self._may_be_garbage():
                        hardware = " and ".join(sorted({first["hardware"], again["hardware"]}))
                        return compare(first, again), hardware
        return Comparison(), ""

    def _agree(self, found: Comparison, hardware: str) -> bool:
        """Combine all ranks' findings, report them, and return whether the round must end."""
        self._collectives = collectives = self._connect()
        if self._is_cut_off.is_set():
            collectives.cancel()
        if found.differences:
            differences, remedies = "; ".join(found.differences), "; ".join(found.remedies)
            text = f"on rank {self._rank}, {differences}. {self._advice}: {remedies}."
            collectives.put_if_new("difference/any", text)
            if found.has_other_outputs:
                collectives.put_if_new("difference/outputs", text)
        is_fatal = hardware in self._rules["fails_on"]
        flags = [
            not found.has_compared_calls,
            bool(found.differences),
            found.has_other_inputs,
            found.has_other_outputs,
            found.has_other_outputs and (self._rules["retries"] or is_fatal),
        ]
        is_unchecked, differs, other_inputs, other_outputs, halts = collectives.maximum(
            "resume", list(map(int, flags))
        )
        # With tensor or pipeline parallelism, one rank's inputs change the others' outputs.
        has_other_outputs = bool(other_outputs and not other_inputs)
        must_halt = has_other_outputs and bool(halts)
        if differs and self._rank == 0:
            text = collectives.get("difference/outputs" if has_other_outputs else "difference/any")
            details = {"has_other_outputs": has_other_outputs, "has_halted": must_halt}
            self._send("inexact", difference=text, **details)
        elif self._rank == 0 and not is_unchecked:
            self._send("exact", hardware=hardware)
        return must_halt

    def _send(self, resumed: str, **details: object) -> None:
        step, source = self._restored.step, self._restored.source
        self._snapshot_server.report(
            "resume", {"step": step, "source": source, "resumed": resumed, **details}
        )
