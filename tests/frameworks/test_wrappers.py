"""`State` with the loaders that Accelerate and Fabric return, resumed twice at any two steps."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from elastic_agent import State
from tests.support.resumes import Stream

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]


def by_accelerate():
    from accelerate.data_loader import prepare_data_loader

    options = {"use_stateful_dataloader": True, "use_seedable_sampler": True, "data_seed": 0}
    return prepare_data_loader(DataLoader(range(6), 2, shuffle=True), **options)


def by_fabric():
    from lightning.fabric import Fabric

    loader = StatefulDataLoader(range(6), 2, sampler=DistributedSampler(range(6), 1, 0))
    return Fabric(accelerator="cpu").setup_dataloaders(loader)


def of_a_stream_with_no_state():
    return StatefulDataLoader(Stream(18), 2)


def train(folder, make_loader, steps):
    torch.manual_seed(0)
    loader, seen = make_loader(), []
    with State(folder) as state:
        step = state.restore(loader=loader)
        while step < steps:
            getattr(loader, "set_epoch", lambda _: None)(step // 3)
            for batch in itertools.islice(loader, steps - step):
                seen.append((batch.tolist(), torch.rand(()).item()))
                state.commit(step := step + 1)
    return seen


@pytest.mark.parametrize("make_loader", [by_accelerate, by_fabric, of_a_stream_with_no_state])
@pytest.mark.parametrize("stops", [(2, 4), (3, 6), (4, 5)], ids=str)
def test_the_batches_and_random_numbers_are_those_of_one_run(tmp_path, make_loader, stops):
    rounds = [train(tmp_path / "out", make_loader, steps) for steps in (*stops, 9)]
    assert list(itertools.chain(*rounds)) == train(tmp_path / "calm", make_loader, 9)


def test_a_prepared_loader_with_no_state_is_refused():
    from accelerate.data_loader import prepare_data_loader

    with pytest.raises(TypeError, match="use_stateful_dataloader=True"):
        State().restore(loader=prepare_data_loader(DataLoader(range(6))))
