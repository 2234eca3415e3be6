"""How much memory is left, by files such as the kernel has."""

import pytest

from elastic_agent.runtime.errors import NoRoomError
from elastic_agent.runtime.snapshots.memory import Memory, available

GIB = 1 << 30
MACHINE = {"proc/meminfo": f"MemTotal: {100 << 20} kB\nMemAvailable: {60 << 20} kB\n"}


def v2(path, limit, used=3, cache=1):
    return {
        f"sys/fs/cgroup/{path}/memory.max": limit if limit == "max" else limit * GIB,
        f"sys/fs/cgroup/{path}/memory.current": used * GIB,
        f"sys/fs/cgroup/{path}/memory.stat": f"shmem {GIB}\ninactive_file {cache * GIB}\n",
    }


V1_IN_A_CONTAINER = {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_active_file {GIB}\n",
}


@pytest.mark.parametrize(
    ("groups", "files", "left", "limit"),
    [
        ("0::/", {}, 60, "this machine"),
        ("0::/", v2("", "max"), 60, "this machine"),
        ("0::/", v2("", 200), 60, "this machine"),
        ("0::/", v2("", 16), 14, "the cgroup /, with its limit of 16 GiB,"),
        ("0::/job/step", v2("job", 12) | v2("job/step", "max"), 10, "the cgroup /job, "),
        ("4:memory:/docker/abc\n3:cpu:/\n0::/", V1_IN_A_CONTAINER, 5, "the cgroup /, "),
    ],
)
def test_the_tightest_limit_counts_and_the_page_cache_is_free(tmp_path, groups, files, left, limit):
    for name, text in (MACHINE | files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}")
    size, name = available(tmp_path)
    assert size == left * GIB
    assert name.startswith(limit)


def test_ranks_cannot_all_count_on_the_same_free_memory():
    memory, most = Memory([]), available()[0] * 2 // 3
    with memory.reserving(most, "one rank's copy") as filled:
        with pytest.raises(NoRoomError), memory.reserving(most, "another rank's copy"):
            pass
        filled(most)  # From here on the kernel would count it.
        with memory.reserving(most, "another rank's copy"):
            pass
