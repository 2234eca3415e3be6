"""The base classes of all records."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rendezvous.errors import NewerFormatError, RecordError

FORMAT = 1
Count = Annotated[int, Field(ge=0)]
Port = Annotated[int, Field(ge=0, le=65535)]
Signal = Annotated[int, Field(ge=1, le=64)]

P = TypeVar("P", bound="FrozenModel")
R = TypeVar("R", bound="Record")


class FrozenModel(BaseModel):
    """The base of a record, and of the parts that it is made of."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, allow_inf_nan=False, populate_by_name=True
    )

    def replace(self: P, **changes: Any) -> P:
        """Return a copy with these fields changed. The values are not validated."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {unknown.pop()!r}")
        return self.model_copy(update=changes)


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
