"""Runs this agent's part of a network test, which `rendezvous.core.link_tests` orders."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Protocol

from elastic_agent.monitor.readings import Transport
from rendezvous.member.member import Member
from rendezvous.records.nodes import Backend, Links, NetworkTest, Partner, Partners
from rendezvous.store import retry_until_answered
from rendezvous.util.optional import warning_on_failure

log = logging.getLogger(__name__)


class Network(Protocol):
    """Tests this node's links. Each result describes a problem in one line, or is empty."""

    async def call(self, partner: Partner) -> str:
        """Send a large message to the partner's agent, which sends it back."""

    async def run_collectives(
        self,
        test: int,
        backend: Backend,
        partners: Sequence[Partner],
        transports: Mapping[int, Transport],
        keyless_secret: str | None,
    ) -> dict[str, str]:
        """Return the result for each partner's agent, leaving out those that were not tested."""


class LinkTests:
    def __init__(self, member: Member, network: Network | None) -> None:
        self._member, self._network = member, network
        self._last_taken: NetworkTest | None = None
        if network:
            member.update_record(tests_links=True)

    @property
    def due(self) -> NetworkTest | None:
        job = self._member.job
        order = job.search.network_test if job.phase == "restarting" and self._network else None
        return order if order and not order.is_over and order != self._last_taken else None

    async def take(self, order: NetworkTest, transports: Mapping[int, Transport]) -> None:
        """Run the test. `transports` are those that this agent's workers used, by local rank."""
        if partners := await self._partners(order):
            problems: dict[str, str] = {}
            with warning_on_failure("the network test"):
                problems = await self._test(order, partners, transports)
            for partner in partners:
                if problem := problems.get(partner.agent):
                    log.warning("the link to %s has failed its test: %s.", partner.address, problem)
            is_only_witness = bool(order.backend) and not transports
            self._member.update_record(
                links=Links(test=order.number, problems=problems, is_only_witness=is_only_witness)
            )
        self._last_taken = order

    async def _test(
        self, order: NetworkTest, partners: Sequence[Partner], transports: Mapping[int, Transport]
    ) -> dict[str, str]:
        assert self._network
        if order.backend:
            return await self._network.run_collectives(
                order.number, order.backend, partners, transports, self._member.keyless_secret
            )
        problems = await asyncio.gather(*map(self._network.call, partners))
        return {partner.agent: problem for partner, problem in zip(partners, problems, strict=True)}

    @retry_until_answered
    async def _partners(self, order: NetworkTest) -> Sequence[Partner]:
        member = self._member
        key = member.keys.partners(member.record.agent)
        listed = (await member.store.read(key)).readable(key, Partners)
        return listed.partners if listed and listed.test == order.number else ()
