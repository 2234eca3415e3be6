import asyncio
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

from tests.support.launcher import ALONE, PATIENCE, announced, python, until
from tests.support.processes import is_dead
from tests.support.unkillable import unkillable

DEAF = "signal.signal(signal.SIGTERM, signal.SIG_IGN); announce(); idle()"


def test_workers_and_their_children_get_the_signal_that_was_asked_for(job):
    running = job("child(f'child{LOCAL_RANK}'); announce(); idle()", workers=2).start()
    processes = [announced(name) for name in ("worker0", "worker1", "child0", "child1")]
    endings = running.stop(signal.SIGUSR1)
    assert [(e.signal, e.stopped) for e in endings] == [(signal.SIGUSR1, True)] * 2
    assert not any(process.is_running() for process in processes)


def test_a_worker_gets_time_to_save_and_has_not_finished_by_exiting_0(job):
    running = job("""
        signal.signal(signal.SIGTERM, lambda *_: (announce("saving"), wait_for("go"), sys.exit(0)))
        announce()
        idle()
    """).start()
    announced("worker0")
    stopping = running.begin_stop()
    announced("saving")
    assert not stopping.done()
    Path("go").touch()
    assert stopping.result(PATIENCE)
    ending = running.ending()
    assert (ending.exit_code, ending.stopped, ending.finished) == (0, True, False)


def test_a_worker_that_ignores_the_signal_is_killed_after_the_grace(job):
    running = job(DEAF).start()
    announced("worker0")
    [ending] = running.stop(grace=0.05)
    assert (ending.signal, ending.stopped) == (signal.SIGKILL, True)


@pytest.mark.parametrize("how", ["kill", "cancel"])
def test_an_endless_grace_can_be_cut_short(job, how):
    running = job("signal.signal(15, lambda *_: announce('told')); announce(); idle()").start()
    worker = announced("worker0")
    stopping = running.begin_stop()
    announced("told")
    if how == "kill":
        running.call("kill")
        assert stopping.result(PATIENCE)
    else:
        stopping.cancel()
    until(lambda: is_dead(worker))


def test_a_stop_may_follow_the_start_at_once(job):
    [ending] = job(command=["sleep", "1000"]).start().stop()
    assert (ending.signal, ending.stopped) == (signal.SIGTERM, True)


def test_a_worker_that_ended_before_the_signal_reached_it_was_not_stopped(job):
    running = job("announce(); wait_for('go')").start()
    worker = announced("worker0")
    keeper = worker.parent()
    keeper.suspend()  # so that the order is given before the exit is known
    until(lambda: keeper.status() == psutil.STATUS_STOPPED)
    Path("go").touch()
    until(lambda: is_dead(worker))
    assert running.begin_stop().result(PATIENCE)  # The stop also continues the keeper.
    assert running.ending().finished


def test_a_worker_that_is_slow_to_die_of_its_own_fault_was_not_stopped(job):
    running = job("announce(); idle()", workers=2).start()
    culprit, _ = announced("worker0"), announced("worker1")
    with unkillable(culprit.pid):
        culprit.kill()
        until(lambda: culprit.status() in (psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE))
        stopping = running.begin_stop()
        assert running.ending().stopped
    assert stopping.result(PATIENCE)
    ending = running.ending()
    assert (ending.rank, ending.signal, ending.stopped) == (0, signal.SIGKILL, False)


def test_a_worker_that_outlives_sigkill_is_given_up(job):
    running = job(DEAF, kill_timeout=0.2).start()
    with unkillable(announced("worker0").pid):
        assert running.begin_stop(grace=0).result(PATIENCE) is False
        ending = running.endings.get_nowait()
    assert (ending.exit_code, ending.signal, ending.stopped) == (None, None, True)


