"""Writes a checkpoint's weights as one file, for `torch.load(weights_only=True)`."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.access import exists, is_damage, retrying
from elastic_agent.runtime.checkpoints.differences import is_among, may_differ
from elastic_agent.runtime.checkpoints.files import METADATA, index_file
from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.checkpoints.merged import merge
from elastic_agent.runtime.checkpoints.metadata import write_metadata
from elastic_agent.runtime.checkpoints.parts import Checkpoint, MismatchError, Part
from elastic_agent.runtime.checkpoints.structure import Reference, is_plain
from elastic_agent.runtime.errors import DamageError, last_line
from rendezvous.errors import ResilientError, UsageError
from rendezvous.util.text import abridged


def export(
    source: Path, target: Path, from_lowest_rank: Collection[str], warn: Callable[[str], None]
) -> tuple[Path, list[str]]:
    """Export the newest step in `source`. Return that step's folder, and the names in the file."""
    try:
        steps = retrying(lambda: _steps_in(source))
    except OSError as error:
        raise ResilientError(f"cannot read {source}: {last_line(error)}.") from None
    if not steps:
        raise UsageError(
            f"{source} has no checkpoint. Give a job's checkpoint_dir, or a step-N folder in it."
        )
    if target.is_dir() or not target.parent.is_dir():
        raise UsageError(f"cannot write {target}. Give the name of a file in a folder that exists.")
    newest, *earlier = steps
    try:
        weights = retrying(lambda: _weights(Checkpoint(newest), from_lowest_rank, warn))
    except MismatchError as error:
        raise ResilientError(str(error)) from None
    except Exception as error:
        if isinstance(error, OSError) or not is_damage(error):
            raise ResilientError(
                f"cannot read {newest}: {last_line(error)}. Nothing was written."
            ) from None
        fix = f" To export the step before, give {earlier[0]}." if earlier else ""
        raise ResilientError(
            f"{newest} is incomplete or damaged: {last_line(error)}. Nothing was written.{fix}"
        ) from None
    _write(weights, target)
    try:
        write_metadata(newest)  # Its job may have been killed before it could.
    except (OSError, DamageError) as error:
        warn(f"cannot write torch's {METADATA} in {newest}: {last_line(error)}")
    return newest, list(weights)


def _steps_in(source: Path) -> list[Path]:
    if exists(index_file(source, 0)):
        return [source]
    return [saved.path for saved in Folder(source).checkpoints()]


def _weights(
    checkpoint: Checkpoint, from_lowest_rank: Collection[str], warn: Callable[[str], None]
) -> dict[str, Any]:
    tensors = merge(checkpoint)
    differing: list[str] = []
    split: list[str] = []
    left_out: list[str] = []

    def filled(part: Part, value: Any, path: str) -> Any:
        if isinstance(value, Reference):
            tensor = tensors[part.paths.get(value.name, value.name)]
            if tensor.others:
                is_allowed = may_differ(value, tensor) or is_among(path, from_lowest_rank)
                (differing if is_allowed else split).append(path)
            return tensor.read()
        if isinstance(value, Mapping) and is_plain(list(value)):
            return {key: filled(part, item, f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(filled(part, item, f"{path}.{n}") for n, item in enumerate(value))
        if is_plain(value):
            return value
        left_out.append(path)
        return None

    weights: dict[str, Any] = {}
    for part in map(checkpoint.part, range(checkpoint.size)):
        for name, state in part.structure.items():
            if isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys():
                continue  # Optimizer state is not weights, and would triple the size of the file.
            if name not in weights:
                weights[name] = filled(part, state, name)
            elif isinstance(weights[name], dict):  # A later stage of a pipeline has other layers.
                new = {key: item for key, item in state.items() if key not in weights[name]}
                weights[name] |= filled(part, new, name)
    if split:
        raise MismatchError(
            f"the ranks differ in {abridged(split)}, so each may have only its share of the model. "
            f"If one rank's values will do, pass --from-lowest-rank {split[0].partition('.')[0]}. "
            "Nothing was written."
        )
    if differing:
        warn(f"the ranks differ in {abridged(differing)}. The file has the lowest rank's")
    if left_out:
        warn(f"{abridged(left_out)} would need the script's own classes, and became None")
    return weights


def _write(weights: dict[str, Any], target: Path) -> None:
    """Write atomically, so that an existing file is replaced only by a complete one."""
    pending = target.with_name(f".partial-{os.urandom(8).hex()}")
    try:
        with open(pending, "wb") as file:
            torch.save(weights, file)
        pending.replace(target)
    except (OSError, RuntimeError) as error:
        raise ResilientError(f"cannot write {target}: {last_line(error)}.") from None
    finally:
        pending.unlink(missing_ok=True)
