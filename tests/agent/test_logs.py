"""Neither a full disk nor a console that nobody reads costs the job, or keeps an agent alive."""

import contextlib
import os
import signal
import socket
import subprocess

import pytest

from tests.support.cluster import BIN, PUPPET

SMALL_DISK = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o nr_inodes=$0 none disk && exec "$@"']


@pytest.mark.parametrize(
    ("inodes", "warning"),
    [(7, "cannot make this round's log files"), (1, "cannot make the log folder")],
    ids=["at a restart", "from the start"],
)
def test_with_a_full_log_dir_the_job_goes_on(cluster, inodes, warning):
    (cluster.folder / "disk").mkdir()
    prefix = [*SMALL_DISK, str(inodes)]
    if subprocess.run([*prefix, "true"], cwd=cluster.folder, check=False).returncode:
        pytest.skip("this user may not mount a file system")
    cluster.size = 1
    cluster.opening("print('in round', ROUND)")
    flags = ["--standalone", "--log-dir", "disk/logs", "--tee", "3"]
    agent = cluster.execute(*prefix, BIN / "resilient", "run", *flags, PUPPET)
    cluster.order(cluster.round(1)[0], "os.abort()")
    agent.says("in round 2")
    cluster.finish(agent)
    agent.says(f"{warning}: .*No space left(.|\n)*succeeded in round 2")


@pytest.mark.parametrize("ending", ["SIGTERM", "success"])
def test_an_agent_whose_stderr_is_blocked_still_exits(cluster, ending):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"x")
    os.set_blocking(writer, True)
    del cluster.env["OMP_NUM_THREADS"]  # So that torch has a warning of its own to print.
    cluster.opening("print('a line', file=sys.stderr); note('printed')")
    line = [BIN / "torchrun", "--agent", "resilient", "--nproc-per-node", "2"]
    agent = cluster.execute(*line, PUPPET, stderr=writer)
    cluster.until_noted("printed", 2)
    agent.signal(signal.SIGTERM) if ending == "SIGTERM" else cluster.write("finish", "")
    assert agent.wait() == (143 if ending == "SIGTERM" else 0)
    os.close(reader), os.close(writer)


@pytest.mark.long
@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", ["read", "SIGTERM"])
def test_at_the_end_a_slow_reader_is_waited_for(cluster, ending):
    ours, theirs = socket.socketpair()  # Unlike a pipe, it cannot be enlarged to take the rest.
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    script = cluster.write("train.py", "print('x' * 100_000); print('the last line')")
    with ours:
        with theirs:
            agent = cluster.execute(BIN / "resilient", "run", script, stdout=theirs)
        agent.says("Waiting with no limit for stdout")
        if ending == "read":
            assert ours.makefile().read() == "x" * 100_000 + "\nthe last line\n"
            assert agent.wait() == 0
        else:
            agent.signal(signal.SIGTERM)
            assert agent.wait() == 143
            agent.says("stdout takes no more output")
