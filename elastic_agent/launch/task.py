"""Describes what an agent runs, so that one launch can be told from another."""

import hashlib
import os
import re
from collections import defaultdict

from torch.distributed.elastic.agent.server.api import WorkerSpec

from elastic_agent.workers.main_file import python_arguments, words_of
from rendezvous.options import parse_name
from rendezvous.records.spec import Task

# Only option names are stored in clear. Any other word may be a secret, as in `-pPASSWORD`.
_OPTION = re.compile(r"(?s)(?P<name>--[A-Za-z][\w.-]{0,63}|-[A-Za-z]{1,3})(=(?P<value>.*))?")
_MOST_ARGUMENTS = 128  # A shell may have expanded a pattern to thousands of files.


def task_of(spec: WorkerSpec) -> tuple[Task, str]:
    """Return the task, and a digest of the command. Neither depends on where Python is."""
    words = words_of(spec)
    name = spec.get_entrypoint_name()
    if python_arguments(spec) is not None:
        name = next((word for word in words if word not in ("-u", "-m")), name)
    script = parse_name("the script's name", os.path.basename(name.rstrip("/"))[-255:])
    return Task(role=parse_name("--role", spec.role), script=script), _digest([script, *words])


def arguments_of(spec: WorkerSpec, job_id: str) -> dict[str, str]:
    """Return a digest of each of the script's arguments, keyed by a name to show in messages."""
    words = words_of(spec)
    if (arguments := python_arguments(spec)) is not None:
        words = arguments[2:] if arguments[:1] == ["-m"] else arguments[1:]
    values: dict[str, list[str]] = defaultdict(list)  # by option, and "" for those before any
    option = ""
    for word in words:
        if match := _OPTION.fullmatch(word):
            option = match["name"]
            values[option] += [] if match["value"] is None else [match["value"]]
        else:
            values[option].append(word)

    named: dict[str, list[str]] = defaultdict(list)
    for option, given in values.items():
        for number, value in enumerate(given or [""], start=1):
            name = _name_of(option, number)
            named[name if len(named) < _MOST_ARGUMENTS else "the last ones"] += [name, value]
    return {name: _digest([job_id, *parts])[:8] for name, parts in named.items()}


def _name_of(option: str, number: int) -> str:
    if not option:
        return f"argument {number}"
    return option if number == 1 else f"value {number} after {option}"


def _digest(words: list[str]) -> str:
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:32]
