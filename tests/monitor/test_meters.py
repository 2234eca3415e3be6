import asyncio
import os
import signal
import socket
import sys
import threading
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest

from elastic_agent.monitor.meters import LocalMeter, accounting, rdma
from elastic_agent.monitor.meters.bounded import BoundedCall
from elastic_agent.monitor.meters.gpu import is_gpu_working
from elastic_agent.monitor.meters.network import Network, Traffic
from elastic_agent.monitor.meters.nvml import NO_PERMISSION, NOT_SUPPORTED, NvmlBinding
from elastic_agent.monitor.meters.processes import Process, Tree
from elastic_agent.monitor.meters.sock_diag import Connection
from elastic_agent.monitor.usage import ProcessUsage
from elastic_agent.process.kept_process import KeptProcess, Program

MIB = 1 << 20
GPU_IS_LOST = 15

# Runs the code that it is sent, and answers with the value of `answer`.
WORKER = """
import ctypes, mmap, os, signal, socket, threading, time

def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass

def fork(*steps):
    if pid := os.fork():
        return pid
    for step in steps:
        step()
    os._exit(0)

def fork_and_stay(step):
    is_done, done = os.pipe()
    pid = fork(step, lambda: os.write(done, b"."), signal.pause)
    os.read(is_done, 1)
    return pid

def download(address, size):
    global connection
    connection = socket.create_connection(address)
    connection.recv(size, socket.MSG_WAITALL)

channel = socket.socket(fileno=0)
while code := channel.recv(4096):
    answer = 0
    exec(code)
    channel.send(str(answer).encode())
"""


@dataclass
class Worker:
    channel: socket.socket
    keeper: int
    meter: LocalMeter

    def run(self, code):
        self.channel.send(code.encode())
        return int(self.channel.recv(100))

    async def measure(self):
        while (usage := await self.meter.measure([self.keeper])) is None:
            pass  # A busy machine can take more than the meter's second.
        return usage.processes[self.keeper]

    async def use_of(self, code):
        await self.measure()
        self.run(code)
        return await self.measure()

    async def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition(usage := await self.measure()):
            assert time.monotonic() < deadline, usage
            await asyncio.sleep(0.01)
        return usage


@asynccontextmanager
async def started_worker():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        ours.settimeout(30)
        argv = [sys.executable, "-I", "-S", "-c", WORKER]
        process = KeptProcess(Program(argv, {}, {0: theirs.fileno()}))
        try:
            while not process.keeper:
                await asyncio.sleep(0.005)
            worker = Worker(ours, process.keeper, LocalMeter())
            worker.run("pass")
            yield worker
        finally:
            await process.stop(signal.SIGKILL, 0)


def with_worker(test):
    """Make a test of a coroutine that takes a real worker below a real keeper, and a folder."""

    def run(tmp_path):
        async def main():
            async with started_worker() as worker:
                await test(worker, tmp_path)

        asyncio.run(main())

    return run


@asynccontextmanager
async def serving(size, family=socket.AF_INET, connections=1):
    """Send `size` bytes on each connection, read nothing, and keep them all open."""
    host = "127.0.0.1" if family == socket.AF_INET else "::1"
    accepted = []

    def serve():
        for _ in range(connections):
            accepted.append(server.accept()[0])
            accepted[-1].sendall(bytes(size))

    with socket.create_server((host, 0), family=family) as server:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield server.getsockname()[:2]
        thread.join()
        for connection in accepted:
            connection.close()


@with_worker
async def test_a_worker_that_only_answers_and_prints_is_idle(worker, _):
    worker.run("burn(0.1); _, pipe = os.pipe()")
    await worker.measure()
    for _ in range(40):
        worker.run("#" * 1000)
    worker.run("os.write(pipe, b'still waiting')")
    usage = await worker.measure()
    assert usage.cpu < 0.05 and usage.disk < 1000 and not usage.network


