from contextlib import closing

import pytest

from elastic_agent.health.kernel_log import KernelLog


def xid(number: int, pid: int = 1) -> str:
    return f"NVRM: Xid (PCI:0000:3b:00): {number}, pid={pid}, name=python"


@pytest.fixture
def kernel(tmp_path):
    """A kernel log that has an old report in it, and a function that adds to it."""
    with open(tmp_path / "kmsg", "w", buffering=1) as file:

        def write(*messages: str) -> None:
            file.writelines(f"4,1812,5123456,-;{message}\n" for message in messages)

        write(xid(48))
        with closing(KernelLog(file.name)) as log:
            yield log, write


def test_every_worker_of_a_round_sees_the_xids_of_that_round(kernel):
    log, write = kernel
    write("eth0: link up", xid(79))
    assert log.lines() == log.lines() == [xid(79)]
    write(xid(62))
    log.mark()
    write(xid(74))
    assert log.lines() == [xid(74)]


def test_a_flood_of_harmless_xids_does_not_hide_a_fatal_one(kernel):
    log, write = kernel
    write(*(xid(13, pid) for pid in range(2000)), xid(79))
    assert log.lines() == [xid(13, 0), xid(79)]


def test_a_fatal_xid_is_kept_although_its_number_has_been_harmless(kernel):
    log, write = kernel
    link = "NVRM: Xid (PCI:0000:3b:00): 145, RLW_RXPIPE {} XC0 i0 Link 13 (0x0409a0c2)"
    write(link.format("Nonfatal"), link.format("Nonfatal"), link.format("Fatal"))
    assert log.lines() == [link.format("Nonfatal"), link.format("Fatal")]


@pytest.mark.parametrize(
    ("ours", "is_kept"),
    [
        (["0000:1A:00.0", "00000000:3B:00.0"], True),
        (["0000:1A:00.0", "0001:3B:00.0"], False),
        ([], True),  # CUDA could not say.
    ],
)
@pytest.mark.parametrize("gpu", ["PCI:0000:3b:00", "0000:3b:00", "PCI:0000:3b:00 GPU-I:05"])
def test_the_xid_of_another_jobs_gpu_is_left_out(kernel, gpu, ours, is_kept):
    log, write = kernel
    log.limit_to(ours)
    write(f"NVRM: Xid ({gpu}): 79, GPU has fallen off the bus.")
    assert bool(log.lines()) == is_kept


def test_a_log_that_cannot_be_read_is_empty(tmp_path):
    for path in (tmp_path / "missing", tmp_path):
        with closing(KernelLog(str(path))) as log:
            assert log.lines() == []
