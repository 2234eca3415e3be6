"""What a worker is started with."""

import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.elastic.events.handlers import get_logging_handler
from torch.distributed.elastic.timer import FileTimerRequest

from elastic_agent.boot._resilient_probe.collectives import TIMING_IS_OURS
from elastic_agent.process.orphans import MARKER
from elastic_agent.runtime.recovery.nccl import default_error_handling, for_the_probe
from elastic_agent.workers import numa
from rendezvous.errors import UsageError
from rendezvous.records.base import Endpoint
from tests.support.launcher import announced, until

SHOW = "print(json.dumps(dict(os.environ)))"


def test_a_worker_gets_torchruns_variables_and_the_agents(job, monkeypatch):
    monkeypatch.setenv("PET_AGENT", "resilient")
    monkeypatch.setenv("PET_NODE_NAME", "gpu-1")
    monkeypatch.setenv("RANK", "99")
    monkeypatch.setenv("LC_ALL", "C.UTF-8")  # or Python would add a variable of its own
    monkeypatch.delenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", raising=False)
    master = Endpoint(address="::1", port=1234)
    _, ending = job(SHOW, workers=2).run(
        seat=2, size=4, role_index=1, role_size=3, restarts=3, master=master
    )
    seen = json.loads(ending.stdout)
    del seen[MARKER]
    for_probe = for_the_probe(os.environ, torch.__version__, torch.distributed.is_nccl_available())
    for_probe.pop(TIMING_IS_OURS, None)  # The probe removes it.
    assert seen == {
        **{name: value for name, value in os.environ.items() if name != "PET_AGENT"},
        **for_probe,
        "RANK": "5",
        "LOCAL_RANK": "1",
        "GROUP_RANK": "2",
        "ROLE_RANK": "3",
        "ROLE_NAME": "trainer",
        "WORLD_SIZE": "8",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_WORLD_SIZE": "4",
        "ROLE_WORLD_SIZE": "6",
        "MASTER_ADDR": "::1",
        "MASTER_PORT": "1234",
        "TORCHELASTIC_RESTART_COUNT": "3",
        "TORCHELASTIC_MAX_RESTARTS": "5",
        "TORCHELASTIC_RUN_ID": "job",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHRUN_RESILIENT_RUN_ID": (run_id := seen["TORCHRUN_RESILIENT_RUN_ID"]),
        "WANDB_RUN_ID": f"{run_id}-rank5",
        "WANDB_RESUME": "allow",
        "TORCHELASTIC_ERROR_FILE": ending.error_file,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": default_error_handling(torch.distributed),
    }


BUFFER, TIMING = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_NCCL_ENABLE_TIMING"


@pytest.mark.parametrize(
    ("version", "has_nccl", "given", "added"),
    [
        ("2.6.0+cu124", True, [], {BUFFER, TIMING}),
        ("2.9.0a0+git1234", False, [], {"TORCH_FR_BUFFER_SIZE"}),
        ("2.10.0", True, [], {TIMING}),
        ("2.13.0+cpu", False, [], set()),
        ("2.9.1", True, [BUFFER, TIMING], set()),
        ("2.9.1", True, ["TORCH_FR_BUFFER_SIZE", "NCCL_ENABLE_TIMING"], set()),
    ],
)
def test_the_flight_recorder_is_turned_on_unless_the_user_has_chosen(
    version, has_nccl, given, added
):
    variables = for_the_probe(dict.fromkeys(given, "0"), version, has_nccl)
    assert variables.keys() - {TIMING_IS_OURS} == added


@pytest.mark.parametrize(("connections", "has_timing"), [("1", False), ("8", True)])
def test_timing_stays_off_where_it_would_keep_collectives_from_overlapping(connections, has_timing):
    variables = for_the_probe({"CUDA_DEVICE_MAX_CONNECTIONS": connections}, "2.14.1", True)
    assert (TIMING in variables) == has_timing


SILENT, REPORTING = type("Backend", (), {}), type("Backend", (), {"get_error": None})


@pytest.mark.parametrize(
    ("backends", "given", "expected"),
    [
        ({"ProcessGroupNCCL": SILENT}, None, "3"),
        ({"ProcessGroupNCCL": SILENT}, "0", "0"),
        ({"ProcessGroupNCCL": REPORTING}, None, "1"),
        ({"ProcessGroupNCCL": REPORTING, "ProcessGroupNCCL2": REPORTING}, None, "3"),
    ],
    ids=["2.6", "2.6 with the user's value", "2.13", "2.16"],
)
def test_a_watchdog_whose_abort_could_get_garbage_saved_is_told_not_to_abort(
    job, monkeypatch, backends, given, expected
):
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.delattr(torch.distributed, "ProcessGroupNCCL2", raising=False)
    for class_name, backend in backends.items():
        monkeypatch.setattr(torch.distributed, class_name, backend, raising=False)
    monkeypatch.setenv(name, given) if given else monkeypatch.delenv(name, raising=False)
    [ending] = job(SHOW).run()
    assert json.loads(ending.stdout)[name] == expected


