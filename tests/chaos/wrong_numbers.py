"""How the storm makes a step go wrong. `state_victim.py` imports this from its own folder.

The storm writes the file `wrong/order`. The rank that it names takes it at the first step that is
late enough, and renames it to that step's number. So no order is missed, however late it comes.
"""

import json
from pathlib import Path

import puppet
import torch

FOLDER = Path("wrong")
WORKERS_PER_NODE = 2


def fault_in(step):
    """Return what goes wrong in this run of the step on this rank, as a dict that may be empty."""
    order, taken = FOLDER / "order", FOLDER / str(step)
    if (fault := _read(order)) and fault["rank"] == puppet.RANK and step >= fault["earliest"]:
        order.rename(taken)
    if not (fault := _read(taken)):
        return {}
    if fault["stays_with"] == "node":  # One of the node's devices is bad, in whichever seat.
        is_same_device = (puppet.RANK - fault["rank"]) % WORKERS_PER_NODE == 0
        is_here = fault["node"] == puppet.NODE and is_same_device
    else:
        is_here = fault["rank"] == puppet.RANK
    if not is_here:
        return {}
    if fault["stays_with"] is None:
        taken.unlink()
    puppet.note("spoilt", step=step, fault=fault["number"])
    return fault


def spoil(tensor, place, fault):
    return tensor * float("nan") if fault.get("place") == place else tensor


def flip_a_bit(net, fault):
    if fault.get("place") == "weights":
        values = [one.detach().view(-1).view(torch.int32) for one in net.parameters()]
        tensor = values[fault["tensor"] % len(values)]
        tensor[fault["index"] % len(tensor)] ^= 1 << fault["bit"]


def _read(path):
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        return None
