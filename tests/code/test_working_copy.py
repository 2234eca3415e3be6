"""Which files are kept, and what tells one command from another."""

import shutil
import sys
from pathlib import Path

import pytest
from torch.distributed.elastic.agent.server import WorkerSpec

from elastic_agent.code.working_copy import WorkingCopy
from elastic_agent.launch.task import arguments_of

FILES = {
    "train.py": "import os, a as b\nfrom pkg import (\n    sub,\n)\ndef f(:\n    import space.deep",
    "a.py": "import train",
    "pkg/__init__.py": "",
    "pkg/sub.py": "from . import near\nfrom .inner.far import thing",
    "pkg/near.py": "",
    "pkg/inner/far.py": "from ..up import *",
    "pkg/up.py": "",
    "space/deep.py": "",
    "run.yaml": "",
    "run.sh": "#!/bin/sh",
    "unused.py": "",
    "results.txt": "",
}
PYTHON = set(FILES) - {"run.yaml", "run.sh", "unused.py", "results.txt"}


@pytest.mark.parametrize(
    ("command", "counted"),
    [
        ([sys.executable, "-u", "train.py", "results.txt", "absent.py"], PYTHON),
        ([sys.executable, "-u", "-m", "train", "--config=run.yaml"], {*PYTHON, "run.yaml"}),
        (["./run.sh", "train.py"], {*PYTHON, "run.sh"}),
    ],
)
def test_the_digest_changes_with_what_is_run_and_not_with_its_place(
    tmp_path, monkeypatch, command, counted
):
    def digest():
        spec = WorkerSpec("r", 1, None, entrypoint=command[0], args=command[1:])
        files = WorkingCopy(spec).read()
        return files.source.digest, files.configuration.digest

    for name, text in FILES.items():
        (path := tmp_path / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text), path.chmod(0o755)
    monkeypatch.chdir(tmp_path / "here")
    before = digest()
    monkeypatch.chdir(shutil.copytree(tmp_path / "here", tmp_path / "there"))
    assert digest() == before
    for name, text in FILES.items():
        Path(name).write_text(f"{text}\n# edited")
        assert (digest() != before) == (name in counted), name
        Path(name).write_text(text)


def arguments(line):
    return arguments_of(WorkerSpec("r", 1, None, entrypoint="python", args=line.split()), "job")


@pytest.mark.parametrize(
    ("one", "other", "differing"),
    [
        ("-u a/t.py --lr 1 -n 2", "-u b/t.py -n 2 --lr=1", set()),
        ("-u -m t --lr 1 --name a", "-u -m t --lr 2 --name a", {"--lr"}),
        ("-u t.py --shift -1", "-u t.py --shift -2", {"--shift"}),
        ("-u t.py x lr=1", "-u t.py x lr=2 --amp", {"argument 2", "--amp"}),
        (
            "-u t.py --config c name=a lr=1",
            "-u t.py --config c name=b lr=1",
            {"value 2 after --config"},
        ),
        (f"-u t.py {'x ' * 999}y", f"-u t.py {'x ' * 999}z", {"the last ones"}),
    ],
    ids=range(6),
)
def test_each_argument_is_compared_by_itself(one, other, differing):
    assert {name for name, _ in arguments(one).items() ^ arguments(other).items()} == differing


def test_no_value_of_an_argument_is_stored():
    assert "hunter" not in str(arguments("-u t.py hunter2 --key=hunter2 -phunter2 key=hunter2"))
