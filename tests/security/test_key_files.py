"""Where agents make their key, and where commands find it."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from elastic_agent.platforms import key_files
from elastic_agent.platforms.detection import detect_locally
from elastic_agent.platforms.job_keys import key_for_agent, keys_for_command
from elastic_agent.platforms.slurm import job_key as slurm
from rendezvous.errors import UsageError
from rendezvous.settings import Settings

EMBEDDED = Settings("job", is_embedded=True)
NFS = SimpleNamespace(mountpoint="/", fstype="nfs4")


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name in ("home", "other home", "temporary", "submit"):
        (tmp_path / name).mkdir()
    (tmp_path / "unwritable").touch()  # Nothing can be made under a file, even by root.
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.chdir(tmp_path)


def agents_key(settings=EMBEDDED, **environ):
    return key_for_agent(settings, detect_locally(environ), environ)


def under_slurm():
    return agents_key(SLURM_JOB_ID="7", SLURM_SUBMIT_DIR="submit")


def test_agents_that_start_together_get_one_key_that_only_their_user_can_read():
    with ThreadPoolExecutor(16) as pool:
        [key] = set(pool.map(lambda _: agents_key(), range(16)))
    assert key.file == str(key_files.in_home()) and len(key.text) == 64
    assert os.stat(key.file).st_mode & 0o777 == 0o600
    assert sorted(os.listdir(os.path.dirname(key.file))) == [".gitignore", "key"]
    assert key in keys_for_command({}, None) and key.text not in repr(key)


def test_a_command_makes_no_key():
    assert list(keys_for_command({}, None)) == os.listdir("home") == []


def test_with_no_home_a_temporary_folder_serves_and_with_neither_the_fix_is_named(monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("unwritable"))
    assert "/temporary/" in agents_key().file
    assert agents_key() in keys_for_command({}, None)
    monkeypatch.setattr(tempfile, "tempdir", "unwritable")
    with pytest.raises(UsageError, match=r"none can be made.*RESILIENT_KEY_FILE"):
        agents_key()
    assert "RESILIENT_KEY_FILE" in agents_key(Settings("job")).how_to_share("host")


@pytest.mark.parametrize(
    "homes", [("home", "other home"), ("unwritable", "home"), ("home", "home")]
)
def test_under_slurm_nodes_agree_whatever_their_homes_are(homes, monkeypatch):
    keys = []
    for home in homes:
        monkeypatch.setenv("HOME", os.path.abspath(home))
        keys.append(under_slurm().text)
    assert keys[0] == keys[1]
    assert keys[0] in (key.text for key in keys_for_command({"SLURM_SUBMIT_DIR": "submit"}, None))
    subprocess.run(["git", "init", "--quiet", "submit"], check=True)
    assert subprocess.check_output(["git", "-C", "submit", "status", "--porcelain"]) == b""


def test_under_slurm_a_shared_home_is_enough_and_its_file_server_agrees(monkeypatch):
    with monkeypatch.context() as on_a_client:
        on_a_client.setattr(slurm.psutil, "disk_partitions", lambda all: [NFS])
        key = under_slurm()
    assert os.listdir("submit") == []
    assert under_slurm().text == key.text


def test_a_key_that_another_user_has_planted_is_not_used(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    (planted := key_files.in_folder("submit")).parent.mkdir()
    planted.touch(0o600)
    planted.write_text("known to the other user")
    assert key_files.read_or_make(planted) is None


def test_a_key_that_all_users_can_read_is_refused_and_a_groups_access_is_taken_away():
    os.chmod((key := agents_key()).file, 0o660)
    assert agents_key() == key and os.stat(key.file).st_mode & 0o777 == 0o600
    os.chmod(agents_key().file, 0o644)
    with pytest.raises(UsageError, match="chmod 600"):
        agents_key()


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b" \n", "is empty"), ("key".encode("utf-16"), "not UTF-8"), (None, "No such file")],
)
def test_a_supplied_file_that_has_no_key_is_named(tmp_path, content, problem):
    if content:
        (tmp_path / "key").write_bytes(content)
    with pytest.raises(UsageError, match=f"RESILIENT_KEY_FILE=key.*{problem}"):
        agents_key(RESILIENT_KEY_FILE="key")