@with_worker
async def test_the_first_measurement_after_a_reset_has_states_but_no_use(worker, _):
    await worker.measure()
    pid = worker.run("burn(0.05); answer = os.getpid()")
    worker.meter.reset()
    assert await worker.measure() == ProcessUsage(worker=pid)


@with_worker
async def test_cpu_time_counts_once_whichever_process_used_it(worker, _):
    assert 0.07 < (await worker.use_of("burn(0.1)")).cpu < 0.16
    assert 0.07 < (await worker.use_of("os.waitpid(fork(lambda: burn(0.1)), 0)")).cpu < 0.16
    assert 0.17 < (await worker.use_of("child = fork_and_stay(lambda: burn(0.2))")).cpu < 0.26
    assert (await worker.use_of("os.kill(child, 9); os.waitpid(child, 0)")).cpu < 0.06


@with_worker
async def test_an_orphan_that_the_keeper_has_reaped_counts(worker, _):
    await worker.measure()
    worker.run("os.waitpid(fork(lambda: fork(lambda: burn(0.1))), 0)")
    while len(psutil.Process(worker.keeper).children()) > 1:
        await asyncio.sleep(0.01)
    assert (await worker.measure()).cpu > 0.07


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs schedstat")
@with_worker
async def test_the_polling_thread_of_gloo_is_not_work_even_when_it_ends(worker, _):
    usage = await worker.use_of("""
has_polled, may_end = threading.Event(), threading.Event()
def poll():
    ctypes.CDLL(None).prctl(15, b"gloo_tcp_loop")
    burn(0.15)
    has_polled.set()
    may_end.wait()
thread = threading.Thread(target=poll)
thread.start()
has_polled.wait()
""")
    assert usage.cpu < 0.06
    assert (await worker.use_of("may_end.set(); thread.join()")).cpu < 0.06


@with_worker
async def test_file_traffic_counts_once_whichever_process_caused_it(worker, folder):
    worker.run(f"path = {str(folder / 'data')!r}; read = lambda: open(path, 'rb').read()")
    assert (await worker.use_of(f"open(path, 'wb').write(bytes({MIB}))")).disk >= MIB
    assert (await worker.use_of("os.waitpid(fork(read), 0)")).disk >= MIB
    assert (await worker.use_of("child = fork_and_stay(read)")).disk >= MIB
    assert (await worker.use_of("os.kill(child, 9); os.waitpid(child, 0)")).disk < MIB / 2


@with_worker
async def test_a_thread_in_uninterruptible_sleep_waits_for_the_disk(worker, folder):
    assert not (await worker.use_of("pass")).waits_for_disk
    # A parent sleeps uninterruptibly until its spawned child has called `exec`.
    os.mkfifo(fifo := folder / "fifo")
    opening = (os.POSIX_SPAWN_OPEN, 9, str(fifo), os.O_RDONLY, 0)
    worker.channel.send(
        f"os.posix_spawn('/bin/true', ['_'], {{}}, file_actions=[{opening}])".encode()
    )
    await worker.until(lambda usage: usage.waits_for_disk)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@with_worker
async def test_a_download_counts_for_the_child_that_makes_it(worker, _):
    for family in [socket.AF_INET, socket.AF_INET6] if has_ipv6() else [socket.AF_INET]:
        async with serving(50_000, family) as address:
            await worker.measure()
            child = worker.run(f"answer = fork_and_stay(lambda: download({address}, 50_000))")
            network = (await worker.measure()).network
            assert network.keys() == {child} and network[child] >= 50_000
            assert not (await worker.measure()).network
        await worker.until(lambda usage: usage.network)  # The server's FIN counts as a byte.


@with_worker
async def test_an_inherited_socket_counts_once_and_only_for_what_is_delivered(worker, _):
    async with serving(1) as address:
        pid = worker.run(f"download({address}, 1); fork(signal.pause); answer = os.getpid()")
        await worker.measure()
        worker.run("connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)")
        sent = worker.run(f"answer = connection.send(bytes({8 * MIB}), socket.MSG_DONTWAIT)")
        network = (await worker.until(lambda usage: usage.network)).network
        assert network.keys() == {pid} and network[pid] < sent


