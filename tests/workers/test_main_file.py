import os
import subprocess
import sys
from pathlib import Path

import pytest

from elastic_agent.workers.main_file import main_file

FILES = ["solo.py", "pkg/train.py", "pkg/__main__.py", "pkg/bare/deep.py", "loose/train.py"]


@pytest.mark.parametrize(
    "line",
    ["solo.py", "pkg", "-m solo", "-m pkg", "-m pkg.train", "-m pkg.bare.deep", "-m loose.train"],
)
def test_it_is_the_file_that_python_runs_and_no_package_is_imported_to_find_it(line):
    for name in FILES:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("print(__file__)")
    Path("pkg/__init__.py").write_text("open('imported', 'w')")
    found = main_file([*line.split(), "--lr", "1"])
    assert not Path("imported").exists()
    ran = subprocess.check_output([sys.executable, *line.split()], text=True)
    assert os.path.abspath(found) == ran.strip()


@pytest.mark.parametrize("line", ["-m", "-m absent", "-m json.absent", "-m .relative"])
def test_a_module_that_is_not_there_has_none(line):
    assert main_file(line.split()) is None
