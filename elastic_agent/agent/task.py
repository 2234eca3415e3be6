"""What an agent runs, named so that one launch can be told from another."""

import hashlib
import inspect
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torch.distributed.elastic.agent.server.api import WorkerSpec

from elastic_agent.workers.main_file import main_file
from rendezvous.options import parse_name
from rendezvous.records import Task

# An argument that ends so names something that people edit, and that a run does not write.
_EDITED = (".py", ".sh", ".yaml", ".yml", ".toml")
# Not `ast`, which takes seconds for a large project, and fails on the mistake that is to be mended.
_IMPORT = re.compile(
    r"(?m)^[ \t]*(?:from +(?P<dots>\.*)(?P<base>[\w.]*) +)?import +(?P<names>\([^)]*\)|.*)"
)


def task_of(spec: WorkerSpec) -> tuple[Task, str]:
    """Return the task, and a digest of the command. Neither depends on where Python is."""
    words = _words(spec)
    name = spec.get_entrypoint_name()
    if _is_python(spec):
        name = next((word for word in words if word not in ("-u", "-m")), name)
    script = parse_name("the script's name", os.path.basename(name.rstrip("/"))[-255:])
    return Task(role=parse_name("--role", spec.role), script=script), _digest([script, *words])


def source_digest(spec: WorkerSpec) -> str:
    """Covers the script, and the modules that it imports from beside it. This blocks."""
    file = _script(spec)
    root = Path() if _words(spec)[:2] == ["-u", "-m"] else None
    return _digest_of_files([file] if file else [], root)


def configuration_digest(spec: WorkerSpec) -> str:
    """Covers the files that the arguments name. This blocks."""
    files = {word.rpartition("=")[2] for word in _words(spec) if word.endswith(_EDITED)}
    return _digest_of_files(list(files - {_script(spec)}), None)


def _digest_of_files(files: list[str], root: Path | None) -> str:
    """It does not depend on where they are. Their imports are looked for in `root`, or beside."""
    waiting = [(Path(file), root or Path(os.path.realpath(file)).parent) for file in files]
    texts: dict[str, str] = {}
    while waiting:
        path, folder = waiting.pop()
        with suppress(OSError, ValueError):
            if path.is_file() and (real := os.path.realpath(path)) not in texts:
                texts[real] = text = path.read_text("utf-8", "replace")
                waiting += [(module, folder) for module in _imported(text, path, folder)]
    return _digest(sorted(texts.values()))


def _script(spec: WorkerSpec) -> str | None:
    if _is_python(spec):
        words = _words(spec)
        arguments = words[1:] if words[:1] == ["-u"] else words
        return main_file(arguments) if arguments else None
    with suppress(OSError, TypeError):
        if callable(spec.entrypoint):
            return inspect.getsourcefile(spec.entrypoint)
        with open(path := shutil.which(str(spec.entrypoint)) or "", "rb") as file:
            return path if file.read(2) == b"#!" else None
    return None


def _imported(text: str, path: Path, root: Path) -> Iterator[Path]:
    """Yield every file that one of the import statements in `text` might load."""
    for match in _IMPORT.finditer(text):
        start = path.parent.joinpath(*[".."] * (len(match["dots"]) - 1)) if match["dots"] else root
        for name in re.findall(r"[\w.]+", match["names"]) or [""]:
            place = start
            for part in filter(None, f"{match['base'] or ''}.{name}".split(".")):
                place /= part
                yield place.with_suffix(".py")
                if not place.is_dir():
                    break
                yield place / "__init__.py"


def _is_python(spec: WorkerSpec) -> bool:
    return _words(spec)[:1] == ["-u"] or spec.get_entrypoint_name() == "run_script_path"


def _words(spec: WorkerSpec) -> list[str]:
    return [str(a) if isinstance(a, str | int | float) else type(a).__name__ for a in spec.args]


def _digest(words: list[str]) -> str:
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:32]
