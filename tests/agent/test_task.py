"""Which files count as the script, when a run is told from the one before."""

import shutil
import sys
from pathlib import Path

import pytest
from torch.distributed.elastic.agent.server import WorkerSpec

from elastic_agent.agent.task import configuration_digest, source_digest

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
    "results.json": "",
}
PYTHON = set(FILES) - {"run.yaml", "run.sh", "unused.py", "results.json"}


@pytest.mark.parametrize(
    ("command", "counted"),
    [
        ([sys.executable, "-u", "train.py", "results.json", "absent.py"], PYTHON),
        ([sys.executable, "-u", "-m", "train", "--config=run.yaml"], {*PYTHON, "run.yaml"}),
        (["./run.sh", "train.py"], {*PYTHON, "run.sh"}),
    ],
)
def test_the_digest_changes_with_what_is_run_and_not_with_its_place(
    tmp_path, monkeypatch, command, counted
):
    def digest():
        spec = WorkerSpec("r", 1, None, entrypoint=command[0], args=command[1:])
        return source_digest(spec), configuration_digest(spec)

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
