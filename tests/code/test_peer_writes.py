"""A worker tells an edit from a write by a worker on another node, whichever node starts first."""

import asyncio
import sys

import pytest
from torch.distributed.elastic.agent.server import WorkerSpec

from elastic_agent.boot._resilient_code import kept
from elastic_agent.code import local
from elastic_agent.code.working_copy import WorkingCopy
from rendezvous.job_key import JobKey

MOMENTS = ("the agent compares the files", "the worker starts", "the worker reads the file")


@pytest.mark.parametrize("changed_before", MOMENTS)
@pytest.mark.parametrize("writer", ["a peer", "the user"])
def test_only_the_users_change_is_hidden(tmp_path, monkeypatch, caplog, writer, changed_before):
    for module in (kept, local):
        monkeypatch.setattr(module, "PEER_WRITE_WAIT", 60 if writer == "a peer" else 0.2)
    caplog.set_level("INFO", local.log.name)
    (tmp_path / "train.py").write_text("import made")
    (made := tmp_path / "made.py").write_text("old")
    spec = WorkerSpec("r", 1, None, entrypoint=sys.executable, args=["-u", f"{tmp_path}/train.py"])

    def reach(moment):
        if moment == changed_before:
            made.write_text("new")

    async def read_in_worker():
        code = local.LocalCode(WorkingCopy(spec), None, size=2, key=JobKey())
        files = await code.read()
        reach("the agent compares the files")
        variables = await code.show(files, is_first_round=True)
        reach("the worker starts")
        worker = kept.KeptFiles(variables[kept.VARIABLE])
        reach("the worker reads the file")
        if writer == "a peer":
            asyncio.get_running_loop().call_later(0.1, code.news, ["made.py"])
        copy = await asyncio.to_thread(worker.original, str(made))
        await asyncio.sleep(0.2)
        code.close()
        return copy

    assert asyncio.run(read_in_worker()) == (None if writer == "a peer" else b"old")
    is_edited_at_the_start = writer == "the user" and changed_before == MOMENTS[0]
    assert ("made.py has been edited" in caplog.text) == is_edited_at_the_start
