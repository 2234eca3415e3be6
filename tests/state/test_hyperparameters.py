"""A launch whose optimizer has other settings than the saved run was launched with."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim import lr_scheduler

from elastic_agent import SnapshotStorage, State
from elastic_agent.runtime.checkpoints.parts import MismatchError
from tests.support.resumes import as_run

SCHEDULES = {
    "none": lambda optimizer: lr_scheduler.ConstantLR(torch.optim.SGD([torch.ones(1)]), 1),
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 8),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], 20),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.5), lr_scheduler.ExponentialLR(optimizer, 0.5)],
        [5],
    ),
}


def rates(folder, steps, schedule="none", *, choice=None, by_hand=1, **settings):
    """Return the learning rate of each step that this launch makes."""
    net, seen = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.AdamW(net.parameters(), **{"lr": 1.0} | settings)
    scheduler = SCHEDULES[schedule](optimizer)
    with State(folder, hyperparameters=choice) as state:
        for step in range(state.restore(optimizer=optimizer, scheduler=scheduler), steps):
            seen.append(float(optimizer.param_groups[0]["lr"]))
            optimizer.step()
            scheduler.step()
            optimizer.param_groups[0]["lr"] *= by_hand
            state.commit(step + 1)
    return seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_winning_rate_gives_the_schedule_of_a_run_that_had_it_from_the_start(
    tmp_path, schedule
):
    old, new = (rates(None, 12, schedule, lr=rate) for rate in (1.0, 0.25))
    assert rates(tmp_path, 2, schedule) == old[:2]
    assert rates(tmp_path, 3, schedule) == old[2:3]
    with pytest.raises(MismatchError, match=r'lr was .* hyperparameters="new" or "saved"'):
        rates(tmp_path, 4, schedule, lr=0.25)
    assert rates(tmp_path, 4, schedule, lr=0.25, choice="saved") == old[3:4]
    assert rates(tmp_path, 8, schedule, lr=0.25, choice="new") == pytest.approx(new[4:8])
    assert rates(tmp_path, 12, schedule, lr=0.25) == pytest.approx(new[8:])


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({"lr": 0.5}, "lr was 1.0 and is now 0.5 in group 0 of optimizer"),
        ({"lr": torch.tensor(0.5)}, "lr was 1.0 and is now 0.5"),
        ({"weight_decay": 0}, "weight_decay was 0.01 and is now 0"),
        ({"betas": (0.9, 0.95)}, r"betas was \[0.9, 0.999\] and is now \[0.9, 0.95\]"),
    ],
)
def test_both_values_are_shown(tmp_path, settings, shown):
    rates(tmp_path, 2)
    with pytest.raises(MismatchError, match=shown):
        rates(tmp_path, 4, **settings)


def test_a_rate_that_the_script_has_changed_as_it_trained_is_no_difference(tmp_path):
    assert rates(tmp_path, 2, by_hand=0.5) == [1, 0.5]
    assert rates(tmp_path, 4, by_hand=0.5, foreach=True) == [0.25, 0.125]


def test_a_restart_goes_on_at_its_runs_rate_though_the_script_draws_another(tmp_path):
    with as_run("one"):
        rates(tmp_path, 2)
        assert rates(tmp_path, 3, lr=0.5) == [1]
    with as_run("two"), pytest.raises(MismatchError, match=r"lr was 1.0"):
        rates(tmp_path, 4, lr=0.5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("schedule", ["none", "warm-up"])
@pytest.mark.parametrize("is_by_name", [False, True])
def test_snapshot_storage_finds_the_rate_among_its_keys(tmp_path, schedule, is_by_name):
    def stored_rates(steps, rate, choice=None):
        net, seen = torch.nn.Linear(1, 1), []
        optimizer = torch.optim.SGD(net.parameters(), rate)
        scheduler = SCHEDULES[schedule](optimizer)

        def state():
            own = get_optimizer_state_dict(net, optimizer) if is_by_name else optimizer.state_dict()
            return {"optimizer": own, "scheduler": scheduler.state_dict()}

        with SnapshotStorage(tmp_path, hyperparameters=choice) as storage:
            if storage.step:
                dcp.load(loaded := state(), storage_reader=storage)
                group = loaded["optimizer"]["param_groups"][0]
                optimizer.param_groups[0].update(group, params=list(net.parameters()))
                scheduler.load_state_dict(loaded["scheduler"])
            for step in range(storage.step + 1, steps + 1):
                seen.append(optimizer.param_groups[0]["lr"])
                scheduler.step()
                dcp.save(state(), checkpoint_id=str(step), storage_writer=storage)
        return seen

    old, new = (rates(None, 8, schedule, lr=rate) for rate in (1.0, 0.25))
    assert stored_rates(2, 1.0) + stored_rates(3, 1.0) == old[:3]
    with pytest.raises(CheckpointException, match=r"lr was 1.0 and is now 0.25"):
        stored_rates(4, 0.25)
    assert stored_rates(4, 0.25, "saved") == old[3:4]
    assert stored_rates(6, 0.25, "new") + stored_rates(8, 0.25) == new[4:]
