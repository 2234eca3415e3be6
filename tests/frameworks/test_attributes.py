import time
from collections import defaultdict, deque
from types import SimpleNamespace

import torch

from elastic_agent.runtime.frameworks.attributes import ChangedAttributes, ModuleSettings
from elastic_agent.runtime.frameworks.portable import from_portable, to_portable


def callback():
    return SimpleNamespace(
        steps=0,
        limit=10,
        average=torch.zeros(2),
        window=deque(maxlen=2),
        metrics={"train": defaultdict(list)},
        is_hooked=False,
        writers=[],
        last_report=0.0,
    )


def test_changed_numbers_are_carried_over_and_flags_objects_and_clocks_are_not():
    old, new = callback(), callback()
    watched = ChangedAttributes({"callback": old})
    old.steps, old.is_hooked, old.last_report = 3, True, time.monotonic()
    old.average.add_(1), old.window.extend([1, 2]), old.writers.append(object())
    old.metrics["train"]["loss"].append(0.5)
    new.limit = 20

    ChangedAttributes({"callback": new}).load_state_dict(watched.state_dict())
    new.window.append(3), new.metrics["train"]["other"].append(1)
    assert vars(new) | {"average": new.average.tolist()} == {
        "steps": 3,
        "limit": 20,
        "average": [1, 1],
        "window": deque([2, 3]),
        "metrics": {"train": {"loss": [0.5], "other": [1]}},
        "is_hooked": False,
        "writers": [],
        "last_report": 0.0,
    }


def test_a_new_launch_keeps_the_switches_that_the_training_had_left_alone():
    def model():
        return torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout())

    old, new = model().requires_grad_(False), model().requires_grad_(False)
    settings = ModuleSettings(old)
    old[0].weight.requires_grad_()
    old[1].eval().p = 0.1
    new[0].bias.requires_grad_()
    ModuleSettings(new).load_state_dict(settings.state_dict())
    assert new[0].weight.requires_grad and new[0].bias.requires_grad
    assert (new[1].training, new[1].p) == (False, 0.1)


def test_what_a_trainers_checkpoint_cannot_hold_is_named():
    parts = {"small": [torch.ones(1), 2], "large": torch.ones(2**20), "odd": {"key": object()}}
    restored = from_portable(to_portable(parts), torch.device("cpu"))
    assert restored == {"small": [torch.ones(1), 2], "left_out": ["large", "odd"]}
