"""Loads a policy file. An error gives the line, the cause and the fix."""

import logging
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from elastic_agent.policy.document import parse
from elastic_agent.policy.mistakes import BadLine, explain
from rendezvous.errors import UsageError
from rendezvous.util.text import counted, printable

log = logging.getLogger(__name__)

MAX_SIZE = 1_000_000
_MAX_SHOWN = 10

M = TypeVar("M", bound=BaseModel)


def load(model: type[M], path: str) -> M:
    try:
        document = parse(_read(path))
    except BadLine as error:
        raise _refusal(path, [(error.line, str(error))]) from None
    data = document.data()
    if isinstance(data, dict):
        # As in Compose files, a key that begins with `x-` is only a place to define anchors.
        data = {key: value for key, value in data.items() if not key.startswith("x-")}
    if data in ("", {}):
        log.warning(
            "WARNING: the restart policy %s is empty, so every default applies. If a template was "
            "to fill it, check that. To have the defaults with no warning, write 'version: 1'.",
            path,
        )
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [(document.line_of(where), text) for where, text in explain(error)]
        raise _refusal(path, problems) from None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise UsageError(
            f"{printable(path)}: cannot read the restart policy ({error.strerror}). "
            "Give the path of a YAML file that every node can read."
        ) from None
    if len(data) > MAX_SIZE:
        raise BadLine(1, "the file is larger than 1 MB, which no policy is. Check the path.")
    return data


def _refusal(path: str, problems: list[tuple[int, str]]) -> UsageError:
    lines = [printable(f"{path}:{line}: {text}") for line, text in sorted(set(problems))]
    if more := lines[_MAX_SHOWN:]:
        lines[_MAX_SHOWN:] = [f"... and {counted(len(more), 'more mistake')}."]
    return UsageError("\n".join(lines))
