"""The libraries that scripts/get-trainer-libraries keeps outside the venv."""

import os

from tests.support.cluster import ROOT


def add_libraries(cluster, *names):
    folders = [ROOT / ".tools" / name for name in names]
    assert all(folder.exists() for folder in folders), "run scripts/get-trainer-libraries"
    cluster.env["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    cluster.env["PATH"] = os.pathsep.join([*(f"{f}/bin" for f in folders), cluster.env["PATH"]])
