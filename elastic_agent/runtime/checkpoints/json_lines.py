"""A small log in a checkpoint folder, to which any number of jobs may append."""

import contextlib
import json
from pathlib import Path
from typing import Any

from elastic_agent.runtime.checkpoints.access import ABSENT


def read(path: Path) -> list[Any]:
    try:
        lines = path.read_bytes().split(b"\n")
    except ABSENT:
        return []
    values = []
    for line in lines:
        with contextlib.suppress(ValueError):  # A kill may have cut the line short.
            values.append(json.loads(line))
    return values


def append(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"\n{json.dumps(value)}")
