"""The user's files as they are on this node's disk now. Every method blocks."""

import functools
import hashlib
import inspect
import os
import shutil
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from torch.distributed.elastic.agent.server.api import WorkerSpec

from elastic_agent.boot._resilient_code.kept import LARGEST_FILE, changed_at, on_disk, stamp
from elastic_agent.code import Files, FileSet
from elastic_agent.code.imports import read_with_imports
from elastic_agent.workers.main_file import main_file, python_arguments, words_of

# An argument with such a suffix names a configuration file, unless the file is too large for one.
_CONFIGURATION = (".yaml", ".yml", ".toml", ".json", ".jsonnet", ".ini", ".cfg", ".conf", ".gin")
_LARGEST_CONFIGURATION = 1 << 20
# A wrapper may read these without Python. JSON is left out, as a wrapper may also write it.
_READ_BY_WRAPPERS = (".yaml", ".yml", ".toml")


class FileOnDisk(NamedTuple):
    real_path: str
    stamp: str
    is_edited: bool
    changed_at: float


class WorkingCopy:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec, self._cwd = spec, os.getcwd()
        self._arguments = python_arguments(spec)
        self._is_python = self._arguments is not None or callable(spec.entrypoint)
        self.locate()

    def locate(self) -> None:
        """Find the script's folder again, as a symlink to it may now point elsewhere."""
        self._script = self._find_script()
        is_module = self._arguments is not None and self._arguments[:1] == ["-m"]
        is_beside = self._script and self._is_python and not is_module
        self._root = os.path.dirname(os.path.realpath(self._script)) if is_beside else self._cwd

    def name_of(self, path: str) -> str:
        return path.removeprefix(os.path.join(self._root, ""))

    def path_of(self, name: str) -> str:
        return os.path.join(self._root, name)

    def read(self, also: Collection[str] = ()) -> Files:
        """Read the script, its imports and its configuration, plus the modules named in `also`."""
        self.locate()
        read_at, named = time.time(), self._named_files()
        scripts = [path for path in named if path.endswith(".py")]
        if self._script and self._is_python:
            scripts.append(os.path.realpath(self._script))
        search_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        folders = [self._root, *map(os.path.dirname, scripts), *map(os.path.abspath, search_path)]
        modules = read_with_imports(scripts, list(dict.fromkeys(folders)))

        configuration = {path: modules.pop(path) for path in named if path in modules}
        watched = [path for path in named if path.endswith(".sh")]
        for path in (path for path in named if path.endswith(_CONFIGURATION)):
            if not self._is_python and path.endswith(_READ_BY_WRAPPERS):
                watched.append(path)
            elif (content := on_disk(path)) is not None and len(content) <= _LARGEST_CONFIGURATION:
                configuration[path] = content
        if self._script and not self._is_python:
            watched.append(os.path.abspath(self._script))

        found = self._part(modules)
        others = [path for path in map(self.path_of, also) if os.path.isfile(path)]
        modules |= {p: on_disk(p) or b"" for p in others if p.endswith(".py") and p not in modules}
        whole = self._part(modules, [path for path in others if path not in modules])
        source = FileSet(found.digest, whole.contents, whole.watched)
        return Files(source, self._part(configuration, watched), read_at)

    def compare(self, contents: Mapping[str, bytes]) -> dict[str, FileOnDisk]:
        """Compare kept files with the disk. A restart waits for this, so results are cached."""
        self.locate()
        paths = {name: self.path_of(name) for name in contents}
        return {name: _compare(path, stamp(path), contents[name]) for name, path in paths.items()}

    def unhideable_changes(self, files: Files) -> list[str]:
        """List changed watched files, and deleted configuration: no hook fakes `os.path.exists`."""
        watched = {**files.source.watched, **files.configuration.watched}
        return [
            *(name for name, digest in watched.items() if self.digest(name) != digest),
            *(n for n in files.configuration.contents if not os.path.exists(self.path_of(n))),
        ]

    def changed_since(self, files: Files, moment: float) -> list[str]:
        names = sorted(files.source.names | files.configuration.names)
        changed = [name for name in names if changed_at(self.path_of(name)) > moment]
        return changed or [f"a file of {os.path.basename(self._script or 'the script')}"]

    def digest(self, name: str) -> str:
        """Return the digest of a file, or "" if it cannot be read."""
        with suppress(OSError):
            return _digest_of_file(path := self.path_of(name), stamp(path))
        return ""

    def _part(self, contents: Mapping[str, bytes], watched: Iterable[str] = ()) -> FileSet:
        """Build a `FileSet` whose digest depends on the files' contents, and not on their paths."""
        named = {self.name_of(path): content for path, content in contents.items()}
        kept = {name: content for name, content in named.items() if len(content) <= LARGEST_FILE}
        digests = {n: self.digest(n) for n in (*map(self.name_of, watched), *named.keys() - kept)}
        everything = sorted([*map(_digest_of, kept.values()), *digests.values()])
        return FileSet(_digest_of(" ".join(everything).encode()), kept, digests)

    def _named_files(self) -> list[str]:
        words = words_of(self._spec) if self._arguments is None else self._arguments[1:]
        names = (word.rpartition("=")[2].removeprefix("@") for word in words)
        wanted = (name for name in names if name.endswith((".py", ".sh", *_CONFIGURATION)))
        paths = dict.fromkeys(os.path.normpath(os.path.join(self._cwd, name)) for name in wanted)
        return [path for path in paths if path.isprintable() and os.path.isfile(path)]

    def _find_script(self) -> str:
        entrypoint = self._spec.entrypoint
        if self._arguments is not None:
            return (main_file(self._arguments) or "") if self._arguments else ""
        with suppress(TypeError):
            if callable(entrypoint):
                return inspect.getsourcefile(entrypoint) or ""
        program = shutil.which(str(entrypoint)) or ""
        return program if (on_disk(program) or b"").startswith(b"#!") else ""


@functools.lru_cache(maxsize=16384)
def _compare(path: str, stamp: str, kept: bytes) -> FileOnDisk:
    return FileOnDisk(os.path.realpath(path), stamp, on_disk(path) != kept, changed_at(path))


@functools.lru_cache(maxsize=16384)
def _digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@functools.lru_cache(maxsize=16384)
def _digest_of_file(path: str, _stamp: str) -> str:
    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()[:32]
