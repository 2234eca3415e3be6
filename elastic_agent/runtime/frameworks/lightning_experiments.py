"""Tells apart the Lightning trainings that share a folder.

Without a `dirpath`, all scripts that run in one directory save below it, and stock Lightning starts
each afresh. A launch therefore resumes only a training that was the same experiment.
"""

import hashlib
import os
import re
import secrets
import sys
from pathlib import Path
from typing import Any

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.checkpoints import json_lines
from elastic_agent.runtime.checkpoints.access import is_lasting
from elastic_agent.runtime.run import is_this_run, run_id

LOG = "_resilient_experiments.jsonl"


def label_of(trainer: Any, home: str, number: int, named: str | None) -> str:
    """Return the suffix for this training's files, which is empty for the folder's first training.

    Args:
        number: Which of this process's trainings in the folder it is.
        named: The checkpoint that the script has asked for.
    """
    log, named = Path(home, LOG), named and os.path.abspath(named)
    launch = {
        "run": run_id(),
        "number": number,
        "script": _script(),
        "model": _digest(re.sub(r"0x[0-9a-f]+", "", repr(trainer.lightning_module))),
        # A `default_root_dir` identifies the training, so the arguments may then differ.
        "arguments": _arguments(trainer) if os.path.abspath(home) == os.getcwd() else [""],
        "named": named,
    }
    earlier = [other for other in json_lines.read(log) if other["number"] == number]
    match = next((other for other in earlier if is_this_run(other["run"])), None)
    if match is None:
        alike = next(
            (other for other in reversed(earlier) if _is_same_experiment(launch, other)), None
        )
        if earlier and not alike:
            notice(
                f"the trainings in {home} had another script, model, ckpt_path or other "
                "arguments, so this is a new one. To resume one of those, pass its ckpt_path."
            )
        match = launch | {"id": secrets.token_hex(4)}
        match |= {key: alike[key] for key in ("id", "named")} if alike else {}
        if match not in earlier[-1:]:
            try:
                json_lines.append(log, match)
            except OSError as error:
                if not is_lasting(error):
                    raise
                notice(f"warning: cannot note this training in {home}: {error}.")
                if not alike:
                    return f"-{run_id() or match['id']}-{number}"
    # Read the log again, because another job may have appended to it first.
    return "" if match["id"] == json_lines.read(log)[0]["id"] else f"-{match['id']}"


def _is_same_experiment(launch: dict[str, Any], other: dict[str, Any]) -> bool:
    return (
        all(launch[key] == other[key] for key in ("script", "model"))
        and not set(launch["arguments"]).isdisjoint(other["arguments"])
        and launch["named"] in (None, other["named"])
    )


def _script() -> str:
    relative = os.path.relpath(sys.argv[0] or ".")
    return os.path.basename(relative) if relative.startswith("..") else relative


def _arguments(trainer: Any) -> list[str]:
    """Return digests of argv. Launches that differ only in a step or epoch limit share one."""
    pieces = re.split(r"(?<![\w.])([0-9]+)(?![\w.])", "\0".join(sys.argv[1:]))
    limits = {str(trainer.max_steps), str(trainer.max_epochs)}
    places = [place for place, piece in enumerate(pieces) if place % 2 and piece in limits]
    left_out = [[], places, *([place] for place in places)]
    variants = (
        ["" if n in hidden else piece for n, piece in enumerate(pieces)] for hidden in left_out
    )
    return sorted({_digest(repr(variant)) for variant in variants})


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
