"""The restart policy: every key, its default and its meaning."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from elastic_agent.policy import fields, values
from elastic_agent.policy.mistakes import Mistake, UnknownKey, explain
from elastic_agent.policy.values import duration_text
from rendezvous.errors import UsageError

MAX_RULES = 100
_SUMMARIZED_RULES = 16


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, written: object) -> object:
        if isinstance(written, cls):
            return written
        if values.is_blank(written):
            written = {}
        if not isinstance(written, Mapping):
            raise Mistake(
                f"expected 'key: value' lines, but found {values.shown(written)}. "
                f"The keys are {', '.join(cls.model_fields)}."
            )
        names = {values.fold(name): name for name in cls.model_fields}
        normalized = {}
        for key, value in written.items():
            name = names.get(values.fold(str(key)))
            if name is None:
                hint = _hint_for_unknown_key(str(key), cls)
                raise UnknownKey(f"unknown key {values.shown(key)}. {hint}", str(key))
            if name in normalized:
                raise Mistake("this key is given twice. Keep one.", name)
            normalized[name] = value
        return normalized


class When(_Section):
    """The conditions of a rule. Every condition that is given must hold."""

    exit_codes: fields.ExitCodes = Field(
        default=(),
        description="Matches if the worker exited with one of these codes, from 1 to 255. Code "
        "128+n also matches death by signal n.",
    )
    signals: fields.Signals = Field(
        default=(),
        description="Matches if the worker died of one of these signals, written as `SIGSEGV`, "
        "`segv` or `11`. Signal n also matches exit code 128+n.",
    )
    stderr: fields.Pattern = Field(
        default=None,
        description="Matches if this regular expression is found in the last lines of the worker's "
        "error output. `^` and `$` match at each line.",
    )
    cause: fields.Causes = Field(
        default=(), description="Matches if the round's cause is of one of these kinds."
    )

    @model_validator(mode="after")
    def _can_match(self) -> "When":
        if not self.model_fields_set:
            raise Mistake("there is no condition. Give exit_codes, signals, stderr or cause.")
        by_signal = {128 + number for number in self.signals}
        if self.exit_codes and by_signal and by_signal.isdisjoint(self.exit_codes):
            raise Mistake(
                "no worker ends with one of these exit codes and also one of these signals. "
                "To match either, write two rules."
            )
        is_silent = bool(self.cause) and set(self.cause) <= {"node_lost", "preempted"}
        has_no_status = self.cause == ("node_lost",)
        if (is_silent and self.stderr) or (has_no_status and (self.exit_codes or self.signals)):
            raise Mistake(
                f"no worker reports a cause of {' or '.join(self.cause)}, so the other conditions "
                "never hold. To match either, write two rules."
            )
        return self

    @model_serializer(mode="wrap")
    def _only_what_is_given(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value}


class Rule(_Section):
    """What to do when a round ends with a certain kind of failure."""

    name: fields.Name = Field(
        default=None,
        description="The rule's name in logs, reports and events. An unnamed rule is shown by its "
        "number.",
    )
    when: When = Field(
        description="The conditions, of which there must be at least one. All must hold."
    )
    action: fields.ActionName = Field(
        description="What to do: restart, restart and exclude the blamed node, have every agent "
        "re-created, or fail the job."
    )
    counts: fields.Flag = Field(
        default=True, description="Whether the restart counts against `max_restarts`."
    )


class Timeouts(_Section):
    """The job's timeouts."""

    join: fields.AutoTimeout = Field(
        default=None,
        description="How long the job waits for all seats to be filled before it fails. It also "
        "limits the wait for a health check to pass, or for a changed file to be put back. `auto` "
        "is 30 minutes, with exceptions after a restart.",
    )
    node_lost: fields.NodeLost = Field(
        default=20.0,
        description="How long a node may be silent before it is declared lost. A value below 1s "
        "is raised to 1s, with a warning.",
    )
    hang: fields.AutoTimeout = Field(
        default=None,
        description="How long all ranks may go without progress before the round is ended as "
        "hung. `auto` ends the round after about 30 s or ten steps on clear evidence of a hang, or "
        "if no rank works and snapshots make a restart cheap. Otherwise `auto` waits for the "
        "process group's timeout.",
    )
    stop_grace: fields.Duration = Field(
        default=30.0,
        description="The time between the stop signal and SIGKILL in a planned stop. It is also "
        "the longest wait for a worker that is saving after a fault, for a leftover process that "
        "holds a GPU, and for a `State` save that makes no progress. Before a planned stop's "
        "signal, ranks with snapshots get half of it (at most a minute) to reach a commit.",
    )
    crash_grace: fields.Duration = Field(
        default=1.0,
        description="The time between SIGTERM and SIGKILL after a fault, for a worker that is not "
        "saving.",
    )
    health_check: fields.Timeout = Field(
        default=60.0, description="How long the health check may run before it counts as failed."
    )


