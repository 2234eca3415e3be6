"""The selftest's script that times snapshots, on one rank with real parameters and AdamW state."""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

import elastic_agent

_PARAMETERS = 20
_BYTES_PER_VALUE = 12  # in a parameter and in its two moments
_STEP_SECONDS = 0.15
_GPU_CYCLES = int(2e9 * _STEP_SECONDS)
_UNTIMED, _TIMED = 3, 5  # The first snapshots also allocate memory.


def run_passes(device: torch.device) -> None:
    """Stand in for the forward and backward passes. A GPU's CPU runs ahead, as in training."""
    if device.type == "cuda":
        torch.cuda._sleep(_GPU_CYCLES)
    else:
        time.sleep(_STEP_SECONDS)


def time_taken(action: Callable[[], object], device: torch.device) -> Callable[[], list[float]]:
    """Return a function that gives the seconds for which this thread and the device were held."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * (device.type == "cuda"))]
    for event in events[:1]:
        event.record()
    began = time.perf_counter()
    action()
    seconds = time.perf_counter() - began
    for event in events[1:]:
        event.record()
    return lambda: [seconds, events[0].elapsed_time(events[1]) / 1000 if events else seconds]


def copy_all(places: list[torch.Tensor], tensors: list[torch.Tensor]) -> None:
    for place, tensor in zip(places, tensors, strict=True):
        place.copy_(tensor.detach(), non_blocking=True)


def main() -> None:
    megabytes, has_gpu = int(sys.argv[1]), torch.cuda.is_available()
    device = torch.device("cuda:0" if has_gpu else "cpu")
    length = megabytes * 10**6 // (_PARAMETERS * _BYTES_PER_VALUE)
    net = torch.nn.ParameterList(torch.ones(length, device=device) for _ in range(_PARAMETERS))
    optimizer = torch.optim.AdamW(net.parameters())
    for parameter in net:
        parameter.grad = torch.ones_like(parameter)

    def timed(action: Callable[[int], object]) -> list[float]:
        times = []
        for step in range(1, _UNTIMED + _TIMED + 1):
            run_passes(device)
            if has_gpu:  # The last snapshot ends meanwhile, so that `commit` need not wait for it.
                torch.cuda.synchronize()
                run_passes(device)
            optimizer.step()
            times.append(time_taken(partial(action, step), device))
        if has_gpu:
            torch.cuda.synchronize()
        return list(map(median, zip(*(read() for read in times[_UNTIMED:]), strict=True)))

    with elastic_agent.State(overhead=None) as state:
        state.restore(net=net, optimizer=optimizer)
        thread, held = timed(state.commit)
    tensors = [*net, *(one for state in optimizer.state.values() for one in state.values())]
    places = [torch.empty(tensor.shape, pin_memory=has_gpu) for tensor in tensors]
    _, plain = timed(lambda _: copy_all(places, tensors))
    on_gpu = f" and the GPU for {1000 * held:.2f} ms" if has_gpu else ""
    print(
        f"selftest cost A snapshot of {megabytes} MB holds the training thread for "
        f"{1000 * thread:.2f} ms{on_gpu}. A plain copy takes {1000 * plain:.2f} ms.",
        flush=True,
    )


if __name__ == "__main__":
    main()
