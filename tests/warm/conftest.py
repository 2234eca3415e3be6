import sys

import pytest


@pytest.fixture
def library(cluster):
    """Installs modules for a script that imports them, and no torch."""
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    folder = cluster.folder / "base" / "lib" / version / "site-packages"
    folder.mkdir(parents=True)
    cluster.env |= {"PYTHONUSERBASE": str(cluster.folder / "base"), "PYTHONPATH": str(folder)}
    cluster.size, cluster.workers = 1, 2

    def install(opening, start=lambda: cluster.start("a"), **modules):
        for name, text in modules.items():
            (folder / f"{name}.py").write_text(f"import os\nPID = os.getpid()\n{text}")
        facts = ", ".join(f"{name}={name}.PID != os.getpid()" for name in modules)
        imports = f"import {', '.join(modules)}; __import__('elastic_agent').heartbeat()"
        cluster.opening(f"{opening}\n{imports}\nnote('shared', {facts})")
        return start()

    return install