@with_worker
async def test_connections_between_two_measurements_count_if_one_is_seen(worker, _):
    async with serving(50_000, connections=10) as address:
        usage = await worker.use_of(f"for _ in range(10): download({address}, 50_000)")
        assert sum(usage.network.values()) >= 400_000


@with_worker
async def test_stopped_and_traced_processes_are_told_apart(worker, _):
    child = worker.run("child = answer = fork(signal.pause); os.kill(child, signal.SIGSTOP)")
    usage = await worker.until(lambda usage: usage.stopped)
    assert (usage.stopped, usage.is_traced, usage.is_keeper_stopped) == ((child,), False, False)

    worker.run("os.kill(child, 9); os.waitpid(child, 0)")
    trace_me = "lambda: ctypes.CDLL(None).ptrace(0, 0, 0, 0)"
    worker.run(f"fork({trace_me}, lambda: os.kill(os.getpid(), signal.SIGSTOP))")
    assert not (await worker.until(lambda usage: usage.is_traced)).stopped

    os.kill(worker.keeper, signal.SIGSTOP)
    try:
        assert not (await worker.until(lambda usage: usage.is_keeper_stopped)).stopped
    finally:
        os.kill(worker.keeper, signal.SIGCONT)


@with_worker
async def test_an_adopted_orphan_is_not_the_worker(worker, _):
    pid = worker.run("os.waitpid(fork(lambda: fork(signal.pause)), 0); answer = os.getpid()")
    assert (await worker.measure()).worker == pid
    os.kill(pid, signal.SIGKILL)
    while psutil.pid_exists(pid):
        await asyncio.sleep(0.01)
    assert psutil.Process(worker.keeper).children()
    assert (await worker.measure()).worker is None


def test_a_keeper_that_has_ended_uses_nothing():
    unused_pid = int(Path("/proc/sys/kernel/pid_max").read_text())
    usage = asyncio.run(LocalMeter().measure([unused_pid]))
    assert usage.processes == {unused_pid: ProcessUsage()}


def process(pid, **counters):
    return replace(Process(pid, 0, 1, pid, frozenset("S"), 0, 0, {}, 0, 0, 0), **counters)


def tree(*descendants):
    return Tree(process(1), list(descendants))


def test_a_child_that_vanishes_with_its_counters_does_not_hide_cpu_time():
    before = tree(process(2, own_cpu=1), process(3, own_cpu=500, transferred=MIB))
    after = tree(process(2, own_cpu=3))
    assert (accounting.cpu_used(before, after), accounting.disk_used(before, after)) == (2, 0)


def test_a_reused_process_id_counts_as_a_new_process():
    before, after = tree(process(2, own_cpu=500)), tree(process(2, started=7, own_cpu=1))
    assert accounting.cpu_used(before, after) == 1


@pytest.mark.parametrize("counter", ["stored", "paged_in"])
def test_mapped_files_count_as_disk_traffic(counter):
    assert accounting.disk_used(tree(process(2)), tree(process(2, **{counter: MIB}))) == MIB


def test_a_zombie_with_unreadable_counters_causes_no_burst_when_it_is_reaped():
    running = tree(process(2), process(3, transferred=MIB))
    zombie = accounting.with_last_known_io(running, tree(process(2), process(3)))
    assert accounting.disk_used(zombie, tree(process(2, transferred=MIB + 5))) == 5


def test_interface_counters_stand_in_only_for_connections_that_cannot_be_listed():
    namespaces = {2: "host", 3: "host", 4: "private"}
    before = Network("host", namespaces, {"host": 0, "private": 0}, {7: Connection(9, 0)}, {7: 3})
    after = replace(
        before, interface_bytes={"host": 900, "private": 50}, connections={7: Connection(9, 10)}
    )
    assert Traffic(before, after).of_tree([2, 3, 4]) == {3: 10, 4: 50}
    sandboxed = replace(after, connections=None, owners={})
    assert Traffic(before, sandboxed).of_tree([2, 3, 4]) == {2: 900, 4: 50}


