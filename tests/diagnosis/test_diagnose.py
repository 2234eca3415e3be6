import signal
import subprocess
import sys

import pytest

from elastic_agent.diagnosis import signatures
from elastic_agent.diagnosis.diagnose import diagnose
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.policy.rules import ConfiguredPolicy
from elastic_agent.workers import FailedCollective, WorkerExit
from rendezvous.records.faults import Fault
from tests.support.outputs import (
    AT_EXIT,
    CUDA_WARNINGS,
    ECC,
    PEER_GONE,
    PROGRESS,
    WATCHDOG_TIMEOUT,
    chained,
    new_backend,
    new_backends_error,
    ranked,
    traceback,
    watchdog,
)

EXIT_1 = {"exit_code": 1}
EXIT_42 = {"exit_code": 42}
ABORTED = {"signal": signal.SIGABRT}
KILLED = {"signal": signal.SIGKILL}
STOPPED = {"signal": signal.SIGTERM, "stopped": True}

TYPO = "NameError: name 'modle' is not defined"
REMOTE = "torch.distributed.DistBackendError: NCCL error\nncclRemoteError: A call failed"
PEER_EXITED = "remote process exited or there was a network error"
AFTER_AN_ERROR = ranked(
    traceback("RuntimeError: NCCL communicator was aborted after a previous error")
)
LINK_DOWN = (
    "gpu-1:7:9 [0] net_ib.cc:203 NCCL WARN NET/IB : mlx5_0:1 {}\ngpu-1:7:9 [0] NCCL INFO x\n"
)


def fault_of(stderr="", *, kernel=(), policy=None, **how) -> Fault | None:
    worker = WorkerExit(rank=3, local_rank=1, stderr=stderr, **(how or EXIT_1))
    return diagnose(worker, kernel, policy or RestartPolicy(), agent="a", node="gpu-1", seat=2)


def label(fault: Fault | None) -> str | None:
    if fault is None:
        return None
    flags = ("widespread", "timed_out", "victim", "user_code", "network")
    return next((name for name in flags if getattr(fault, name)), fault.kind)


def test_a_fault_says_who_failed_and_how():
    assert fault_of(PROGRESS + ranked(traceback(TYPO)) + AT_EXIT) == Fault(
        kind="crash",
        agent="a",
        node="gpu-1",
        seat=2,
        rank=3,
        exit_code=1,
        error=TYPO,
        detail=traceback(TYPO).rstrip(),
        user_code=True,
        mistake=True,
    )


def test_a_worker_that_finished_has_no_fault_whatever_it_printed():
    assert fault_of(ECC, exit_code=0) is None


@pytest.mark.parametrize(
    ("expected", "fragment"), [row for row in signatures.table() if row[0] != "xid"]
)
def test_each_signature_gives_its_class(expected, fragment):
    expected = "crash" if expected == "ambiguous" else expected
    assert label(fault_of(traceback(f"RuntimeError: {fragment}"))) == expected
    assert label(fault_of(watchdog(fragment), **ABORTED)) == expected


@pytest.mark.parametrize("how", [EXIT_1, EXIT_42, ABORTED, KILLED, STOPPED], ids=str)
@pytest.mark.parametrize(
    "stderr",
    [
        "CUDA error: uncorrectable ECC error encountered",
        PROGRESS + ECC,
        traceback(ECC),
        ranked(traceback(ECC)) + CUDA_WARNINGS.format("driver shutting down") * 300 + AT_EXIT,
        watchdog(ECC),
        chained(ECC, PEER_GONE),
        f"\x1b[1;35m{ECC}\x1b[0m".replace("\n", "\r\n"),
    ],
    ids=["bare", "hints", "traceback", "buried", "watchdog", "chained", "terminal"],
)
def test_output_that_ends_in_an_ecc_error_is_hardware(stderr, how):
    fault = fault_of(stderr, **how)
    assert label(fault) == "hardware"
    assert "uncorrectable ECC error" in fault.error
    assert "uncorrectable ECC error" in fault.detail