def test_arguments_change_only_where_they_name_the_local_rank(job):
    kept = ["$$", "$$local_rank", "$local_rank_2", "${HOME}", "$", "", "a b\n", "\udcff\udc80"]
    command = ["sh", "-c", 'printf "%s\\0" "$@" > args$RANK', "-", "r${local_rank}.$local_rank"]
    job(command=[*command, 7, *kept], workers=2).run()
    assert Path("args1").read_bytes().split(b"\0")[:-1] == [b"r1.1", b"7", *map(os.fsencode, kept)]


def test_a_large_environment_of_any_bytes_arrives(job, monkeypatch):
    for index in range(8):
        monkeypatch.setenv(f"BIG{index}", "\udcff" * 100_000)
    [ending] = job("print(os.environb[b'BIG7'] == b'\\xff' * 100_000)").run()
    assert ending.stdout == "True\n"


def test_a_worker_leads_a_session_and_holds_none_of_our_descriptors(job):
    job(command=["sh", "-c", "echo $(($$)) > new; mv new worker0.pid; exec sleep 1000"]).start()
    worker = announced("worker0")
    until(lambda: worker.name() == "sleep" and worker.num_fds() == 3)
    assert os.getsid(worker.pid) == worker.pid


def test_with_virtual_local_ranks_each_worker_sees_one_gpu(job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 6")
    spec = {"virtual_local_rank": True}
    seen = [json.loads(ending.stdout) for ending in job(SHOW, workers=2, spec=spec).run()]
    assert [(e["LOCAL_RANK"], e["CUDA_VISIBLE_DEVICES"]) for e in seen] == [("0", "4"), ("0", "6")]
    with pytest.raises(UsageError, match="lower --nproc-per-node"):
        job(SHOW, workers=3, spec=spec)

    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")  # On ROCm this one prevails.
    seen = [json.loads(ending.stdout) for ending in job(SHOW, workers=2, spec=spec).run()]
    assert [e["HIP_VISIBLE_DEVICES"] + e["CUDA_VISIBLE_DEVICES"] for e in seen] == ["22", "33"]


def test_numa_binding_is_what_torch_would_do(job, monkeypatch):
    binding = pytest.importorskip("torch.numa.binding")
    cpu = max(os.sched_getaffinity(0))
    # There is no GPU to be near to.
    monkeypatch.setattr(binding, "_get_validated_logical_cpus_to_bind_to", lambda **_: {cpu})
    spec = {"numa_options": binding.NumaOptions(binding.AffinityMode.NODE)}
    [ending] = job("print(os.sched_getaffinity(0))", spec=spec).run()
    assert ending.stdout == f"{{{cpu}}}\n"

    cpus = {0, 1, 2, 5, 8, 9}
    monkeypatch.setattr(binding, "_get_validated_logical_cpus_to_bind_to", lambda **_: cpus)
    assert numa.bind(SimpleNamespace(**spec), ["train", "--fast"], 0) == (["train", "--fast"], cpus)


def test_the_file_timer_kills_a_late_worker_and_spares_the_agent(job, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ENABLE_FILE_TIMER", "1")
    running = job("print(os.environ['TORCHELASTIC_TIMER_FILE']); announce(); idle()").start()
    request = FileTimerRequest(announced("worker0").pid, "step", 1.0, signal.SIGUSR1)
    fifo = Path(until(lambda: Path("out").read_text().strip()))
    caught = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: caught.append(True))
    try:
        fifo.write_text(request.to_json() + "\n")
        assert running.ending().signal == signal.SIGUSR1
        running.stop()
        until(lambda: not fifo.exists())
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not caught


def test_the_event_handler_hears_of_each_ending(job, monkeypatch):
    heard = []
    monkeypatch.setattr(get_logging_handler("console"), "emit", heard.append)
    job("sys.exit(LOCAL_RANK)", workers=2, spec={"event_log_handler": "console"}).run()
    until(lambda: len(heard) == 2)
    events = [json.loads(record.getMessage())["metadata"] for record in heard]
    assert {e["global_rank"]: e["state"] for e in events} == {0: "SUCCEEDED", 1: "FAILED"}
