import sys

import pytest

from tests.support.cluster import PUPPET


@pytest.fixture
def library(cluster):
    """Installs modules for a script that imports them, and no torch."""
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    folder = cluster.folder / "base" / "lib" / version / "site-packages"
    folder.mkdir(parents=True)
    cluster.env |= {"PYTHONUSERBASE": str(cluster.folder / "base"), "PYTHONPATH": str(folder)}
    cluster.size, cluster.workers = 1, 2

    def install(top, start=lambda: cluster.start("a"), then="", **modules):
        """The script has `top`, imports all the modules, runs `then`, and goes on as a puppet."""
        for name, text in modules.items():
            (folder / f"{name}.py").write_text(f"import os\nPID = os.getpid()\n{text}")
        facts = ", ".join(f"{name}={name}.PID != os.getpid()" for name in modules)
        cluster.opening(f"__import__('elastic_agent').heartbeat()\n{then}\nnote('shared', {facts})")
        script = cluster.puppet_after(f"{top}\nimport {', '.join(modules)}")
        if cluster.script == [PUPPET]:
            cluster.script = [script]
        return start()

    return install