CASES = {
    "a bus error": ("user_code", traceback("RuntimeError: worker is killed by signal: Bus error.")),
    "a warning that quotes ECC": ("crash", "WARNING: saw 'uncorrectable ECC error encountered'\n"),
    "ECC before more training": ("crash", traceback(ECC) + PROGRESS),
    "ECC before much other output": ("crash", traceback(ECC) + "working\n" * 20),
    "a bare ECC line before more training": ("crash", ECC + PROGRESS),
    "ECC before another exception": ("user_code", ECC + traceback(TYPO)),
    "ECC in the quoted source": ("user_code", traceback(TYPO, source="f('GPU is lost')")),
    "ECC in a thread": ("crash", "Exception in thread monitor:\n" + traceback(ECC, frame="run")),
    "only CUDA's echoes of ECC": ("hardware", CUDA_WARNINGS.format("uncorrectable ECC error") * 99),
    "a logged ECC error, then exit": ("hardware", "ERROR:root:x\n" + traceback(ECC, frame="main")),
    "ECC in a destructor's abort": ("hardware", ranked(traceback(PEER_GONE)) + watchdog(ECC)),
    "ECC in the watchdog first": ("hardware", watchdog(ECC) + ranked(traceback(REMOTE))),
    "a buried assert": (
        "user_code",
        traceback("RuntimeError: CUDA error: device-side assert triggered")
        + CUDA_WARNINGS.format("unknown error") * 300,
    ),
    "a clean-up that fails after a peer went": ("victim", chained(PEER_GONE, TYPO)),
    "a barrier that fails after a typo": ("user_code", chained(TYPO, PEER_GONE)),
    "a typo, then noise about peers": ("user_code", traceback(TYPO) + AT_EXIT),
    "a typo after a warning": ("user_code", "WARNING: failed to load apex\n" + traceback(TYPO)),
    "a typo after a progress bar": ("user_code", "\r 5%|# | [1.2it/s]" + ranked(traceback(TYPO))),
    "a typo before a last progress bar": ("user_code", traceback(TYPO) + "Epoch 1: 5%|# | loss=2"),
    "a victim on the second line": ("victim", ranked(traceback(REMOTE))),
    "a collective timeout": ("timed_out", WATCHDOG_TIMEOUT),
    "no output": ("crash", ""),
    "the new backend's timeout": ("timed_out", new_backend("Operation timed out after 3984 ms")),
    "its lost peer": ("victim", new_backends_error(PEER_EXITED)),
    "its system error": ("network", new_backends_error("unhandled system error")),
    "its exception after a lost peer": ("victim", new_backends_error(PEER_EXITED) + AFTER_AN_ERROR),
    "its exception after a system error": (
        "network",
        new_backends_error("unhandled system error") + AFTER_AN_ERROR,
    ),
    "its exception after a device's error": (
        "hardware",
        new_backend(f"CUDA error during end event query: {ECC.splitlines()[0]}") + AFTER_AN_ERROR,
    ),
    "a typo before nanobind's leaks": (
        "user_code",
        traceback(TYPO) + 'nanobind: leaked 64 types!\n - leaked type "ATOMIC_OP"\n' * 20,
    ),
    "too little shared memory for a data loader": (
        "user_code",
        traceback("RuntimeError: unable to write to file </torch_1>: No space left on device (28)"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_only_the_error_that_ended_the_worker_counts(case):
    expected, stderr = CASES[case]
    assert label(fault_of(stderr)) == expected


@pytest.mark.parametrize(
    ("stderr", "error"),
    [
        (chained("KeyError: 'a'", TYPO), TYPO),
        (chained(TYPO, PEER_GONE), TYPO),
        (ranked(traceback("ValueError: bad\nsecond line")), "ValueError: bad"),
        (
            traceback("NameError: Caught NameError in DataLoader worker process 0.")
            + f"Original {traceback(TYPO, frame='fetch')}",
            TYPO,
        ),
    ],
)
def test_the_error_line_is_the_one_that_explains(stderr, error):
    assert fault_of(stderr).error == error


@pytest.mark.parametrize("how", [KILLED, EXIT_42, {"exit_code": 137}], ids=str)
@pytest.mark.parametrize(
    "stderr",
    [
        "download failed: Connection reset by peer\n",
        traceback(PEER_GONE),
        traceback(TYPO, frame="load") + PROGRESS,
        ECC + PROGRESS,
    ],
)
def test_a_worker_that_was_killed_or_chose_its_exit_code_is_a_plain_crash(stderr, how):
    assert label(fault_of(stderr, **how)) == "crash"


@pytest.mark.parametrize(
    ("expected", "stderr", "stdout"),
    [
        ("hardware", "", ECC),
        ("hardware", traceback(REMOTE), LINK_DOWN.format("Got async fatal event: port error")),
        ("victim", traceback(REMOTE), LINK_DOWN.format("Got non-fatal async event: port active")),
        ("victim", traceback(REMOTE), LINK_DOWN.format("Got async fatal event") + PROGRESS),
        ("user_code", traceback(TYPO), LINK_DOWN.format("Got async fatal event")),
        ("user_code", "", traceback(TYPO)),
        ("crash", "", "upload failed: Connection reset by peer\n"),
    ],
)
def test_stdout_is_read_for_hardware_errors_and_tracebacks(expected, stderr, stdout):
    assert label(fault_of(stderr, stdout=stdout, exit_code=1)) == expected


DIST = "torch.distributed.DistBackendError"
QP = "async fatal event on QP (0x7f) qpn=9: {}"
REAL_ERRORS = {
    "widespread": [
        "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        "RuntimeError: CUDA error: all CUDA-capable devices are busy or unavailable",
        "RuntimeError: No CUDA GPUs are available",
        "RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.",
        "RuntimeError: CUDA unknown error - this may be due to an incorrectly set up environment",
        "torch.AcceleratorError: CUDA error: system not yet initialized",
        "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!",
        "RuntimeError: NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED",
        f"{DIST}: unhandled cuda error\nLast error:\nFailed to bind NVLink SHARP (NVLS) Multicast",
    ],
    "crash": [
        "RuntimeError: CUDA error: unspecified launch failure",
        "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink",
        "RuntimeError: CUDA error: the launch timed out and was terminated",
        "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(...)`",
        f"{DIST}: NCCL error\nncclInternalError: Internal check failed.",
        "OSError: [Errno 5] Input/output error: 'shard-7'",
        "ImportError: libcudnn.so.9: cannot read file data: Input/output error",
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.",
    ],
    "network": [
        "torch.distributed.DistNetworkError: The client socket has timed out after 5000ms",
        f"{DIST}: NET/IB: Got completion with status=IBV_WC_RETRY_EXC_ERR(12) opcode=SEND(0)",
    ],
    "timed_out": ["RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 2000 ms"],
    "victim": [
        "RuntimeError: [gloo/transport/tcp/pair.cc:525] Read error: Connection reset by peer",
        "replicas.PeerLostError: the rank is gone: [Errno 104] Connection reset by peer",
    ],
    "user_code": [
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "ConnectionError: ('Aborted.', ConnectionResetError(104, 'Connection reset by peer'))",
        "urllib.error.URLError: <urlopen error [Errno 104] Connection reset by peer>",
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.",
        "HTTPError: 503 Server busy or unavailable",
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    ],
}


@pytest.mark.parametrize(
    ("expected", "error"), [(key, error) for key in REAL_ERRORS for error in REAL_ERRORS[key]]
)
def test_errors_as_the_libraries_word_them(expected, error):
    assert label(fault_of(ranked(traceback(error)))) == expected


def test_a_gpu_that_hangs_under_rocm_is_the_nodes_fault():
    stderr = "HW Exception by GPU node-2 (Agent handle: 0x55d0) reason :GPU Hang\n"
    assert label(fault_of(stderr, **ABORTED)) == "widespread"


@pytest.mark.parametrize("where", ["stdout", "stderr", "exception"])
@pytest.mark.parametrize(
    ("expected", "event"),
    [
        ("crash", QP.format("invalid request local work queue error")),
        ("crash", QP.format("local access violation work queue error")),
        ("hardware", QP.format("local work queue catastrophic error")),
        ("hardware", "Got async event : local catastrophic error"),
        ("hardware", "async fatal event: local catastrophic error"),
        ("crash", "Got async event : port error"),
        ("crash", "Got non-fatal async event: port error(10)"),
        ("victim", "Got non-fatal async event: client reregistration(17)"),
    ],
)
def test_what_the_network_card_reported_decides_about_a_remote_error(expected, event, where):
    warning = LINK_DOWN.format(event)
    last_error = f"\nLast error:\nNET/IB : mlx5_0:1 {event}" if where == "exception" else ""
    stderr = (warning if where == "stderr" else "") + ranked(traceback(REMOTE + last_error))
    assert label(fault_of(stderr, stdout=warning * (where == "stdout"), exit_code=1)) == expected


NO_GPU = "E0000 cuda_driver.cc:51] failed call to cuInit: no CUDA-capable device is detected\n"


@pytest.mark.parametrize(
    ("expected", "stderr", "how"),
    [
        (None, NO_GPU, STOPPED),
        ("crash", NO_GPU, KILLED),
        ("user_code", ranked(traceback(TYPO)) + NO_GPU, EXIT_1),
        ("victim", NO_GPU + traceback(PEER_GONE), EXIT_1),
        ("victim", traceback(PEER_GONE), EXIT_1 | {"stdout": NO_GPU}),
    ],
)
def test_a_library_that_finds_no_gpu_and_goes_on_does_not_condemn_the_node(expected, stderr, how):
    assert label(fault_of(stderr, **how)) == expected


@pytest.mark.parametrize(
    ("expected", "timed_out", "stderr", "stdout"),
    [
        ("victim", False, "", ""),
        ("victim", False, traceback(TYPO), ""),
        ("crash", False, "[E501 x.cpp:657] NCCL error: unhandled cuda error\n", ""),
        ("timed_out", True, PROGRESS, ""),
        ("timed_out", True, "upload failed: Connection reset by peer\n", ""),
        ("hardware", True, "", LINK_DOWN.format("async fatal event: local catastrophic error")),
    ],
)
def test_a_worker_whose_collective_has_failed_is_a_victim_unless_nccl_says_otherwise(
    expected, timed_out, stderr, stdout
):
    collective = FailedCollective("it has failed", timed_out, waited=7)
    fault = fault_of(stderr, stdout=stdout, collective=collective)
    assert (label(fault), fault.unnoticed) == (expected, 7)


@pytest.mark.parametrize(
    ("expected", "report"),
    [
        ("hardware", "145, RLW_RXPIPE Fatal XC0 i0 Link 13 (0x0409a0c2)"),
        ("victim", "145, RLW_RXPIPE Nonfatal XC0 i0 Link 13 (0x0409a0c2)"),
        (
            "hardware",
            "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
        ),
        ("victim", "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"),
        ("victim", "45, pid=7, name=python, Ch 00000002 caused by previous Xid 145"),
    ],
)
def test_some_xids_say_themselves_whether_they_are_fatal(expected, report):
    kernel = [f"NVRM: Xid (PCI:0018:01:00): {report}"]
    assert label(fault_of(traceback(PEER_GONE), kernel=kernel)) == expected


def test_the_recorded_error_beats_the_output():
    assert fault_of(traceback(PEER_GONE), recorded=traceback(TYPO), exit_code=1).error == TYPO
    assert label(fault_of(recorded="GPU is lost", exit_code=1)) == "hardware"


@pytest.mark.parametrize(
    ("xid", "expected"), [(79, "hardware"), (48, "hardware"), (31, "victim"), (790, "victim")]
)
def test_only_a_fatal_xid_in_the_kernel_log_makes_it_hardware(xid, expected):
    kernel = [f"NVRM: Xid (PCI:0000:79:00): {xid}, pid=48, name=python"]
    assert label(fault_of(traceback(PEER_GONE), kernel=kernel)) == expected


@pytest.mark.parametrize(
    "how",
    [
        {"stderr": traceback(TYPO)},
        {"stderr": ranked(traceback(TYPO)) + AT_EXIT},
        {"recorded": traceback(TYPO)},
    ],
)
def test_a_culprit_that_is_slow_to_die_is_still_a_fault(how):
    fault = fault_of(**how, **STOPPED)
    assert (fault.error, fault.user_code, fault.exit_code, fault.signal) == (TYPO, True, None, None)


@pytest.mark.parametrize(
    "stderr",
    [
        "",
        traceback(TYPO) + PROGRESS,
        traceback(TYPO) + "using the slow path\n",
        traceback(TYPO) + "\r 5%|# | [1.2it/s]",
        traceback(TYPO, frame="load"),
        "ERROR:root:could not load\n" + traceback(TYPO),
        "ERROR: could not reach the metrics server\n",
        "train.py:3: UserWarning: uncorrectable ECC error encountered last week\n  warn(text)\n",
        ranked(traceback(PEER_GONE)),
    ],
)
def test_a_stopped_worker_with_no_error_of_its_own_is_no_fault(stderr):
    assert fault_of(stderr, **STOPPED) is None


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("import no_such_module", "ModuleNotFoundError: No module named 'no_such_module'"),
        ("def f(:", "SyntaxError: invalid syntax"),
        ("try: {}[1]\nexcept KeyError as e: raise ValueError('x') from e", "ValueError: x"),
        ("import atexit; atexit.register(lambda: 1 / 0); raise ValueError('x')", "ValueError: x"),
        pytest.param(
            "def f():\n try: 1 / 0\n except Exception as e: return e\n"
            "raise ExceptionGroup('g', [f()])",
            "ZeroDivisionError: division by zero",
            marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="no exception groups"),
        ),
    ],
)
def test_what_this_python_prints_is_understood(script, error):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    fault = fault_of(result.stderr, exit_code=result.returncode)
    assert (fault.error, fault.user_code) == (error, True)


