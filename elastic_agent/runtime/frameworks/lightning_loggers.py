"""Keeps all rounds of a run in one `version_N` folder of Lightning's loggers."""

import csv
from pathlib import Path
from typing import Any

from elastic_agent.runtime.frameworks.framework_checkpoints import is_remote
from elastic_agent.runtime.frameworks.lightning_package import package_of
from elastic_agent.runtime.run import run_id

_MARKER = ".resilient-run-{}"  # an empty file that shows which run logs in a folder


def keep_log_folders(trainer: Any) -> None:
    """Call this before `fit`. Only rank 0 writes logs, and tells the others its folder."""
    if not (run_id() and trainer.is_global_zero):
        return
    loggers = package_of(trainer).loggers
    for logger in trainer.loggers:
        has_versions = isinstance(logger, loggers.TensorBoardLogger | loggers.CSVLogger)
        if has_versions and not is_remote(logger.root_dir) and logger._experiment is None:
            was_used = _choose_version(logger)
            if was_used and isinstance(logger, loggers.CSVLogger):
                _append_to_csv(logger)


def _choose_version(logger: Any) -> bool:
    """Return whether an earlier round has logged in the logger's folder."""
    mark = _MARKER.format(run_id())
    if logger._version is None:
        for found in Path(logger.root_dir).glob(f"version_*/{mark}"):
            if (number := found.parent.name.removeprefix("version_")).isdecimal():
                logger._version = int(number)
    version = logger.version
    folder = version if isinstance(version, str) else f"version_{version}"
    path = Path(logger.root_dir, folder, mark)
    if path.exists():
        return True
    _ = logger.experiment  # Create it first: a CSV logger warns about a non-empty folder.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return False


def _append_to_csv(logger: Any) -> None:
    """Continue the metrics file. A new writer deletes it, so create that in an empty folder."""
    folder, version = logger.log_dir, logger._version
    logger._version = f"{Path(folder).name}/.empty"
    try:
        writer = logger.experiment
        Path(logger.log_dir).rmdir()
    finally:
        logger._version = version
    writer.log_dir = folder
    writer.metrics_file_path = str(Path(folder, writer.NAME_METRICS_FILE))
    if Path(writer.metrics_file_path).exists():
        with open(writer.metrics_file_path, newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
