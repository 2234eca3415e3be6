"""The types of a policy's fields: how each is parsed, serialized and shown in the JSON Schema."""

import math
import unicodedata
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, GetJsonSchemaHandler, PlainSerializer
from pydantic.json_schema import JsonSchemaValue

from elastic_agent.policy import patterns, values
from elastic_agent.policy.mistakes import Mistake
from rendezvous.options import workable_node_lost
from rendezvous.records.faults import Cause

Action = Literal["restart", "replace_node", "recreate_all", "fail_job"]
ProviderName = Literal["spares", "kubernetes", "slurm", "command"]
SuccessRule = Literal["all", "rank0"]
StragglerAction = Literal["report", "replace", "ignore"]
BadStepAction = Literal["fail", "skip", "ignore"]


class _Schema:
    """Gives the JSON Schema of a value as written in a file, instead of its parsed type's."""

    def __init__(self, *forms: Mapping[str, object]) -> None:
        self._schema = dict(forms[0]) if len(forms) == 1 else {"anyOf": list(forms)}

    def __get_pydantic_json_schema__(self, _: object, __: GetJsonSchemaHandler) -> JsonSchemaValue:
        return dict(self._schema)


def _one_or_more(item: Mapping[str, object]) -> _Schema:
    return _Schema({"type": "array", "items": item}, item)


def _written(write: Callable[[Any], object]) -> PlainSerializer:
    return PlainSerializer(write, return_type=Any, when_used="json")


def _version(value: object) -> int:
    version = values.integer(1 if values.is_word(value, "v1") else value, 1, "1")
    if version != 1:
        raise Mistake("this release reads version 1. Write 1, or upgrade torchrun-resilient.")
    return version


def _limit(value: object, least: int, word: str, *synonyms: str) -> int | None:
    if value is None or value == math.inf or values.is_word(value, word, *synonyms):
        return None
    return values.integer(value, least, f"a whole number from {least} up, or {word}")


def _pause(value: object) -> float:
    seconds = values.duration(value)
    if seconds == math.inf:
        raise Mistake("the job would never restart. Write a duration, or 0s for no pause.")
    return seconds


def _timeout(value: object) -> float:
    seconds = values.duration(value)
    if not seconds:
        raise Mistake("nothing can be done in no time. Write a duration above 0s, or never.")
    return seconds


def _node_lost(value: object) -> float:
    seconds = values.duration(value)
    if not 0 < seconds < math.inf:
        effect = "stall the job for ever" if seconds else "not be told from a busy one"
        raise Mistake(f"a dead node would {effect}. Write a duration such as 20s.")
    return workable_node_lost(seconds, "timeouts.node_lost")


def _window(value: object) -> float:
    seconds = values.duration(value)
    if seconds == math.inf:
        raise Mistake("nothing would be reported. Write a duration, or 'action: ignore'.")
    if seconds < 1:
        raise Mistake("no rank can be timed in so short a window. Write 1s or more, such as 5m.")
    return seconds


def _or_auto(read: Callable[[object], float]) -> BeforeValidator:
    return BeforeValidator(lambda v: None if v is None or values.is_word(v, "auto") else read(v))


def _provider(value: object) -> str | None:
    value = "kubernetes" if values.is_word(value, "k8s") else value
    name = values.choice("auto" if value is None else value, ("auto", *get_args(ProviderName)))
    return None if name == "auto" else name


def _name(value: object) -> str | None:
    words = [] if value is None else values.text(value).split()
    name = unicodedata.normalize("NFC", " ".join(words))
    if len(name) > 80:
        raise Mistake("a name has at most 80 characters. Shorten it.")
    if any(unicodedata.category(character) == "Cc" for character in name):
        raise Mistake(f"{values.shown(name)} has a control character. Remove it.")
    return name or None


def _choice(literal: object) -> BeforeValidator:
    return BeforeValidator(lambda value: values.choice(value, get_args(literal)))