class Placement(_Section):
    """How the job replaces nodes."""

    provider: fields.Provider = Field(
        default=None,
        description="Where replacement nodes come from. `auto` means `command` if "
        "`placement.command` is set, `kubernetes` in a TrainJob, JobSet, indexed Job or "
        "PyTorchJob, and otherwise `spares`.",
    )
    command: fields.Argv = Field(
        default=(),
        description="The program that starts a new agent, for the provider `command`. It receives "
        "each request as JSON on its standard input.",
    )
    reuse_after: fields.Duration = Field(
        default=30.0,
        description="How long to wait for another node before a lost or preempted node is used "
        "again. It must be shorter than `timeouts.join`, or `never`.",
    )
    share_exclusions: fields.Flag = Field(
        default=False,
        description="Whether to share exclusions for broken hardware with the other jobs on the "
        "same etcd, and to follow theirs. This needs an external etcd.",
    )

    @model_validator(mode="after")
    def _command_fits_provider(self) -> "Placement":
        if self.provider == "command" and not self.command:
            raise Mistake("there is no command. Add 'command: [program, arguments]'.", "provider")
        if self.command and self.provider not in (None, "command"):
            raise Mistake(
                f"the provider {self.provider} runs no command. Write 'provider: command'.",
                "command",
            )
        return self


class Stragglers(_Section):
    """How the job detects and handles a rank that slows the others down."""

    action: fields.OnStraggler = Field(
        default="report",
        description="What to do about a straggler: report it, also move its seat to a spare, or "
        "ignore it.",
    )
    ratio: fields.Ratio = Field(
        default=1.3,
        description="How many times slower than the median rank a rank must be to count as a "
        "straggler. It must be above 1.",
    )
    window: fields.Window = Field(
        default=300.0,
        description="The period over which the ranks are compared. It should span several steps, "
        "and must be at least 1s.",
    )


class BadSteps(_Section):
    """What the job does about a step that turns its parameters or optimizer state non-finite."""

    action: fields.OnBadStep = Field(
        default="fail",
        description="What to do if the step goes wrong again when it is repeated, and no node is "
        "to blame: save the last good state and fail, or skip the step's update. `ignore` turns "
        "all checks and trials off.",
    )
    max_skips: fields.Skips = Field(
        default=10,
        description="How many steps the action `skip` may skip in one run, across all its "
        "restarts. The job fails at the next bad step.",
    )