def test_a_long_traceback_keeps_its_start_and_its_end():
    detail = fault_of(traceback(TYPO, source="f()\n    " * 2000)).detail
    assert detail.startswith("Traceback") and detail.endswith(TYPO) and len(detail) <= 4096


BARS = {
    "tqdm": "\rLoad:   0%|    | 0/4 [00:00<?, ?it/s]\rLoad: 100%|####| 4/4 [00:01<00:00, 3it/s]\n",
    "counting errors": "\rEpoch 1:  50%|##  | 2/4 [00:01<00:01,  1.20s/it, error=0.3, failed=0]",
    "with no total": "failed shards: 12.0MB [00:03, 4.1MB/s]\n",
    "in colour": "\x1b[2K\x1b[32mfailures ━━━━━━━━\x1b[0m 2/4\r\n\x1b[?25h",
    "hand-made": "\rchecked 1, errors 0\rchecked 2, errors 0",
}
SEGFAULT = {"signal": signal.SIGSEGV}


@pytest.mark.parametrize("how", [KILLED, SEGFAULT, ABORTED, EXIT_1, EXIT_42], ids=str)
@pytest.mark.parametrize("bar", BARS)
def test_a_progress_bar_is_never_the_error(bar, how):
    fault = fault_of("loading the data\n" + BARS[bar], **how)
    assert (fault.error, fault.detail) == ("", "")


