"""Which agents the provider is asked to replace."""

from dataclasses import replace

import pytest

from rendezvous.core.gang import Limits, Timers
from rendezvous.core.replacements import replace_lost
from rendezvous.records.agents import AgentName, Takeover
from rendezvous.records.base import Endpoint
from tests.core.test_decisions import TASK, stopped


def after_a_takeover(*, arrived, followers):
    """Of the agents a, b and c, a hosted etcd and is lost. The new etcd knows only `arrived`."""
    gang, somewhere = stopped("abc"), Endpoint(address="b", port=1)
    host = AgentName(agent="a", node="a")
    return replace(
        gang,
        job=gang.job.replace(data_loss={"restored": 1}, layout={"tasks": (TASK,)}),
        members={agent: gang.members[agent] for agent in arrived},
        seats={agent: gang.seats[agent] for agent in arrived},
        takeover=Takeover(
            number=1, host=somewhere, etcd=somewhere, followers=followers, lost_host=host
        ),
    )


@pytest.mark.parametrize(
    ("arrived", "followers", "settling", "nodes"),
    [
        ("b", 2, 5, []),
        ("bc", 2, 5, ["a"]),
        ("b", 1, 5, ["a", ""]),
        ("b", 2, 0, ["a", ""]),
    ],
    ids=["c is on its way", "c has arrived", "c was not counted", "c has not come in time"],
)
def test_an_agent_that_follows_to_a_new_etcd_is_not_replaced(arrived, followers, settling, nodes):
    gang = after_a_takeover(arrived=arrived, followers=followers)
    decision = replace_lost(gang, Timers(settling=settling), Limits(has_provider=True))
    requests = decision.requests.values() if decision else ()
    assert [request.node for request in requests] == nodes