class RestartPolicy(_Section):
    """The settings that decide when a job restarts, on which nodes, and when it gives up.

    Pass a policy to `ResilientAgent`. A policy is immutable, and has one attribute for each key. In
    the attributes, a duration is a number of seconds, with `math.inf` for `never`. `auto` and a
    count with no limit are `None`.

    Args:
        **keys: The top-level keys of a policy file, with values in the same forms, as in
            `RestartPolicy(max_restarts=3, timeouts={"node_lost": "5s"})`.

    Raises:
        ValueError: A key is unknown, or a value is invalid.
    """

    version: fields.Version = Field(default=1, description="The version of the file format.")
    max_restarts: fields.Restarts = Field(
        default=5,
        description="The restart budget: how many restarts the whole job may use before it fails.",
    )
    reset_after: fields.Duration = Field(
        default=3600.0,
        description="A round that lasts this long refills the restart budget, unless it ends with "
        "the same user-code error as the previous round.",
    )
    max_repeats: fields.Repeats = Field(
        default=None,
        description="Fail the job once the same user-code error has ended this many rounds in a "
        "row, even if budget is left.",
    )
    max_requeues: fields.Restarts = Field(
        default=20,
        description="A Slurm job that has been requeued this many times does not requeue itself "
        "again.",
    )
    backoff: fields.AutoPause = Field(
        default=None,
        description="The pause before the second restart in a row, which doubles with each "
        "further restart, up to 5 minutes. `auto` pauses only when the failures look like an "
        "outage.",
    )
    success: fields.Success = Field(
        default="all",
        description="Which workers must exit 0 for the job to succeed: all workers of one round, "
        "or only rank 0.",
    )
    rules: Annotated[tuple[Rule, ...], BeforeValidator(values.listed)] = Field(
        default=(),
        description="Rules for particular failures. The first rule that matches a round's cause "
        "decides what happens.",
    )
    timeouts: Timeouts = Field(default_factory=Timeouts, description="The job's timeouts.")
    placement: Placement = Field(
        default_factory=Placement, validate_default=True, description="How the job replaces nodes."
    )
    stragglers: Stragglers = Field(
        default_factory=Stragglers, description="How the job detects and handles slow ranks."
    )
    bad_steps: BadSteps = Field(
        default_factory=BadSteps, description="How the job handles a step with a wrong result."
    )
    health_check: fields.Argv = Field(
        default=(),
        description="A program that tests a node, and exits 0 if the node is healthy. A node that "
        "fails the check is excluded, unless the check fails everywhere.",
    )
    notify: fields.Argv = Field(
        default=(),
        description="A program that is run for each of the job's events, and receives the event "
        "as JSON on its standard input.",
    )
    warm_start: fields.Flag = Field(
        default=True,
        description="Whether to speed up restarts by forking workers from a process that has "
        "already imported the script's libraries.",
    )

    # Type checkers would otherwise accept only the attributes' types, and not "5s" for a duration.
    if TYPE_CHECKING:

        def __init__(self, /, **keys: object) -> None: ...

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "RestartPolicy":
        """Read a policy from a file. This is a class method.

        Args:
            path: A YAML or JSON file.

        Raises:
            UsageError: The file cannot be read, or has mistakes. The message gives the line and the
                fix for each mistake.
        """
        from elastic_agent.policy.loader import load

        return load(cls, os.fspath(path))

    @field_validator("rules", mode="before")
    @classmethod
    def _few_enough(cls, rules: object) -> object:
        if len(values.listed(rules)) > MAX_RULES:
            raise Mistake(f"there are more than {MAX_RULES} rules. Merge those with one action.")
        return rules

    @field_validator("placement")
    @classmethod
    def _reuse_before_giving_up(cls, placement: Placement, info: ValidationInfo) -> Placement:
        join = info.data["timeouts"].join if "timeouts" in info.data else None
        if join is None or not join <= placement.reuse_after < math.inf:
            return placement
        if "reuse_after" in placement.model_fields_set:
            raise Mistake(
                f"the job would fail at timeouts.join ({duration_text(join)}) before a node is "
                f"reused ({duration_text(placement.reuse_after)}). Make it shorter than "
                "timeouts.join, or write never.",
                "reuse_after",
            )
        shortened = dict(placement) | {"reuse_after": round(join / 2, 6)}
        return Placement.model_construct(placement.model_fields_set, **shortened)