@pytest.mark.parametrize("bar", BARS)
def test_a_progress_bar_is_cut_from_an_error(bar):
    assert fault_of(traceback(TYPO) + BARS[bar]).detail == traceback(TYPO).rstrip()


def test_a_bar_that_is_closed_at_exit_does_not_hide_the_last_words():
    bar = BARS["counting errors"]
    assert fault_of(f"{bar}no such dataset\n{bar}\n").detail.endswith(":\nno such dataset")


def test_an_error_at_the_end_of_a_bars_line_is_shown_without_the_bar():
    fault = fault_of(BARS["counting errors"] + ECC, **ABORTED)
    assert (label(fault), fault.detail) == ("hardware", ECC.rstrip())


@pytest.mark.parametrize("how", [KILLED, SEGFAULT, {"exit_code": 137}], ids=str)
@pytest.mark.parametrize(
    "stderr",
    [
        "loading the data\n",
        "ERROR: could not reach the metrics server\n",
        "download failed: Connection reset by peer\n",
        NO_GPU,
        traceback(TYPO, frame="load") + PROGRESS,
    ],
)
def test_earlier_output_is_not_the_error_of_a_killed_worker(stderr, how):
    fault = fault_of(stderr, **how)
    assert (fault.error, fault.detail) == ("", "")


