import fcntl
import os
import random
import socket
import struct
import termios
import threading
from pathlib import Path

import pytest
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

from elastic_agent.process import sinks
from elastic_agent.runtime.threads import in_thread
from elastic_agent.workers import log_files
from tests.support.launcher import PATIENCE, announced, until

GREET = "print('out', LOCAL_RANK); print('err', LOCAL_RANK, file=sys.stderr)"


def finish(job, **assignment):
    endings = job.run(**assignment)
    job.launcher.close()
    return endings


def lines(name):
    return sorted(Path(name).read_text().splitlines())


def log_file(name):
    [path] = Path("logs").glob(f"*/attempt_0/{name}")
    return path


def test_any_bytes_pass_through_unchanged(job):
    data = random.Random(0).randbytes(3_000_000) + b"x" * 300_000
    Path("data").write_bytes(data)
    finish(job(command=["sh", "-c", "cat data; printf 'a\\r\\n\\377' >&2"]))
    assert Path("out").read_bytes() == data
    assert Path("err").read_bytes() == b"a\r\n\xff"


def test_a_line_without_an_end_is_shown_while_the_worker_runs(job):
    job("print('epoch 1: 50%', end=''); idle()").start()
    until(lambda: Path("out").read_text() == "epoch 1: 50%")


def test_lines_of_different_ranks_stay_whole_through_a_slow_reader(job):
    ours, theirs = os.pipe()
    script = "for _ in range(3000): os.write(1, b'%d' % LOCAL_RANK * 999 + b'\\n')"
    running = job(script, workers=3, stdout=theirs).start()
    os.close(theirs)
    with open(ours, "rb", buffering=512) as console:
        seen = {console.readline() for _ in range(9000)}
    assert seen == {str(rank).encode() * 999 + b"\n" for rank in range(3)}
    running.stop()


@pytest.mark.parametrize("blocking", [True, False])
def test_a_console_that_is_not_read_holds_back_the_worker_but_not_the_stop(job, blocking):
    ours, theirs = os.pipe()
    os.set_blocking(theirs, blocking)
    script = """
        import select
        os.set_blocking(1, False)
        written = 0
        while written < 50_000_000 and select.select([], [1], [], 0.3)[1]:
            written += os.write(1, b"x" * 4095 + b"\\n")
        print(written, file=sys.stderr)
        announce()
        idle()
    """
    running = job(script, stdout=theirs).start()
    os.close(theirs)
    announced("worker0")
    [ending] = running.stop()
    assert int(ending.stderr) < 1_000_000
    with open(ours, "rb") as console:
        assert len(console.read(int(ending.stderr)).splitlines()) == int(ending.stderr) // 4096


def test_the_last_output_is_left_in_a_pipe_that_is_read_only_after_the_exit(job):
    ours, theirs = os.pipe()
    finish(job("print('x' * 200_000)", stdout=theirs))
    os.set_blocking(ours, False)
    assert len(os.read(ours, 1 << 20)) == 200_001
    os.close(ours), os.close(theirs)


def test_draining_outlasts_a_stall_of_the_reader(monkeypatch, caplog):
    caplog.set_level("INFO", "elastic_agent")
    monkeypatch.setattr(sinks, "STALL_TIMEOUT", 0.01)
    ours, theirs = socket.socketpair()
    sink = sinks.Sink(theirs.detach(), "stdout")
    sink.write(bytes(1 << 21))
    draining = in_thread(sink.drain)
    until(lambda: "Waiting with no limit for stdout" in caplog.text)
    assert not draining.done()
    sink.close()
    with ours, ours.makefile("rb") as console:
        assert len(console.read()) == 1 << 21
    draining.result(PATIENCE)


@pytest.mark.parametrize("trouble", ["Broken pipe", "No space left"])
def test_a_console_that_fails_does_not_stop_training(job, caplog, trouble):
    if trouble == "Broken pipe":
        reader, console = os.pipe()
        os.close(reader)
    else:
        console = os.open("/dev/full", os.O_WRONLY)
    [ending] = finish(job("print('x\\n' * 1_000_000)", stdout=console))
    os.close(console)
    assert ending.finished
    assert caplog.text.count(f"cannot write to stdout: {trouble}") == 1


def test_a_worker_sees_the_agents_terminal_and_its_size(job):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
    script = "print(os.isatty(1), os.isatty(2), *os.get_terminal_size(1))"
    [ending] = finish(job(script, stdout=terminal))
    os.close(terminal)
    assert ending.stdout == "True False 111 33\n"
    with open(screen, "rb") as file:
        assert file.readline() == b"True False 111 33\r\n"


