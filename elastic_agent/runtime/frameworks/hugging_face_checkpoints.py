"""Finds and validates the checkpoints of Hugging Face's `Trainer`, without reading tensors.

The trainer writes directly into `checkpoint-N`, with no completion marker. However, rank 0 writes
`trainer_state.json` after its other files and all ranks' shards. Only the ranks' random generator
files may come later.
"""

import json
import os
import re
import stat
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from elastic_agent.runtime.checkpoints.access import exists, is_damage, names_in
from elastic_agent.runtime.frameworks.framework_checkpoints import (
    OPTIMIZER_STATE,
    OUR_KEY,
    read_inertly,
)
from elastic_agent.runtime.state.sources import FrameworkCheckpoint

STATE_FILE = "trainer_state.json"

_NAME = re.compile(r"checkpoint-([0-9]+)")
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model.*")
_OPTIMIZER = re.compile(r"optimizer.*")
_DEEPSPEED = re.compile(r"global_step.*")  # a folder with the weights, optimizer and scheduler
# Only the trainer's own files are validated, because a callback may add files in any format.
_TRAINERS_FILE = re.compile(
    r"((adapter_|pytorch_)?model([-_]([0-9]+|fsdp).*)?|optimizer(_[0-9]+)?|scheduler|scaler"
    r"|rng_state(_[0-9]+)?|training_args|.*_(model|optim)_states)\.(pt|pth|bin|safetensors)"
)
_READERS = 32  # threads: there is a file for each rank, often on a network file system


@dataclass(frozen=True)
class TrainerCheckpoints:
    folder: str
    ranks: int

    def paths(self) -> list[str]:
        matches = filter(None, map(_NAME.fullmatch, names_in(self.folder)))
        steps = {str(Path(self.folder, match[0])): int(match[1]) for match in matches}
        folders = (path for path in steps if exists(path) and stat.S_ISDIR(os.stat(path).st_mode))
        return sorted(folders, key=steps.__getitem__, reverse=True)

    def step(self, path: str) -> int:
        return int(path.rpartition("-")[2])

    def examine(self, path: str) -> FrameworkCheckpoint:
        step = json.loads(Path(path, STATE_FILE).read_bytes())["global_step"]
        contents = list(_contents(path))
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(_check, (f for f in contents if _TRAINERS_FILE.fullmatch(f.name))))
        names = {file.name for file in contents}
        is_deepspeeds = any(map(_DEEPSPEED.fullmatch, names))
        if not (is_deepspeeds or any(map(_WEIGHTS.fullmatch, names))):
            raise ValueError("it has no weights")
        has_optimizer = "scheduler.pt" in names and any(map(_OPTIMIZER.fullmatch, names))
        if not (is_deepspeeds or has_optimizer):
            return FrameworkCheckpoint(step, path, OPTIMIZER_STATE)
        generators = {f"rng_state_{rank}.pth" for rank in range(self.ranks)}
        if not names >= (generators if self.ranks > 1 else {"rng_state.pth"}):
            return FrameworkCheckpoint(step, path, "a rank's random generators", _run_of(path))
        return FrameworkCheckpoint(step, path, run=_run_of(path))


def _contents(folder: str) -> Iterator[Path]:
    """List a folder recursively. Unlike `rglob`, raise if a subfolder cannot be read."""
    with os.scandir(folder) as entries:
        for entry in entries:
            yield Path(entry.path)
            if entry.is_dir(follow_symlinks=False):
                yield from _contents(entry.path)


def _run_of(path: str) -> str:
    for file in (Path(path, "rng_state_0.pth"), Path(path, "rng_state.pth")):
        if exists(file):
            with file.open("rb") as opened:
                return str(read_inertly(opened).get(OUR_KEY, {}).get("run", ""))
    return ""


def _check(file: Path) -> None:
    """Raise if a safetensors or zip file is truncated."""
    is_intact = _is_intact_safetensors if file.suffix == ".safetensors" else _is_intact_zip
    if not is_intact(file):
        raise ValueError(f"{file.name} is cut short")


def _is_intact_zip(file: Path) -> bool:
    """Unlike `zipfile.is_zipfile`, raise on an I/O error, which is no sign of damage."""
    try:
        zipfile.ZipFile(file).close()
    except zipfile.BadZipFile as error:
        if not is_damage(error):
            raise
        return False
    return True


def _is_intact_safetensors(file: Path) -> bool:
    size = file.stat().st_size
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        if not 0 < length <= size - 8:
            return False
        header = json.loads(opened.read(length))
    ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    return bool(8 + length + max(ends, default=0) == size)
