"""A small log in a checkpoint folder, which any number of jobs may add to."""

import contextlib
import json
from pathlib import Path
from typing import Any


def read(path: Path) -> list[Any]:
    values = []
    for line in path.read_text().split("\n") if path.exists() else ():
        with contextlib.suppress(ValueError):  # A kill has cut it short.
            values.append(json.loads(line))
    return values


def append(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"\n{json.dumps(value)}")