def test_redirected_output_goes_to_files_and_is_still_known(job):
    endings = finish(job(GREET, workers=2, logs={"redirects": {0: Std.ALL, 1: Std.ERR}}))
    assert (lines("out"), lines("err")) == (["out 1"], [])
    assert log_file("0/stdout.log").read_text() == "out 0\n"
    assert log_file("1/stderr.log").read_text() == "err 1\n"
    assert [ending.stderr for ending in endings] == ["err 0\n", "err 1\n"]


def test_tee_prefixes_each_line_once_on_the_console_only(job):
    script = "print('a\\n\\nb', end=''); wait_for('go'); print('c')"
    running = job(script, logs={"tee": Std.OUT}).start()
    until(lambda: Path("out").read_text().endswith("b"))
    Path("go").touch()
    running.ending()
    running.stop()
    running.launcher.close()
    assert Path("out").read_text() == "[trainer0]:a\n[trainer0]:\n[trainer0]:bc\n"
    assert log_file("0/stdout.log").read_text() == "a\n\nbc\n"


def test_the_prefix_template_and_the_rank_filter_are_honoured(job):
    logs = {"tee": Std.OUT, "local_ranks_filter": {1}}
    template = "${hostname}/${role_name}/${rank}/${local_rank} "
    endings = finish(job(GREET, workers=2, logs=logs, log_line_prefix_template=template), seat=2)
    assert lines("out") == [f"{socket.gethostname()}/trainer/5/1 out 1"]
    assert lines("err") == ["err 1"]
    assert log_file("0/stdout.log").read_text() == "out 0\n"
    assert endings[0].stderr == "err 0\n"


def test_matching_lines_are_duplicated(job):
    script = "print('loss 1\\nnoise\\nlast loss', end=''); print('loss', file=sys.stderr)"
    spec = {"duplicate_stdout_filters": ["loss"], "duplicate_stderr_filters": ["absent"]}
    finish(job(script, logs={"tee": Std.ALL}, spec=spec))
    assert (
        log_file("filtered_stdout.log").read_text() == "[trainer0]:loss 1\n[trainer0]:last loss\n"
    )
    assert log_file("filtered_stderr.log").read_text() == ""


def test_a_log_dir_of_dev_null_leaves_output_on_the_console(job):
    [ending] = finish(job(GREET, logs={"log_dir": os.devnull, "tee": Std.ALL}))
    assert (lines("out"), ending.error_file) == (["out 0"], None)


@pytest.mark.parametrize(
    "job_id", ["../up", "/no/such", "a/b 'c\"", "..", pytest.param("é" * 400, id="long")]
)
def test_any_job_id_stays_inside_the_log_dir_and_reaches_the_worker(job, job_id):
    [ending] = job("print(os.environ['TORCHELASTIC_RUN_ID'], end='')").run(job_id=job_id)
    assert ending.stdout == job_id
    assert Path(ending.error_file).resolve().parents[3] == Path("logs").resolve()


def test_no_round_or_run_wipes_anothers_logs(job):
    for _ in range(2):
        run = job(GREET, logs={"redirects": Std.OUT})
        run.run(restarts=0)
        finish(run, restarts=1)
    assert [path.read_text() for path in Path("logs").rglob("stdout.log")] == ["out 0\n"] * 4


def test_without_log_files_the_console_gets_what_it_did(job, caplog):
    run = job(GREET, workers=2, logs={"tee": Std.OUT, "local_ranks_filter": {1}})
    run.run()
    Path("logs").rename("earlier")
    Path("logs").touch()
    endings = finish(run, restarts=1)
    assert [(ending.finished, ending.error_file) for ending in endings] == [(True, None)] * 2
    assert lines("out") == ["[trainer1]:out 1"] * 2
    assert "cannot make this round's log files: [Errno 20]" in caplog.text


def test_a_file_system_that_does_not_answer_is_waited_for_once(job, caplog, monkeypatch):
    released = threading.Event()

    class Hanging(DefaultLogsSpecs):
        def reify(self, envs):
            released.wait()
            return super().reify(envs)

    monkeypatch.setattr(log_files, "OPEN_WAIT", 0.1)
    run = job(GREET, logs=Hanging("logs", redirects=Std.ALL))
    assert run.run()[0].finished and run.run(restarts=1)[0].finished
    assert "has not answered in" in caplog.text and "still does not answer" in caplog.text
    released.set()
    until(lambda: run.run(restarts=2)[0].error_file)