def test_a_worker_that_is_slow_to_die_of_sigkill_is_waited_for(job, caplog):
    running = job(DEAF).start()
    with unkillable(announced("worker0").pid):
        stopping = running.begin_stop(grace=0)
        until(lambda: "rank 0 is slow to exit" in caplog.text or stopping.done())
        assert not stopping.done()
    assert stopping.result(PATIENCE)


def test_a_descendant_that_outlives_sigkill_is_not_overlooked(job):
    running = job("child('stray', detach=True)", kill_timeout=0.2).start()
    assert running.ending().finished
    with unkillable(announced("stray").pid):
        assert running.begin_stop(grace=0).result(PATIENCE) is False


def test_a_stray_is_signalled_only_when_the_workers_are_gone(job):
    running = job("""
        worker = os.getpid()
        def note(*_):
            with open("order", "w") as file:
                file.write("early" if os.path.exists(f"/proc/{worker}") else "after")
            os._exit(0)
        child("stray", detach=True, setup=lambda: signal.signal(signal.SIGTERM, note))
        signal.signal(signal.SIGTERM, lambda *_: (announce("saving"), wait_for("go"), sys.exit()))
        announce()
        idle()
    """).start()
    announced("worker0")
    stopping = running.begin_stop()
    announced("saving")
    Path("go").touch()
    assert stopping.result(PATIENCE)
    assert Path("order").read_text() == "after"


def test_descendants_that_keep_forking_are_all_killed(job):
    running = job("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        announce()
        for _ in range(5000):
            if os.fork():
                os._exit(0)
            os.setsid()
            time.sleep(0.02)
    """).start()
    assert running.ending().finished
    running.stop(grace=0.05)


def test_suspended_workers_resume_and_can_be_stopped(job):
    running = job("signal.signal(15, lambda *_: sys.exit(7)); announce(); idle()").start()
    worker = announced("worker0")
    for method, suspended in [("suspend", True), ("resume", False), ("suspend", True)]:
        running.call(method)
        until(lambda: (worker.status() == psutil.STATUS_STOPPED) == suspended)  # noqa: B023
    [ending] = running.stop()
    assert ending.exit_code == 7


def test_closing_the_launcher_kills_what_was_not_stopped(job):
    running = job(DEAF).start()
    worker = announced("worker0")
    running.launcher.close()
    until(lambda: is_dead(worker))


def test_a_start_that_hangs_on_the_file_system_can_be_cancelled(job):
    entered, released = threading.Event(), threading.Event()

    class Hanging(DefaultLogsSpecs):
        def reify(self, envs):
            entered.set()
            released.wait()
            return super().reify(envs)

    stuck = job("idle()", logs=Hanging("logs"))
    starting = stuck.submit(stuck.launcher.start(ALONE, stuck.endings.put))
    assert entered.wait(PATIENCE)
    starting.cancel()
    until(lambda: not asyncio.all_tasks(stuck.loop))
    released.set()
    until(lambda: list(Path("logs").glob("*/attempt_0/0")))


def test_rounds_leak_no_descriptors_or_threads(job):
    repeated = job(command=["echo"], workers=2, logs={"tee": Std.ALL})
    me = psutil.Process()
    fds, threads = me.num_fds(), threading.active_count()
    for restarts in range(5):
        repeated.run(restarts=restarts)
    until(lambda: me.num_fds() <= fds and threading.active_count() <= threads)


@pytest.mark.parametrize(
    ("word", "is_waited_for"),
    [("resource_tracker import main", True), ("torch_shm_manager", False)],
)
def test_a_helper_that_never_ends_is_killed_and_only_pythons_holds_up_the_stop(
    job, word, is_waited_for
):
    command = [*python("announce('helper'); idle()"), word]
    Path("start.py").write_text(f"import subprocess; subprocess.Popen({command})")
    running = job(command=[sys.executable, "start.py"]).start()
    helper = announced("helper")
    assert running.ending().finished
    running.stop(signal.SIGKILL, 0)
    assert is_dead(helper) == is_waited_for
    until(lambda: is_dead(helper))
