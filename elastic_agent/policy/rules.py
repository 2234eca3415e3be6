"""Pure: applies the policy to a round's cause, to decide on a restart and the pause before it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from elastic_agent.policy import outages, patterns
from elastic_agent.policy.fields import Action, ProviderName
from elastic_agent.policy.model import RestartPolicy, When, has_own_budget
from elastic_agent.process import KILL_TIMEOUT
from rendezvous.core.blame import fingerprint, has_culprit
from rendezvous.core.gang import Limits, RestartDecision
from rendezvous.core.node_history import STARTED
from rendezvous.records.faults import Fault
from rendezvous.records.job import RestartCounters
from rendezvous.util.text import counted, duration

AUTO_JOIN = 1800.0
# With `join: auto`, how long a gang waits for a helper job to start before it is requeued.
HELPER_WAIT = 600.0
MAX_BACKOFF = 300.0
# With `backoff: auto`, the pauses during an outage, and after rounds that failed at once on every
# node. Within the default budget, the first restart has no pause, and the other four wait more than
# five minutes in all.
AUTO_PAUSES = (10.0, 30.0, 90.0, 270.0, MAX_BACKOFF)
# The pauses for an OSError that shows no sign of an outage. A missing file may be a mount that is
# late, but a wrong path is more likely, so the default budget waits only 45 seconds in all.
SHORT_PAUSES = (3.0, 6.0, 12.0, 24.0, 90.0, MAX_BACKOFF)
# A round "failed at once" if it trained for less than this, and less than half the longest round.
AT_ONCE = 60.0
# A job that has never trained fails once the same script error has ended this many rounds.
REPEATS_OF_A_MISTAKE = 2
# This many restarts on clear evidence of a hang are free, so that they cannot go on for ever.
FREE_EARLY_RESTARTS = 10
# What an agent may need beyond the grace period: time for SIGKILL to work, and time to report.
_STOP_MARGIN = KILL_TIMEOUT + 30.0


class Choice(NamedTuple):
    """The rule that applies to a fault."""

    action: Action
    counts: bool
    rule: str | None = None  # its name in reports; None if no rule matches
    title: str = ""  # its name in a sentence, such as "rule 2"


class ConfiguredPolicy:
    def __init__(
        self,
        policy: RestartPolicy,
        provider: ProviderName = "spares",
        *,
        queries_oom: bool = False,
        allocated: int = 0,
        requeues: bool = False,
    ) -> None:
        """`allocated` is as in `Platform`, and `requeues` is its `is_managed`."""
        self._policy = policy
        self.limits = replace(_limits_of(policy, provider), queries_oom=queries_oom)
        if policy.timeouts.hang is None and self.choose(Fault(kind="hang")).action == "fail_job":
            self.limits = replace(self.limits, never_guesses=True)
        if allocated:  # Nothing in an allocation restarts the first node's agent.
            self.limits = replace(self.limits, allocated=allocated, waits_for_first_node=False)
        if requeues:
            self.limits = _with_requeues(self.limits, policy, provider)

    def choose(self, fault: Fault) -> Choice:
        # Rules apply to a failure, a lost node and a signal, and not to other planned stops.
        if fault.stop_reason not in (None, "signal", "mark-dead"):
            return Choice("restart", counts=False)
        if fault.early == "idle":  # This is only a guess, for which no node is to be excluded.
            return Choice("restart", counts=False)
        for number, rule in enumerate(self._policy.rules, 1):
            if _matches(rule.when, fault):
                title = f"rule '{rule.name}'" if rule.name else f"rule {number}"
                return Choice(rule.action, rule.counts, rule.name or title, title)
        action: Action = "replace_node" if fault.kind == "hardware" else "restart"
        return Choice(action, counts=fault.kind != "preempted")

    def excludes(self, fault: Fault) -> bool:
        is_this_nodes = has_culprit(fault) and (fault.kind == "hardware" or not fault.widespread)
        return is_this_nodes and self.choose(fault).action == "replace_node"

    def may_try_again(self, error: Fault, counters: RestartCounters) -> bool:
        """The user's own rules and `max_repeats` come first."""
        max_repeats = self._policy.max_repeats
        return (
            self.limits.allows_trials
            and self._policy.bad_steps.action != "ignore"
            and not (error.fatal or self.choose(error).rule or outages.is_possible(error))
            and (max_repeats is None or counters.repeats + 1 < max_repeats)
        )

    def decide_restart(
        self,
        cause: Fault,
        counters: RestartCounters,
        round_lasted: float,
        *,
        worked: float = 0.0,
        is_everywhere: bool = False,
        has_trained: bool = True,
    ) -> RestartDecision:
        choice = self.choose(cause)
        counters = _count_quick_failures(
            cause, self._count_repeats(cause, counters, round_lasted), worked
        )
        counters = _count_outages(cause, counters, worked)
        if cause.early and choice.counts and counters.early_restarts < FREE_EARLY_RESTARTS:
            choice = choice._replace(counts=False)
            counters = counters.replace(early_restarts=counters.early_restarts + 1)
        if refusal := self._why_not_restart(cause, choice, counters, has_trained):
            return RestartDecision(False, refusal, counters, choice.rule)

        # A preemption says nothing about whether the next round will last.
        is_setback = cause.kind != "preempted"
        counters = counters.replace(
            budget_used=counters.budget_used + choice.counts,
            in_a_row=counters.in_a_row + is_setback,
            faults=counters.faults + is_setback,
        )
        pause = self._backoff(cause, counters, is_everywhere) if is_setback else 0.0
        sentence = self._announce(choice, counters, pause)
        return RestartDecision(
            True, sentence, counters, choice.rule, pause, choice.action == "recreate_all"
        )

    def _count_repeats(
        self, cause: Fault, counters: RestartCounters, round_lasted: float
    ) -> RestartCounters:
        error = fingerprint(cause) if cause.user_code else ""
        if error and error == counters.last_error:
            return counters.replace(repeats=counters.repeats + 1)
        if round_lasted >= self._policy.reset_after:
            counters = counters.reset()
        return counters.replace(last_error=error, repeats=1 if error else 0)

    def _why_not_restart(
        self, cause: Fault, choice: Choice, counters: RestartCounters, has_trained: bool
    ) -> str | None:
        budget, max_repeats = self._policy.max_restarts, self._policy.max_repeats
        if cause.fatal:
            return f"No restart: {cause.advice or 'another round would end the same way'}"
        if choice.action == "fail_job":
            return f"No restart: {choice.title} says fail_job"
        despite = f" for {choice.title}" if choice.rule else ""
        if max_repeats is not None and counters.repeats >= max_repeats:
            return (
                f"No restart{despite}: this error has ended {counted(counters.repeats, 'round')} "
                f"in a row. {cause.advice or 'Fix the script, or raise max_repeats'}"
            )
        may_fail_early = not (has_trained or choice.rule or has_own_budget(self._policy))
        is_mistake = cause.mistake and not outages.is_likely(cause)
        if may_fail_early and is_mistake and counters.repeats >= REPEATS_OF_A_MISTAKE:
            fix = "Fix the script or its arguments. To retry such errors, pass --max-restarts"
            return (
                f"No restart: this error has ended {counted(counters.repeats, 'round')} in a row, "
                f"before any training. {cause.advice or fix}"
            )
        if choice.counts and budget is not None and counters.budget_used >= budget:
            spent = f"the budget of {counted(budget, 'restart')} is spent"
            more = "To allow more, raise --max-restarts or the policy's max_restarts"
            why = spent if budget else "max_restarts is 0"
            return f"No restart{despite}: {why}. {cause.advice or more}"
        return None

    def _backoff(self, cause: Fault, counters: RestartCounters, is_everywhere: bool) -> float:
        first, in_a_row = self._policy.backoff, counters.in_a_row
        if first is None:
            # The first restart after a possible outage has no pause, as another node may do better.
            pauses = AUTO_PAUSES if outages.is_likely(cause) else SHORT_PAUSES
            return max(
                _nth_pause(pauses, counters.outages - 1),
                _nth_pause(AUTO_PAUSES, counters.failed_at_once if is_everywhere else 0),
            )
        if in_a_row < 2:
            return 0.0
        return min(math.ldexp(first, min(in_a_row - 2, 64)), max(first, MAX_BACKOFF))

    def _announce(self, choice: Choice, counters: RestartCounters, pause: float) -> str:
        budget = self._policy.max_restarts
        if not choice.counts:
            sentence = "Restart, not counted"
        elif budget is None:
            sentence = f"Restart {counters.budget_used} (no limit)"
        else:
            sentence = f"Restart {counters.budget_used} of {budget}"
        if choice.rule:
            sentence += f", by {choice.title}"
        if choice.action == "recreate_all":
            sentence += ", with every agent re-created"
        return f"{sentence}, after a pause of {duration(pause)}" if pause else sentence


