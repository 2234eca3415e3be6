"""A release has a number and an entry in the changelog, and its agents keep to themselves."""

import re

import pytest

from elastic_agent.cli.main import main as resilient
from rendezvous.version import VERSION
from tests.support.cluster import BIN, ROOT


def test_the_command_the_package_and_the_changelog_name_the_same_version(capsys):
    with pytest.raises(SystemExit):
        resilient(["--version"])
    declared = re.search(r'(?m)^version = "(.*)"', (ROOT / "pyproject.toml").read_text())[1]
    newest = re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[1]
    assert capsys.readouterr().out.strip() == declared == newest


def test_an_agent_of_another_version_refuses_to_join_and_names_both(cluster):
    cluster.size = 1
    [running] = cluster.start_in_order("a")
    cluster.round(1)
    (cluster.folder / "other" / "torchrun_resilient-9.1.0.dist-info").mkdir(parents=True)
    metadata = "Name: torchrun-resilient\nVersion: 9.1.0\n"
    cluster.write("other/torchrun_resilient-9.1.0.dist-info/METADATA", metadata)
    line = [BIN / "resilient", "run", *map(str, cluster.arguments())]
    other = cluster.execute(*line, node="b", env={"PYTHONPATH": "other"})
    assert other.wait() == 2
    assert f"it runs torchrun-resilient {VERSION}, and this agent has 9.1.0" in other.output
    status = cluster.status()
    assert (status["version"], status["spares"], status["restarts"]) == (VERSION, [], 0)
    cluster.finish(running)
