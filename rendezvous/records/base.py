"""The base classes of all records."""

import functools
import json
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    model_serializer,
    model_validator,
)

from rendezvous.errors import NewerFormatError, RecordError

FORMAT = 1
Count = Annotated[int, Field(ge=0)]
Port = Annotated[int, Field(ge=0, le=65535)]
Signal = Annotated[int, Field(ge=1, le=64)]

P = TypeVar("P", bound="FrozenModel")
R = TypeVar("R", bound="Record")


class FrozenModel(BaseModel):
    """The base of a record and of its parts."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, allow_inf_nan=False, populate_by_name=True
    )

    def replace(self: P, **changes: Any) -> P:
        """Return a copy with these fields changed. The values are not validated.

        A dict for a field that holds a `Group` changes only those fields of the group.
        """
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {unknown.pop()!r}")
        for name, value in changes.items():
            if isinstance(value, dict) and isinstance(group := getattr(self, name), Group):
                changes[name] = group.replace(**value)
        return self.model_copy(update=changes)


class Group(FrozenModel):
    """The fields of a `GroupedRecord` that belong to one feature."""


class Record(FrozenModel):
    """The value of one key."""

    format: Annotated[int, Field(ge=FORMAT, le=FORMAT)] = FORMAT

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_none=True, by_alias=True).encode()

    @classmethod
    def decode(cls: type[R], key: str, value: bytes) -> R:
        try:
            return cls.model_validate_json(value)
        except ValidationError as error:
            raise _why_unreadable(key, value, error) from None


class GroupedRecord(Record):
    """A record that is nested in Python and flat in the store, so regrouping needs no migration."""

    @classmethod
    @functools.cache
    def _groups(cls) -> list[str]:
        return [
            name for name, field in cls.model_fields.items() if isinstance(field.default, Group)
        ]

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, data: Any) -> Any:
        """Give each group the whole record, from which the group picks its own fields."""
        return dict.fromkeys(cls._groups(), data) | data if isinstance(data, dict) else data

    @model_serializer(mode="wrap")
    def _flatten(self, serialize: Callable[["GroupedRecord"], dict[str, Any]]) -> dict[str, Any]:
        data = serialize(self)
        for name in self._groups():
            data.update(data.pop(name, ()))
        return data


def _why_unreadable(key: str, value: bytes, error: ValidationError) -> RecordError:
    if any(problem["loc"] == ("format",) for problem in error.errors()):
        return NewerFormatError(
            f"the record {key} has format {json.loads(value)['format']!r:.20}, and this version "
            f"reads format {FORMAT}. Upgrade torchrun-resilient, or use another --rdzv-id."
        )
    first = error.errors()[0]
    where = ".".join(map(str, first["loc"])) or "the value"
    return RecordError(
        f"the record {key} is corrupt ({where}: {first['msg']}). "
        "Delete that key, or use another --rdzv-id."
    )


class Endpoint(FrozenModel):
    address: str
    port: Port
