import subprocess
import sys
import zipfile

from tests.support.cluster import ROOT


def test_the_wheel_has_every_file_of_both_packages_and_the_hook(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        names = set(wheel.namelist())
        [entry_points] = (wheel.read(name) for name in names if name.endswith("entry_points.txt"))
    files = (
        path
        for package in ("elastic_agent", "rendezvous")
        for path in (ROOT / package).rglob("*.*")
    )
    assert {str(p.relative_to(ROOT)) for p in files if p.suffix not in (".pyc", ".pth")} <= names
    assert "torchrun_resilient.pth" in names  # Python reads it only at the top.
    assert b"[torchrun.handlers]" in entry_points
