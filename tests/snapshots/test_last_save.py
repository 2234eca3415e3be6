"""The save that follows a worker's exit."""

import math
from contextlib import closing

import pytest

from elastic_agent.runtime.snapshot_server.client import Attachment
from elastic_agent.runtime.snapshot_server.saves import SaveOrder


@pytest.mark.parametrize("stop_grace", [math.inf, 1e18], ids=["never", "beyond any date"])
def test_the_last_save_accepts_an_unlimited_stop_grace(tmp_path, stop_grace):
    order = SaveOrder(str(tmp_path), 3, None, [], "run", 0, None, "session", 0, 1, False)
    with closing(Attachment()) as attachment:
        attachment.snapshot_server.prepare_saves(list(order))
        assert attachment.snapshot_server.save_last(True, stop_grace) is None