@pytest.mark.parametrize(
    ("stderr", "how"),
    [
        ("Fatal Python error: Segmentation fault\n", SEGFAULT),
        ("Caught signal 11 (Segmentation fault: address not mapped to object)\n", SEGFAULT),
        ("double free or corruption (out)\n", ABORTED),
        ("RuntimeError: CUDA error: unspecified launch failure\n", KILLED),
        (traceback(TYPO), KILLED),
    ],
)
def test_a_killed_worker_keeps_an_error_that_its_output_really_holds(stderr, how):
    fault = fault_of(BARS["tqdm"] + stderr, **how)
    assert (fault.error, fault.detail) == (stderr.splitlines()[-1], stderr.rstrip())


@pytest.mark.parametrize(
    "before", [BARS["tqdm"], PROGRESS, "train.py:3: UserWarning: slow\n  warn(text)\n"]
)
def test_only_the_last_words_of_a_worker_that_chose_to_exit_are_quoted(before):
    fault = fault_of(f"loading the data\n{before}no such dataset\n{AT_EXIT}", **EXIT_42)
    assert fault.error == ""
    assert fault.detail.splitlines() == [
        "No error message was recognized. The worker's stderr ends with:",
        "no such dataset",
    ]


def test_a_line_of_our_library_is_no_error_and_its_prefix_matches_no_rule():
    stderr = "[resilient 2027-01-15 08:00:00.503 failover-1 rank 3] restored step 7.\n"
    assert (fault_of(stderr).error, fault_of(stderr).detail) == ("", "")
    assert rule_for(stderr, "503", "restored step") == "rule 2"


