"""What an agent runs, named so that one launch can be told from another."""

import functools
import hashlib
import inspect
import os
import re
import shutil
from collections.abc import Callable, Iterator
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
    r"\n[ \t]*(?:from +(?P<dots>\.*)(?P<base>[\w.]*) +)?import +(?P<names>\([^)]*\)|.*)"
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
    root = os.getcwd() if _words(spec)[:2] == ["-u", "-m"] else None
    return _digest_of_files([file] if file else [], root)


def configuration_digest(spec: WorkerSpec) -> str:
    """Covers the files that the arguments name. This blocks."""
    files = {word.rpartition("=")[2] for word in _words(spec) if word.endswith(_EDITED)}
    return _digest_of_files(list(files - {_script(spec)}), None)


def _digest_of_files(files: list[str], root: str | None) -> str:
    """It does not depend on where they are. Their imports are looked for in `root`, or beside."""
    waiting = [(path, root or os.path.dirname(path)) for path in map(os.path.realpath, files)]
    names_in = functools.cache(_names_in)
    digests: dict[str, str] = {}
    while waiting:
        path, folder = waiting.pop()
        with suppress(OSError):
            if path not in digests and os.path.isfile(path):
                data = Path(path).read_bytes()
                digests[path] = hashlib.sha256(data).hexdigest()
                for start, module in _imports(data.decode(errors="replace"), path, folder):
                    waiting += [(file, folder) for file in _files_of(module, start, names_in)]
    return _digest(sorted(digests.values()))


def _imports(text: str, path: str, root: str) -> Iterator[tuple[str, str]]:
    """Yield each name that may be a module, with the folder that it starts from."""
    for match in _IMPORT.finditer(f"\n{text}"):
        start = os.path.normpath(path + "/.." * len(match["dots"])) if match["dots"] else root
        for name in re.findall(r"[\w.]+", match["names"]) or [""]:
            yield start, f"{match['base'] or ''}.{name}"


def _files_of(module: str, folder: str, names_in: Callable[[str], set[str]]) -> Iterator[str]:
    for part in filter(None, module.split(".")):
        if f"{part}.py" in names_in(folder):
            yield f"{folder}/{part}.py"
        if part not in names_in(folder):
            return
        folder = f"{folder}/{part}"
        yield f"{folder}/__init__.py"


def _names_in(folder: str) -> set[str]:
    with suppress(OSError):
        return set(os.listdir(folder))
    return set()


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


def _is_python(spec: WorkerSpec) -> bool:
    return _words(spec)[:1] == ["-u"] or spec.get_entrypoint_name() == "run_script_path"


def _words(spec: WorkerSpec) -> list[str]:
    return [str(a) if isinstance(a, str | int | float) else type(a).__name__ for a in spec.args]


def _digest(words: list[str]) -> str:
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:32]
