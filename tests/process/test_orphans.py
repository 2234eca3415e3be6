"""No process outlives the agent or the keeper, however they die."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.support.launcher import PATIENCE, ROOT, announced, python, until
from tests.support.processes import is_dead

FAMILY = "child('child'); child('stray', detach=True); announce(); idle()"

# An agent without torch, so that it starts quickly. Its arguments are the worker's.
AGENT = f"""
import asyncio, os, signal, sys
sys.path.insert(0, {str(ROOT)!r})
from elastic_agent.process.kept_process import KeptProcess, Program

async def main():
    process = KeptProcess(Program(sys.argv[1:], os.environ, {{1: os.dup(1)}}))
    AFTER_START
    ended = await process.ended()
    print(ended.returncode, await process.stop(signal.SIGTERM, 60))
    try:
        print(os.waitpid(-1, os.WNOHANG))
    except ChildProcessError:
        print("childless")

asyncio.run(main())
"""


@contextmanager
def agent(worker, wrapper=(), after_start="pass"):
    script = AGENT.replace("AFTER_START", after_start)
    argv = [*wrapper, sys.executable, "-c", script, *worker]
    with subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_everything_dies_with_the_agent():
    with agent(python(FAMILY)) as process:
        family = [announced(name) for name in ("worker0", "child", "stray")]
        family.append(family[0].parent())
        process.kill()
        until(lambda: all(map(is_dead, family)))


def test_a_fork_of_the_agent_does_not_keep_workers_alive():
    fork = "os.fork() or (sys.stdin.read(), os._exit(0))"
    with agent(python(FAMILY), after_start=fork) as process:
        family = [announced(name) for name in ("worker0", "child", "stray")]
        until(lambda: len(psutil.Process(process.pid).children()) == 2)
        process.kill()
        until(lambda: all(map(is_dead, family)))


def test_a_workers_group_dies_when_agent_and_keeper_are_killed_together():
    with agent(python("child('child'); announce(); idle()")) as process:
        worker, child = announced("worker0"), announced("child")
        both = [psutil.Process(process.pid), worker.parent()]
        for each in both:
            each.suspend()
        until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in both))
        for each in reversed(both):
            each.kill()
        until(lambda: is_dead(worker) and is_dead(child))


def test_the_agent_cleans_up_after_a_keeper_that_was_killed(job):
    running = job(FAMILY).start()
    family = [announced(name) for name in ("worker0", "child", "stray")]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        family[0].parent().kill()
        ending = running.ending()
        assert (ending.pid, ending.signal, ending.stopped) == (family[0].pid, signal.SIGKILL, False)
        running.stop()
        assert all(map(is_dead, family))
        assert bystander.poll() is None


def test_the_keeper_leaves_signals_that_reach_the_whole_job_to_the_agent(job):
    running = job("announce(); idle()").start()
    keeper = announced("worker0").parent()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        keeper.send_signal(number)
    [ending] = running.stop(signal.SIGUSR2)
    assert ending.signal == signal.SIGUSR2


@pytest.mark.parametrize(
    ("last_act", "returncode"), [("sys.exit(3)", 3), ("os.kill(os.getppid(), 9); idle()", -9)]
)
def test_an_agent_that_is_pid_1_is_left_with_no_children(last_act, returncode):
    as_pid_1 = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*as_pid_1, "true"]).returncode:
        pytest.skip("cannot make a PID namespace here")
    worker = python(f"child('child'); child('stray', detach=True); {last_act}")
    with agent(worker, as_pid_1) as process:
        assert process.communicate(timeout=PATIENCE)[0] == f"{returncode} True\nchildless\n"


def test_workers_get_a_clean_mask_and_keep_only_what_nohup_ignores():
    in_background = ["sh", "-c", 'trap "" HUP INT QUIT; exec "$@"', "-"]
    with agent(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"], in_background) as process:
        _, blocked, _, ignored, *_ = process.communicate(timeout=PATIENCE)[0].split()
    assert int(blocked, 16) == 0
    checked = [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ]
    assert [n for n in checked if int(ignored, 16) >> (n - 1) & 1] == [signal.SIGHUP]


def test_workers_read_the_agents_stdin():
    with agent(["cat"]) as process:
        assert process.communicate("typed\n", timeout=PATIENCE)[0].startswith("typed\n0 True")