def _any_of(read: Callable[[object], Any]) -> BeforeValidator:
    def read_all(value: object) -> tuple[object, ...]:
        items = values.each(value, read)
        if not items:
            raise Mistake("an empty list matches nothing. Give a value, or remove the key.")
        return tuple(sorted(set(items)))

    return BeforeValidator(read_all)


_DURATIONS = (
    {"type": "number", "minimum": 0},
    {"type": "string", "pattern": r"^(never|[0-9.]+|([0-9.]+ ?(ms|s|m|h|d) ?)+)$"},
)
_DURATIONS_OR_AUTO = _Schema(*_DURATIONS, {"const": "auto"})
_AS_DURATION = _written(lambda time: "auto" if time is None else values.duration_text(time))

Version = Annotated[Literal[1], BeforeValidator(_version)]
Flag = Annotated[bool, BeforeValidator(values.boolean)]
Name = Annotated[str | None, BeforeValidator(_name), _Schema({"type": "string", "maxLength": 80})]
Pattern = Annotated[
    str | None, BeforeValidator(patterns.checked), _Schema({"type": "string", "minLength": 1})
]
Argv = Annotated[
    tuple[str, ...], BeforeValidator(values.argv), _one_or_more({"type": ["string", "number"]})
]

Duration = Annotated[float, BeforeValidator(values.duration), _AS_DURATION, _Schema(*_DURATIONS)]
Window = Annotated[float, BeforeValidator(_window), _AS_DURATION, _Schema(*_DURATIONS)]
AutoPause = Annotated[float | None, _or_auto(_pause), _AS_DURATION, _DURATIONS_OR_AUTO]
Timeout = Annotated[float, BeforeValidator(_timeout), _AS_DURATION, _Schema(*_DURATIONS)]
NodeLost = Annotated[float, BeforeValidator(_node_lost), _AS_DURATION, _Schema(*_DURATIONS)]
AutoTimeout = Annotated[float | None, _or_auto(_timeout), _AS_DURATION, _DURATIONS_OR_AUTO]

Restarts = Annotated[
    int | None,
    BeforeValidator(lambda value: _limit(value, 0, "unlimited")),
    _written(lambda count: "unlimited" if count is None else count),
    _Schema({"type": "integer", "minimum": 0}, {"const": "unlimited"}),
]
Repeats = Annotated[
    int | None,
    BeforeValidator(lambda value: _limit(value, 1, "never", "unlimited")),
    _written(lambda count: "never" if count is None else count),
    _Schema({"type": "integer", "minimum": 1}, {"const": "never"}),
]

ActionName = Annotated[Action, _choice(Action)]
OnStraggler = Annotated[StragglerAction, _choice(StragglerAction)]
OnBadStep = Annotated[BadStepAction, _choice(BadStepAction)]
Skips = Annotated[
    int,
    BeforeValidator(lambda value: values.integer(value, 0, "a whole number from 0 up")),
    _Schema({"type": "integer", "minimum": 0}),
]
Ratio = Annotated[
    float, BeforeValidator(values.ratio), _Schema({"type": "number", "exclusiveMinimum": 1})
]
Success = Annotated[SuccessRule, _choice(SuccessRule)]
Provider = Annotated[
    ProviderName | None,
    BeforeValidator(_provider),
    _written(lambda name: name or "auto"),
    _Schema({"enum": ["auto", *get_args(ProviderName)]}),
]

ExitCodes = Annotated[
    tuple[int, ...],
    _any_of(values.exit_code),
    _one_or_more({"type": "integer", "minimum": 1, "maximum": 255}),
]
Signals = Annotated[
    tuple[int, ...],
    _any_of(values.signal_number),
    _written(lambda numbers: [values.signal_text(number) for number in numbers]),
    _one_or_more({"type": ["string", "integer"], "minimum": 1, "maximum": 64}),
]
Causes = Annotated[
    tuple[Cause, ...],
    _any_of(lambda value: values.choice(value, get_args(Cause))),
    _one_or_more({"enum": list(get_args(Cause))}),
]
