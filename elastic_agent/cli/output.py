"""How commands print."""

import json
import time
from collections.abc import Iterable, Sequence

from rendezvous.util.text import printable


def show(data: object, lines: Iterable[str], *, as_json: bool) -> None:
    """Print JSON or text. Control characters are escaped, so no log can drive the terminal."""
    print(json.dumps(data, indent=2) if as_json else "\n".join(map(printable, lines)), flush=True)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [min(40, max(map(len, column))) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