def _count_quick_failures(
    cause: Fault, counters: RestartCounters, worked: float
) -> RestartCounters:
    longest = max(counters.longest_work, worked)
    if longest < STARTED or worked >= min(longest / 2, AT_ONCE):
        return counters.replace(longest_work=longest, failed_at_once=0)
    return counters.replace(failed_at_once=counters.failed_at_once + (cause.kind != "preempted"))


def _count_outages(cause: Fault, counters: RestartCounters, worked: float) -> RestartCounters:
    if cause.kind == "preempted":
        return counters
    if not outages.is_possible(cause):
        return counters.replace(outages=0)
    return counters.replace(outages=counters.outages + 1 if worked < AT_ONCE else 1)


def _nth_pause(pauses: Sequence[float], number: int) -> float:
    """Return the pause with this number, counting from 1. The last pause repeats."""
    return pauses[min(number, len(pauses)) - 1] if number > 0 else 0.0


def _limits_of(policy: RestartPolicy, provider: ProviderName) -> Limits:
    timeouts, reuse_after = policy.timeouts, policy.placement.reuse_after
    join = timeouts.join
    if join is None:
        join = AUTO_JOIN + (reuse_after if AUTO_JOIN <= reuse_after < math.inf else 0)
    health_check = timeouts.health_check if policy.health_check else 0.0
    return Limits(
        node_lost=timeouts.node_lost,
        join=join,
        reuse_after=reuse_after,
        stop=max(timeouts.stop_grace, timeouts.crash_grace) + health_check + _STOP_MARGIN,
        health_check=health_check,
        hang=timeouts.hang or math.inf,
        slow_ratio=policy.stragglers.ratio,
        replaces_stragglers=policy.stragglers.action == "replace",
        allows_trials=policy.max_restarts != 0,
        max_skips=policy.bad_steps.max_skips if policy.bad_steps.action == "skip" else None,
        pauses_if_everywhere=policy.backoff is None,
        rank0_is_enough=policy.success == "rank0",
        shares_exclusions=policy.placement.share_exclusions,
        has_provider=provider != "spares",
        provider_evicts=provider == "kubernetes",
        waits_for_provider=provider != "spares" and timeouts.join is None,
        waits_for_first_node=timeouts.join is None,
    )


def _with_requeues(limits: Limits, policy: RestartPolicy, provider: ProviderName) -> Limits:
    """Shorten the wait for a replacement: no agent joins an allocation unless it is requested."""
    refill = limits.join
    if policy.timeouts.join is None:
        refill = min(refill, limits.reuse_after + (0 if provider == "spares" else HELPER_WAIT))
    return replace(
        limits,
        refill=refill,
        waits_for_provider=limits.waits_for_provider and provider != "slurm",
    )


def _matches(when: When, fault: Fault) -> bool:
    # A shell that wraps the worker turns signal n into exit code 128+n.
    status = 128 + fault.signal if fault.signal else fault.exit_code
    if fault.kind == "preempted" and "preempted" not in when.cause:
        return False  # The agent got this signal. A rule about SIGTERM means a worker's.
    return (
        (not when.cause or fault.kind in when.cause)
        and (not when.exit_codes or status in when.exit_codes)
        and (not when.signals or any(status == 128 + number for number in when.signals))
        and (when.stderr is None or patterns.identify(when.stderr) in fault.matches)
    )
