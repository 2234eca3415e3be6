import asyncio
import subprocess
import sys

import pytest

from elastic_agent.process.command import run_command
from tests.support.launcher import PATIENCE, ROOT, announced, python, until
from tests.support.processes import is_dead


def run(argv, limit=PATIENCE, **options):
    return asyncio.run(run_command(argv, limit=limit, **options))


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        (["echo", "fine; exit 1"], None),
        (["false"], "exited with code 1"),
        (
            ["sh", "-c", "echo a; echo 'GPU 3 is off' >&2; exit 3"],
            "exited with code 3: GPU 3 is off",
        ),
        (["sh", "-c", r"printf '\033[2J\n\n'; exit 1"], r"exited with code 1: \x1b[2J"),
        (["sh", "-c", "kill -9 $$"], "was killed by SIGKILL"),
        (["no-such-check"], "cannot be run: no-such-check: No such file or directory"),
        ([], "cannot be run: the command is empty"),
    ],
)
def test_the_answer_says_why_a_command_failed(argv, complaint):
    assert run(argv) == complaint


def test_the_answer_is_short():
    assert (
        run(python("sys.exit('x' * 1_000_000)"))
        == "exited with code 1: " + "x" * 65 + " ... " + "x" * 130
    )


def test_a_command_gets_its_input_and_both_environments(monkeypatch):
    monkeypatch.setenv("OURS", "a")
    script = 'sys.exit(f\'{len(sys.stdin.read())} {os.getenv("OURS")} {os.getenv("ADDED")}\')'
    answer = run(python(script), stdin=b"x" * 1_000_000, env={"ADDED": "b"})
    assert answer == "exited with code 1: 1000000 a b"


def test_a_command_need_not_read_its_input():
    assert run(["true"], stdin=b"x" * 1_000_000) is None


def test_a_command_that_overruns_is_killed():
    assert run(["sleep", "1000"], limit=0.1) == "did not finish within 0.1 s"


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_command_leaves_no_descendants(loop, tmp_path, cancelled):
    argv = python("child('stray', detach=True); wait_for('go')")
    answer = asyncio.run_coroutine_threadsafe(run_command(argv, limit=PATIENCE), loop)
    stray = announced("stray")
    if cancelled:
        answer.cancel()
        until(lambda: not asyncio.all_tasks(loop))
    else:
        (tmp_path / "go").touch()
        assert answer.result(PATIENCE) is None
    assert is_dead(stray)


def test_commands_do_not_need_torch():
    check = "import sys, elastic_agent.process.command; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