def test_rdma_counts_received_bytes_in_the_unit_of_each_device(tmp_path):
    def read(infiniband, efa):
        for name, value in {
            "mlx5_0/ports/1/counters/port_rcv_data": infiniband,
            "mlx5_0/ports/1/counters/port_xmit_data": 1000 * infiniband,
            "efa_0/ports/1/counters/port_rcv_data": "N/A (no PMA)",
            "efa_0/ports/1/hw_counters/rx_bytes": efa,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        return rdma.read_ports(tmp_path)

    assert rdma.received_between({}, read(100, 100)) == 0
    assert rdma.received_between(read(100, 100), read(110, 103)) == 43
    assert rdma.received_between(read(100, 100), read(0, 103)) == 3


@dataclass
class Gpu:
    kernels: int = 0
    memory: int = 0
    pid: int = 999
    status: int = 0  # of every question about it
    handle_status: int = 0


class Driver:
    """Stands in for libnvidia-ml.so.1, with its calling conventions."""

    def __init__(self, gpus):
        self.gpus = gpus
        self.nvmlInit_v2 = self.nvmlShutdown = lambda: 0
        self.nvmlErrorString = lambda status: b"?"

    def nvmlDeviceGetCount_v2(self, count):
        count[0] = len(self.gpus)
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle[0] = index + 1
        return self.gpus[index].handle_status

    def nvmlDeviceGetUtilizationRates(self, handle, rates):
        gpu = self.gpus[handle.value - 1]
        rates[0].gpu, rates[0].memory = gpu.kernels, gpu.memory
        return gpu.status

    def nvmlDeviceGetComputeRunningProcesses(self, handle, count, processes):
        gpu = self.gpus[handle.value - 1]
        count[0], processes[0][0].pid = 1, gpu.pid
        return gpu.status


@pytest.mark.parametrize(
    ("gpus", "is_working"),
    [
        pytest.param([Gpu(100, 0, pid=5), Gpu(30, 1, pid=5)], True, id="one of ours works"),
        pytest.param([Gpu(100, 0, pid=5)], False, id="hung collective"),
        pytest.param([Gpu(0, 1, pid=5)], False, id="display"),
        pytest.param([Gpu(100, 0, pid=5), Gpu(100, 60)], False, id="another job works"),
        pytest.param([Gpu(100, 0), Gpu(100, 60)], True, id="the ids are the host's"),
        pytest.param([Gpu(), Gpu(100, 60, handle_status=NO_PERMISSION)], False, id="denied"),
        pytest.param([Gpu(status=NOT_SUPPORTED)], False, id="MIG"),
        pytest.param([Gpu(status=GPU_IS_LOST), Gpu(100, 60)], True, id="one is lost"),
    ],
)
def test_a_gpu_of_this_job_works_if_its_kernels_access_memory(gpus, is_working):
    assert is_gpu_working({5}, NvmlBinding(Driver(gpus))) is is_working


def test_a_job_without_gpus_ignores_those_of_the_node():
    assert not is_gpu_working(set(), NvmlBinding(Driver([Gpu(100, 60)])))


@pytest.mark.parametrize("is_discarded", [False, True])
def test_a_stuck_call_takes_one_thread_and_its_late_result_is_used_until_a_reset(is_discarded):
    may_return, threads = threading.Event(), []

    def stuck():
        threads.append(threading.current_thread())
        may_return.wait()
        return "late"

    async def main():
        call = BoundedCall(timeout=0.01)
        assert [await call.run(stuck) for _ in range(3)] == [None] * 3
        if is_discarded:
            call.discard()
        may_return.set()
        while not threads or threads[0].is_alive():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
        assert len(threads) == 1
        return await call.run(lambda: 1 / 0)

    assert asyncio.run(main()) == (None if is_discarded else "late")
