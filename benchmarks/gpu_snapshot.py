"""What a snapshot of 500 MB costs on a GPU. `make bench` leaves this out, as it needs one.

resilient run --standalone benchmarks/gpu_snapshot.py [--every-step]
"""

import argparse
import time
from statistics import median

import torch
import torch.distributed as dist

import elastic_agent
from elastic_agent.runtime.state.devices import PinnedMemory

STEP_CYCLES = 200_000_000  # about 0.1 s
UNTIMED, TIMED = 2, 15  # snapshots


class Counter:
    """Counts the snapshots, since only a snapshot asks for the state."""

    snapshots = 0

    def state_dict(self):
        self.snapshots += 1
        return {}

    def load_state_dict(self, state):
        pass


def report(what, seconds):
    low, middle, high = (1000 * pick(seconds) for pick in (min, median, max))
    print(f"{what}: {middle:.2f} ms ({low:.2f} to {high:.2f}, {len(seconds)} times)", flush=True)


def time_pinning():
    pin = PinnedMemory.pin

    def timed_pin(self, memories):
        began = time.perf_counter()
        pin(self, memories)
        report(f"Pinning {sum(map(len, memories)) / 1e6:.0f} MB", [time.perf_counter() - began])

    PinnedMemory.pin = timed_pin


def after_a_step(action, *args):
    """Return the seconds for which `action` holds up this thread, and those for the GPU."""
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(STEP_CYCLES)  # The CPU runs ahead of the GPU, as in training.
    before.record()
    began = time.perf_counter()
    action(*args)
    seconds = time.perf_counter() - began
    after.record()
    after.synchronize()
    return seconds, before.elapsed_time(after) / 1000


def copy_all(places, tensors):
    for place, tensor in zip(places, tensors, strict=True):
        place.copy_(tensor, non_blocking=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-step", action="store_true", help="as `@recoverable` does")
    args = parser.parse_args()
    torch.cuda.set_device(device := torch.device("cuda", 0))
    dist.init_process_group("nccl", device_id=device)
    net, counter = torch.nn.Module(), Counter()
    for part in range(20):
        net.register_buffer(f"part{part}", torch.randn(6_250_000).to(device))
    time_pinning()
    state = elastic_agent.State(overhead=None) if args.every_step else elastic_agent.State()
    step, times = state.restore(net=net, counter=counter), []
    while len(times) < UNTIMED + TIMED:
        taken = counter.snapshots
        pair = after_a_step(state.commit, step := step + 1)
        if counter.snapshots > taken:
            times.append((step, *pair))
    state.close()
    steps, on_the_thread, on_the_gpu = zip(*times[UNTIMED:], strict=True)
    print(f"Steps between snapshots: {(steps[-1] - steps[0]) / (TIMED - 1):.1f}")
    report("A snapshot holds up the training thread", on_the_thread)
    report("A snapshot holds up the GPU", on_the_gpu)

    tensors = list(net.buffers())
    places = [torch.empty(tensor.shape, pin_memory=True) for tensor in tensors]
    copies = [after_a_step(copy_all, places, tensors)[1] for _ in range(TIMED)]
    report("A plain copy into pinned memory holds up the GPU", copies)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