def _hint_for_unknown_key(key: str, section: type[_Section]) -> str:
    homes: dict[str, type[_Section]] = {
        "at the top level": RestartPolicy,
        "under 'timeouts'": Timeouts,
        "under 'placement'": Placement,
        "in a rule": Rule,
        "under a rule's 'when'": When,
        "under 'stragglers'": Stragglers,
        "under 'bad_steps'": BadSteps,
    }
    for where, home in homes.items():
        if values.fold(key) in map(values.fold, home.model_fields):
            return f"It belongs {where}: check its indentation."
    known = section.model_fields
    return values.suggestion(key, known) or f"The keys here are {', '.join(known)}."


def overridden(
    policy: RestartPolicy,
    *,
    max_restarts: int | None = None,
    shutdown_timeout: float | None = None,
    join: float | None = None,
    node_lost: float | None = None,
) -> RestartPolicy:
    """The policy with torchrun's flags applied. `None` stands for a flag that was not given."""
    flags = {
        "stop_grace": shutdown_timeout,
        "crash_grace": shutdown_timeout,
        "join": join,
        "node_lost": node_lost,
    }
    keys = _given(policy)
    keys["timeouts"] = _given(policy.timeouts) | {k: v for k, v in flags.items() if v is not None}
    keys["placement"] = placement = _given(policy.placement)
    if max_restarts is not None:
        keys["max_restarts"] = max_restarts
    if join is not None and join <= policy.placement.reuse_after < math.inf:
        # The flag overrides the file, so reset a reuse_after that is not shorter than the new join.
        placement.pop("reuse_after", None)
    try:
        return RestartPolicy(**keys)
    except ValidationError as error:
        _, problem = explain(error)[0]
        raise UsageError(f"the flag that sets the restart policy's {problem}") from None


def has_own_budget(policy: RestartPolicy) -> bool:
    """Whether the user has set a limit on restarts, even one that equals the default."""
    return not policy.model_fields_set.isdisjoint({"max_restarts", "max_repeats"})


def _given(section: _Section) -> dict[str, object]:
    return {name: getattr(section, name) for name in section.model_fields_set}


def as_written(policy: RestartPolicy) -> dict[str, Any]:
    """Return every key as plain data, which loads back as the same policy."""
    return policy.model_dump(mode="json") | {
        "rules": [rule.model_dump(mode="json", exclude_none=True) for rule in policy.rules]
    }


def _commands(policy: RestartPolicy) -> dict[str, tuple[str, ...]]:
    """The programs that the policy runs, by key."""
    named = {
        "health_check": policy.health_check,
        "notify": policy.notify,
        "placement.command": policy.placement.command,
    }
    return {key: argv for key, argv in named.items() if argv}


def check_commands(policy: RestartPolicy) -> None:
    for key, argv in _commands(policy).items():
        if not shutil.which(argv[0]):
            raise UsageError(
                f"the policy's {key} runs {argv[0]!r}, which is not an executable file here. "
                "Give its full path or put it on PATH, and check its permissions."
            )


def summary(policy: RestartPolicy) -> dict[str, str]:
    """Describe the policy in a few kilobytes, enough to tell it from another.

    The summary goes into the store, so a command's arguments, which may hold secrets, are hashed.
    """
    keys = as_written(policy)
    rules = [_flow(rule) for rule in keys.pop("rules")]
    for section in ("timeouts", "placement", "stragglers", "bad_steps"):
        keys |= {f"{section}.{key}": value for key, value in keys.pop(section).items()}
    flat = {key: _flow(value) for key, value in keys.items()}
    for key, argv in _commands(policy).items():
        flat[key] = f"[{os.path.basename(argv[0])[:40]}, ...] (digest {_digest(argv)})"
    flat["rules"] = str(len(rules))
    for number, rule in enumerate(rules[:_SUMMARIZED_RULES], 1):
        digest = _digest(policy.rules[number - 1].model_dump(mode="json"))
        flat[f"rule {number}"] = rule if len(rule) <= 160 else f"{rule[:130]}... (digest {digest})"
    if more := rules[_SUMMARIZED_RULES:]:
        flat["further rules"] = f"{len(more)} (digest {_digest(more)})"
    return flat


def _flow(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{k}: {v!r}" if k == "stderr" else f"{k}: {_flow(v)}" for k, v in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]
