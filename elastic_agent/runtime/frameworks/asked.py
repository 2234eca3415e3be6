"""Checks what a new launch asks to resume from against what its folder has."""

import os
from pathlib import Path

from elastic_agent.runtime.checkpoints.access import exists
from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.frameworks.framework_checkpoints import (
    Checkpoints,
    is_same,
    newest,
    rules_out_checkpoint,
)
from elastic_agent.runtime.state.ownership import Ownership

# A checkpoint's path, False for none at all, or None for the newest.
Asked = str | bool | None


def objection(asked: Asked, checkpoints: Checkpoints, ownership: Ownership, stopped: Path) -> str:
    """Say why the training can do neither as asked nor go on from its newest state, if so.

    To obey would mix two trainings in one folder, and a restart could not tell them apart.
    `stopped` is the folder in which a planned stop saves.
    """
    launches = ownership.launches
    if asked is None or ownership.own_launch or (launches and launches[-1]["asked"] == asked):
        return ""
    paths = checkpoints.paths()
    if not (paths or Folder(stopped).has_checkpoints()):
        return ""
    is_inside = isinstance(asked, str) and any(is_same(path, asked) for path in paths)
    if isinstance(asked, str) and is_inside and _stands_for_the_newest(asked, checkpoints):
        return ""
    # An earlier release has not recorded what it was asked, so this may be the same command.
    if not (launches or is_inside) and (asked or exists(stopped)):
        return ""
    wish = f"to resume from {asked}" if asked else "not to resume"
    return (
        f"the script asks {wish}, but {ownership.folder} has a training that was launched "
        "otherwise. To do as asked, give another folder. To go on with that training, leave "
        "resume_from_checkpoint or ckpt_path out."
    )


def _stands_for_the_newest(path: str, checkpoints: Checkpoints) -> bool:
    """Many scripts look for their last checkpoint themselves, which may even be torn."""
    if is_same(path, checkpoints.paths()[0]) or os.path.basename(path).startswith("last"):
        return True
    try:
        found = newest(checkpoints, None)
        return found is not None and checkpoints.examine(path).step >= found.step
    except Exception as error:
        if not rules_out_checkpoint(error):
            raise
    return True