def test_a_pattern_sees_output_that_is_not_shown_as_the_error():
    stderr = "ERROR: quota exceeded\n" + BARS["counting errors"]
    assert rule_for(stderr, "quota exceeded", how=KILLED) == "rule 1"
    assert rule_for(stderr, "error=0.3", how=KILLED) == "rule 1"


def rule_for(stderr: str, *patterns: str, how=EXIT_1) -> str | None:
    rules = [{"when": {"stderr": pattern}, "action": "fail_job"} for pattern in patterns]
    policy = RestartPolicy(rules=rules)
    return ConfiguredPolicy(policy).choose(fault_of(stderr, policy=policy, **how)).rule


def test_a_pattern_sees_lines_without_colours_and_rank_prefixes():
    stderr = ranked(traceback("\x1b[35mValueError\x1b[0m: loss is nan"))
    assert rule_for(stderr, "loss is inf", "^ValueError: .* nan$") == "rule 2"


def test_a_slow_pattern_is_no_match_and_does_not_starve_the_others(caplog):
    assert rule_for("a" * 200 + "!", "^(a|aa)+$", "a!") == "rule 2"
    assert "'^(a|aa)+$' is too slow" in caplog.text


@pytest.mark.parametrize(
    ("stderr", "how", "is_mistake"),
    [
        (traceback("KeyError: 'lr'"), EXIT_1, True),
        (traceback("FileNotFoundError: no such dataset"), EXIT_1, False),
        (traceback("urllib.error.URLError: <urlopen error [Errno -3] no DNS>"), EXIT_1, False),
        (traceback("SafetensorError: I/O error: Permission denied (os error 13)"), EXIT_1, False),
        (traceback("RuntimeError: . open file failed with strerror: Broken pipe"), EXIT_1, False),
        (traceback("requests.HTTPError: 503"), EXIT_1 | {"raised_os_error": True}, False),
        ("usage: t.py [-h]\n  [--lr LR]\nt.py: error: no such flag\n", {"exit_code": 2}, True),
        ("Usage: t.py [OPTIONS]\n\nError: No such option: --rl\n", {"exit_code": 2}, True),
        ("cp: error: the disk is gone\n", {"exit_code": 2}, False),
        ("usage: t.py [-h]\nt.py: error: no such flag\n", KILLED, False),
    ],
)
def test_a_mistake_is_what_will_not_pass_by_itself(stderr, how, is_mistake):
    assert fault_of(stderr, **how).mistake == is_mistake


@pytest.mark.parametrize(
    ("stderr", "stdout", "how", "is_fatal"),
    [
        (traceback("bdb.BdbQuit"), "", EXIT_1, True),
        (traceback(TYPO), "-> modle()\n(Pdb) ", EXIT_1, True),
        ("", "(Pdb) Quitting pdb will kill the process. Quit anyway? [y/n] ", EXIT_1, True),
        (traceback(TYPO), "(Pdb) step 5\n", EXIT_1, False),
        ("", "(Pdb) ", KILLED, False),
    ],
)
def test_leaving_pdb_is_fatal(stderr, stdout, how, is_fatal):
    assert fault_of(stderr, stdout=stdout, **how).fatal == is_fatal
