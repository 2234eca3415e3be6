"""Lightning 2.5 has no `stopping_reason`, so its early stop is read from the counters."""

from types import SimpleNamespace

import pytest

from elastic_agent.runtime.frameworks.lightning_state import has_stopped_early


@pytest.mark.parametrize(("wait_count", "has_stopped"), [(1, False), (2, True)])
def test_a_callback_that_has_run_out_of_patience_has_stopped(wait_count, has_stopped):
    callback = SimpleNamespace(stopped_epoch=0, wait_count=wait_count, patience=2)
    assert has_stopped_early(SimpleNamespace(early_stopping_callbacks=[callback])) is has_stopped
