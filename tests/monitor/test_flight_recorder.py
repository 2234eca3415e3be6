"""Which entries of the original NCCL backend's flight recorder count as pending."""

import json
from types import SimpleNamespace

from elastic_agent.boot._resilient_probe.flight_recorder import FlightRecorders


def pending(*states, is_p2p=False):
    """Return the numbers of the pending collectives, in a group whose entries have these states."""
    entries = [
        {
            "pg_id": 0,
            "process_group": ["0", "default_pg"],
            "collective_seq_id": number,
            "is_p2p": is_p2p,
            "state": "completed" if state == "retired" else state,
            "retired": state == "retired",
            "time_discovered_started_ns": int(state != "scheduled"),
        }
        for number, state in enumerate(states, start=1)
    ]
    native = SimpleNamespace(_dump_nccl_trace_json=lambda *_: json.dumps({"entries": entries}))
    c10d = SimpleNamespace(torch=SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=native)))
    return [collective.number for collective in FlightRecorders(c10d).pending_on_device()]


def test_a_refused_collective_that_shares_a_later_ones_events_is_not_pending():
    assert pending("retired", "started", "retired", "started") == [4]


def test_a_refused_collective_that_looks_completed_does_not_hide_an_earlier_one():
    assert pending("retired", "started", "completed") == [2]


def test_a_send_stays_pending_when_a_later_one_ends():
    assert pending("started", "retired", is_p2p=True) == [None]
