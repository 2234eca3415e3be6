"""The steps that a trainer offers for a rollback."""

import pytest

from elastic_agent.runtime.frameworks import kept_steps
from elastic_agent.runtime.frameworks.framework_checkpoints import Listing
from elastic_agent.runtime.state.sources import FrameworkCheckpoint
from tests.support.cluster import until


class Folder:
    """Checkpoints by step, each with what it lacks. This also notes the reports."""

    def __init__(self):
        self.lacks, self.reports, self.listings = {4: "", 6: "the optimizer's state"}, [], 0

    def paths(self):
        self.listings += 1
        return [str(step) for step in list(self.lacks)]

    def step(self, path):
        return int(path)

    def examine(self, path):
        return FrameworkCheckpoint(int(path), path, self.lacks[int(path)])


@pytest.fixture
def listed(monkeypatch):
    monkeypatch.setattr(kept_steps, "FIRST_PAUSE", 0.001)
    folder = Folder()
    kept = kept_steps.KeptSteps(Listing(folder), folder.reports.append)
    until(lambda: folder.reports)
    yield folder, kept
    kept.close()


def test_a_save_in_the_background_is_listed_once_it_is_complete(listed):
    folder, kept = listed
    folder.lacks[8], before = "a rank's random generators", folder.listings
    kept.note_save(8)
    until(lambda: folder.listings > before + 3)
    assert folder.reports == [[4]]
    folder.lacks[8] = ""
    until(lambda: folder.reports == [[4], [4, 8]])


def test_the_last_save_is_listed_when_the_training_ends(listed):
    folder, kept = listed
    folder.lacks[10] = ""
    kept.close()
    until(lambda: folder.reports == [[4], [4, 10]])
