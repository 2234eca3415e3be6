"""A worker's lines have the format of the agent's, with the rank added."""

import logging
import re
import socket

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.reporting.logs import logging_to_stderr

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}"


def test_a_worker_and_its_agent_write_the_same_prefix(capsys, monkeypatch):
    monkeypatch.setenv("TORCHRUN_RESILIENT_NODE", "gpu-7")
    monkeypatch.setenv("RANK", "3")
    with logging_to_stderr("gpu-7"):
        logging.getLogger("elastic_agent").info("from the agent.")
    notice("from a worker.")
    assert re.sub(TIME, "TIME", capsys.readouterr().err).splitlines() == [
        "[resilient TIME gpu-7] from the agent.",
        "[resilient TIME gpu-7 rank 3] from a worker.",
    ]


def test_a_script_with_no_launcher_names_its_host(capsys, monkeypatch):
    monkeypatch.delenv("TORCHRUN_RESILIENT_NODE", raising=False)
    monkeypatch.delenv("RANK", raising=False)
    notice("alone.")
    line = re.sub(TIME, "TIME", capsys.readouterr().err)
    assert line == f"[resilient TIME {socket.gethostname()}] alone.\n"
