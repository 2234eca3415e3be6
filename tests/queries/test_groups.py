"""Grouping stacks, and making output readable."""

import pytest

from elastic_agent.cli.stacks import lines_of
from elastic_agent.queries.groups import group_ranks
from elastic_agent.queries.messages import RankReply
from elastic_agent.queries.output import last_lines

TRAINING = [("/job/train.py", 40, "<module>"), ("/venv/torch/c10d.py", 2900, "all_reduce")]
LOADING = [("/job/train.py", 35, "<module>"), ("/job/data.py", 7, "read_shard")]
PINNING = [("/lib/threading.py", 1, "run"), ("/venv/torch/pin.py", 3, "pin")]
LOGGING = [("/lib/threading.py", 1, "run"), ("/job/log.py", 9, "upload")]
PROBE = [("/venv/boot/_resilient_probe/__init__.py", 120, "_serve")]


def from_probe(rank, main, *others):
    def thread(title, frames):
        lines = (
            f'  File "{file}", line {n}, in {name}\n    {name}()\n' for file, n, name in frames
        )
        return f"{title} (most recent call last):\n{''.join(lines)}"

    text = "".join(thread("Another thread", frames) for frames in others)
    return RankReply(rank=rank, state="running", stack=text + thread("The main thread", main))


def from_faulthandler(rank, main, *others):
    def thread(title, frames):
        lines = (f'  File "{file}", line {n} in {name}\n' for file, n, name in frames[::-1])
        return f"{title} 0x{id(frames) + rank:016x} (most recent call first):\n{''.join(lines)}"

    threads = [*(thread("Thread", frames) for frames in others), thread("Current thread", main)]
    return RankReply(rank=rank, state="silent", stack="\n".join(threads).strip())


def grouped(*replies):
    return group_ranks(replies, {one.rank: f"gpu-{one.rank // 8:03}" for one in replies})


def printed(groups, *, all_threads=False):
    result = {"job": "j", "phase": "running", "round": 1, "time": 0, "unanswered": []}
    return list(lines_of(result | {"groups": groups}, all_threads=all_threads))


def functions(thread):
    return [frame["function"] for frame in thread["frames"]]


def test_the_odd_one_of_4096_ranks_is_on_the_last_line_of_one_screen():
    def reply(rank):
        main = [(f"/scratch/{rank // 8}{file}", *rest) for file, *rest in TRAINING]
        others = [PINNING, LOGGING][:: 1 if rank % 2 else -1] if rank else [PINNING]
        return from_probe(rank, LOADING if rank == 17 else main, *others)

    odd, usual = groups = grouped(*map(reply, reversed(range(4096))))
    assert (odd["ranks"], odd["nodes"]) == ([17], ["gpu-002"])
    assert (usual["ranges"], len(usual["nodes"])) == ("0-16, 18-4095", 512)
    assert [(t["ranges"], functions(t)[-1]) for t in usual["other_threads"]] == [
        ("1-16, 18-4095", "upload"),
        ("0-16, 18-4095", "pin"),
    ]
    lines = printed(groups)
    assert len(lines) <= 24
    assert lines[-1].split() == ["1", "17", "gpu-002", "in", "read_shard", "(data.py:7)"]


def test_scattered_ranks_do_not_flood_the_screen():
    groups = grouped(*(from_probe(rank, [LOADING, TRAINING][rank % 2]) for rank in range(4096)))
    assert max(map(len, printed(groups))) < 150


def test_dumps_group_in_spite_of_their_addresses_and_read_like_other_stacks():
    [group] = groups = grouped(*(from_faulthandler(r, LOADING, PROBE, PINNING) for r in (1, 2)))
    assert group["summary"] == "holds the GIL, in read_shard (data.py:7)"
    assert functions(group) == ["<module>", "read_shard"]
    assert list(map(functions, group["other_threads"])) == [["run", "pin"]]
    assert '    File "/venv/torch/pin.py", line 3, in pin' in printed(groups)


@pytest.mark.parametrize(
    ("one", "other", "count"),
    [
        ((f"/tmp/ab/c{'a' * 51}.py", 5, "call"), (f"/tmp/cd/c{'b' * 51}.py", 5, "call"), 1),
        (("<eval_with_key>.12", 5, "forward"), ("<eval_with_key>.14", 5, "forward"), 1),
        (("/job/a.py", 5, "step"), ("/job/a.py", 6, "step"), 2),
        (("/job/a.py", 5, "step"), ("/job/b.py", 5, "step"), 2),
    ],
)
def test_only_a_different_place_in_the_code_splits_a_group(one, other, count):
    assert len(grouped(from_probe(0, [one, *TRAINING]), from_probe(1, [other, *TRAINING]))) == count


def test_a_stack_that_was_cut_or_has_control_characters_is_still_shown():
    reply = from_probe(0, [*TRAINING, ("/job/\x1b[2J.py", 1, "\x07f")])
    cut = reply.stack[50:] + "  [Previous line repeated 996 more times]\n"
    [group] = grouped(reply.replace(stack=cut))
    assert functions(group) == ["all_reduce", "\\x07f"]
    assert group["frames"][-1]["repeats"] == 996
    assert group["summary"].isprintable()


@pytest.mark.parametrize(
    ("output", "lines"),
    [
        ("", []),
        ("1\n2\n3\n4", ["2", "3", "4"]),
        ("a\r\n\r\nb\r\n", ["a", "", "b"]),
        ("start\n\r 10%|#\r 20%|##\r", ["start", " 20%|##"]),
        ("\repoch 1\n\rstep 1\x1b[A\n\rstep 2\x1b[A\repoch 2", ["epoch 2", "step 2"]),
        ("\x1b[1;31mred\x1b[0m\tx\n", ["red     x"]),
        ("\x1b]0;title\x07\x9b2J\u202e\n", ["\\x1b]0;title\\x07\\x9b2J\\u202e"]),
    ],
)
def test_output_is_shown_as_a_terminal_would_leave_it_but_cannot_drive_one(output, lines):
    assert last_lines(output, 3) == lines
