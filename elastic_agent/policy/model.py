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
    """What a round's cause must look like. Every condition that is given must hold."""

    exit_codes: fields.ExitCodes = Field(
        default=(), description="The worker exited with one of these. 128+n also means signal n."
    )
    signals: fields.Signals = Field(
        default=(), description="The worker died of one of these, or exited with 128 plus it."
    )
    stderr: fields.Pattern = Field(
        default=None, description="A regular expression, searched for in its last error output."
    )
    cause: fields.Causes = Field(default=(), description="The cause is of one of these kinds.")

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
    """What to do about one kind of failure."""

    name: fields.Name = Field(default=None, description="Shown in reports.")
    when: When = Field(description="The conditions, which must all hold.")
    action: fields.ActionName = Field(
        description="Restart; restart without the node that is to blame; have every agent "
        "re-created; or end the job."
    )
    counts: fields.Flag = Field(
        default=True, description="Whether the restart is charged to max_restarts."
    )


class Timeouts(_Section):
    """How long to wait for what."""

    join: fields.AutoTimeout = Field(
        default=None,
        description="For the seats to fill, before the job fails. "
        "auto: 30m, or no limit while a provider is asked for a node, or the first node of an "
        "embedded etcd is away. A Slurm job that requeues itself waits less for a replacement.",
    )
    node_lost: fields.NodeLost = Field(
        default=20.0, description="The silence after which a node is lost. At least 1s."
    )
    hang: fields.AutoTimeout = Field(
        default=None,
        description="With no progress on any rank, before the round counts as hung. "
        "auto: the process group's own timeout, while a rank waits in a collective.",
    )
    stop_grace: fields.Duration = Field(
        default=30.0,
        description="From the signal to SIGKILL in a planned stop. "
        "Also the longest wait for a worker that is saving at a fault.",
    )
    crash_grace: fields.Duration = Field(
        default=1.0,
        description="From SIGTERM to SIGKILL after a fault, unless the worker is saving.",
    )
    health_check: fields.Timeout = Field(
        default=60.0, description="For the health check to end, before it counts as failed."
    )


class Placement(_Section):
    """Where an empty seat goes."""

    provider: fields.Provider = Field(
        default=None,
        description="Where new nodes come from. auto: command if there is one, kubernetes in a "
        "TrainJob, JobSet, indexed Job or PyTorchJob, and else spares. slurm submits helper jobs.",
    )
    command: fields.Argv = Field(
        default=(),
        description="A program and its arguments. It gets each request as JSON on stdin.",
    )
    reuse_after: fields.Duration = Field(
        default=30.0,
        description="How long to wait for another node before a lost or preempted one is reused.",
    )
    share_exclusions: fields.Flag = Field(
        default=False,
        description="Tell the other jobs on this etcd of bad hardware, and avoid what they find.",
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
    """What to do about a rank that holds the others up."""

    action: fields.OnStraggler = Field(
        default="report",
        description="Name it; also move its seat to a ready spare, in a planned stop; or neither.",
    )
    ratio: fields.Ratio = Field(
        default=1.3, description="How many times as slow as the median rank it must be."
    )
    window: fields.Window = Field(
        default=300.0, description="The time over which that is measured."
    )


class RestartPolicy(_Section):
    """When a job restarts, where, and when it gives up.

    The arguments take the same forms as the keys of a policy file:

        RestartPolicy(max_restarts=3, timeouts={"node_lost": "5s"})

    A wrong one raises `ValueError`. In the attributes a duration is in seconds, with `math.inf`
    for `never`, and `auto` or a count with no limit is `None`.
    """

    version: fields.Version = Field(default=1, description="The version of this format.")
    max_restarts: fields.Restarts = Field(
        default=5, description="The budget of restarts for the whole job, or unlimited."
    )
    reset_after: fields.Duration = Field(
        default=3600.0,
        description="A round that lasts this long refills the budget, "
        "unless it ends in the same user-code error as the round before.",
    )
    max_repeats: fields.Repeats = Field(
        default=None,
        description="Fail once the same user-code error has ended this many rounds in a row.",
    )
    max_requeues: fields.Restarts = Field(
        default=20,
        description="A Slurm job that has been requeued this often does not requeue itself again.",
    )
    backoff: fields.AutoPause = Field(
        default=None,
        description="The pause before the second restart in a row. It doubles, up to 5m. auto: "
        "pauses only while a job that had been training fails at once, on all nodes alike.",
    )
    success: fields.Success = Field(
        default="all", description="Which workers must exit 0 for the job to succeed."
    )
    rules: Annotated[tuple[Rule, ...], BeforeValidator(values.listed)] = Field(
        default=(), description="The first rule that matches a round's cause decides."
    )
    timeouts: Timeouts = Field(default_factory=Timeouts, description="How long to wait for what.")
    placement: Placement = Field(
        default_factory=Placement, validate_default=True, description="Where an empty seat goes."
    )
    stragglers: Stragglers = Field(
        default_factory=Stragglers, description="What to do about a rank that holds the others up."
    )
    health_check: fields.Argv = Field(
        default=(),
        description="A program and its arguments. A node is excluded if it fails there, "
        "and not everywhere.",
    )
    notify: fields.Argv = Field(
        default=(), description="A program and its arguments. It gets each event as JSON on stdin."
    )
    warm_start: fields.Flag = Field(
        default=True, description="Fork workers from a process that has already done their imports."
    )

    # Type checkers would otherwise accept only the attributes' types, and not "5s" for a duration.
    if TYPE_CHECKING:

        def __init__(self, /, **keys: object) -> None: ...

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "RestartPolicy":
        """Read a YAML or JSON file. A mistake raises `ValueError` with its line and the fix."""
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
    for section in ("timeouts", "placement", "stragglers"):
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
