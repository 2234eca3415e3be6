"""The boot module: invisible to a script, except that its second process group works."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed import TCPStore

from rendezvous.records.base import Endpoint

SHOW = """
import os, sys
print(os.environ.get("PYTHONPATH"), sys.path, getattr(sys, "customized", None))
"""
HOOKED = "import sys; print('_resilient_reinit' in sys.modules, 'torch' in sys.modules)"


@pytest.mark.parametrize("path", [None, "mine", ":mine:/other"])
def test_a_script_sees_its_own_path_and_sitecustomize(job, monkeypatch, path):
    Path("mine").mkdir()
    Path("mine/sitecustomize.py").write_text("import sys; sys.customized = __name__")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if path:
        monkeypatch.setenv("PYTHONPATH", path)
    command = [sys.executable, "-c", SHOW]
    [worker_exit] = job(command=command).run()
    assert (worker_exit.stdout, worker_exit.stderr) == (
        subprocess.check_output(command, text=True),
        "",
    )


def test_an_error_in_the_users_sitecustomize_is_not_hidden(job, monkeypatch):
    Path("sitecustomize.py").write_text("import no_such_module")
    monkeypatch.setenv("PYTHONPATH", ".")
    [worker_exit] = job("pass").run()
    assert worker_exit.finished
    assert "no_such_module" in worker_exit.stderr


def test_a_python_behind_a_shell_wrapper_is_hooked_without_importing_torch(job):
    [worker_exit] = job(command=["sh", "-c", '"$@"', "-", sys.executable, "-c", HOOKED]).run()
    assert worker_exit.stdout == "True False\n"


def test_a_second_process_group_does_not_read_the_keys_of_the_first(job):
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    script = """
        import datetime, threading, torch, torch.distributed as dist
        for group in range(3):
            # Rank 0 goes first, so the old keys are all that there is of rank 1.
            if group and LOCAL_RANK == 0:
                threading.Timer(0.3, announce, [f"waiting{group}"]).start()
            elif group:
                wait_for(f"waiting{group}.pid")
            dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
            total = torch.ones(1)
            dist.all_reduce(total)
            print(int(total), dist.distributed_c10d._get_default_store().add("visits", 1) <= 2)
            dist.barrier()
            dist.destroy_process_group()
    """
    exits = job(script, workers=2).run(master=Endpoint(address="127.0.0.1", port=store.port))
    assert [(e.exit_code, e.stdout.count("2 True\n")) for e in exits] == [(0, 3)] * 2, exits


def test_a_store_of_the_scripts_own_is_left_alone(job):
    rounds, own = (TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) for _ in "12")
    script = f"""
        from torch.distributed import TCPStore
        TCPStore(host_name="localhost", port=9, is_master=True).set("asked for", "stock's")
        TCPStore("localhost", {own.port}).set("asked for", "its own")
    """
    master = Endpoint(address="127.0.0.1", port=rounds.port)
    [worker_exit] = job(script, stock_store=("127.0.0.1", 9)).run(master=master)
    assert worker_exit.finished, worker_exit.stderr
    assert (rounds.get("asked for"), own.get("asked for")) == (b"stock's", b"its own")
