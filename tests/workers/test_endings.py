"""Every way in which a worker can end, and what is then known of it."""

import json
import os
import signal
from pathlib import Path

import pytest
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, LogsDest, LogsSpecs
from torch.distributed.elastic.multiprocessing.errors import record

from elastic_agent.process.streams import TAIL_BYTES, TAIL_SECONDS, Tail
from elastic_agent.workers.log_files import ErrorFile
from tests.support.launcher import announced


def test_each_worker_is_reported_as_it_ends(job):
    running = job("announce(); wait_for(f'go{LOCAL_RANK}'); sys.exit(42 * LOCAL_RANK)", workers=2)
    running.start(seat=3, size=4)
    second = announced("worker1")
    Path("go1").touch()
    ending = running.ending()
    assert (ending.rank, ending.local_rank, ending.pid) == (7, 1, second.pid)
    assert (ending.exit_code, ending.signal, ending.finished) == (42, None, False)
    Path("go0").touch()
    assert running.ending().finished


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGRTMIN + 3])
def test_death_by_any_signal_is_reported(job, number):
    [ending] = job(f"os.kill(os.getpid(), {int(number)}); idle()").run()
    assert (ending.exit_code, ending.signal, ending.stopped) == (None, number, False)


@pytest.mark.parametrize(
    ("command", "code", "reason"),
    [
        (["no-such-program"], 127, "no-such-program: No such file"),
        (["./out"], 126, "./out: Permission denied"),
        (["echo", "a\0b"], 126, "null byte"),
    ],
)
def test_a_program_that_cannot_be_run_ends_as_in_a_shell(job, command, code, reason):
    [ending] = job(command=command).run()
    assert ending.exit_code == code
    assert reason in ending.stderr


def test_workers_that_cannot_be_prepared_end_with_the_reason(job):
    class Broken(DefaultLogsSpecs):
        def reify(self, envs):
            raise KeyError("BUCKET")

    endings = job("pass", workers=2, logs=Broken("logs")).run()
    assert [ending.exit_code for ending in endings] == [126, 126]
    assert "KeyError: 'BUCKET'" in endings[1].stderr


def test_the_tails_are_bounded_and_complete(job):
    [ending] = job(r"""
        os.write(1, b"x" * 1_000_000 + b"last out")
        os.write(2, b"y" * 1_000_000 + b"\xff last err")
        os._exit(1)
    """).run()
    assert ending.stdout == "last out".rjust(TAIL_BYTES, "x")
    assert ending.stderr == "\ufffd last err".rjust(TAIL_BYTES, "y")


def test_a_tail_forgets_what_was_printed_long_ago():
    tail = Tail()
    tail.add(b"old ", now=0)
    tail.add(b"recent", now=100)
    assert tail.text(now=101) == "old recent"
    assert tail.text(now=TAIL_SECONDS + 50) == "recent"
    assert tail.text(now=3600) == ""


def test_a_tail_is_bounded_across_time():
    tail = Tail()
    for second in range(10):
        tail.add(str(second).encode() * (TAIL_BYTES // 2), now=second)
    assert tail.text(now=10) == "8" * (TAIL_BYTES // 2) + "9" * (TAIL_BYTES // 2)


def test_a_descendant_that_floods_the_pipe_does_not_delay_the_ending(job):
    with open(os.devnull, "wb") as null:
        running = job("subprocess.Popen(['yes']); sys.exit('it broke')", stdout=null.fileno())
    assert running.start().ending().stderr == "it broke\n"


def test_what_a_worker_says_on_being_stopped_is_not_its_cause(job):
    running = job("""
        def say(text):
            print(text, file=sys.stderr)
            with open(os.environ["TORCHELASTIC_ERROR_FILE"], "w") as file:
                json.dump({"message": text}, file)
        signal.signal(signal.SIGTERM, lambda *_: (say("after"), sys.exit(1)))
        say("before")
        announce()
        idle()
    """).start()
    announced("worker0")
    [ending] = running.stop()
    assert (ending.stopped, ending.stderr, ending.recorded) == (True, "before\n", "before")
    running.launcher.close()
    assert Path("err").read_text() == "before\nafter\n"


def test_the_traceback_that_record_wrote_is_read(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "error.json")
    monkeypatch.setattr("faulthandler.enable", lambda **_: None)  # it is pytest's
    error_file = ErrorFile("error.json")
    with pytest.raises(ZeroDivisionError):
        record(lambda: 1 / 0)()
    assert error_file.read().startswith("Traceback")
    assert error_file.read().endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize(
    "content",
    [b"", b'{"message": {"mess', b"\xff\x00\xfe", b"[]", b'{"message": 3}', b"[" * 100_000],
    ids=["empty", "cut", "binary", "list", "number", "deep"],
)
def test_a_corrupt_error_file_is_no_error(content):
    error_file = ErrorFile("error.json")
    Path("error.json").write_bytes(content)
    assert error_file.read() == ""


def test_an_error_file_that_is_a_pipe_is_not_waited_for():
    error_file = ErrorFile("error.json")
    os.mkfifo("error.json")
    assert error_file.read() == ""


def test_a_long_traceback_is_cut_and_can_be_encoded():
    error_file = ErrorFile("error.json")
    Path("error.json").write_text(json.dumps({"message": "start" + "x" * 10**6 + "\udcff end"}))
    text = error_file.read()
    assert (text[:5], text[-5:], len(text.encode())) == ("start", "? end", TAIL_BYTES)


class OneErrorFile(LogsSpecs):
    root_log_dir = "."

    def reify(self, envs):
        envs[0]["TORCHELASTIC_ERROR_FILE"] = "error.json"
        return LogsDest({0: ""}, {0: ""}, error_files={0: "error.json"})


def test_an_earlier_rounds_error_file_is_not_this_rounds_cause(job):
    script = """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            with open(os.environ["TORCHELASTIC_ERROR_FILE"], "w") as file:
                json.dump({"message": "first"}, file)
        sys.exit(1)
    """
    twice = job(script, logs=OneErrorFile())
    assert [twice.run(restarts=n)[0].recorded for n in (0, 1)] == ["first", ""]
