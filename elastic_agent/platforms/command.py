"""The provider `command`: the user's program gets each request as JSON on its standard input."""

import json
from collections.abc import Sequence
from functools import partial

from elastic_agent.process.command import run_command
from elastic_agent.process.threads import in_thread
from rendezvous.errors import ProviderError
from rendezvous.records.job import Job
from rendezvous.records.nodes import Request
from rendezvous.settings import JoinRequest
from rendezvous.util.net import join_host_port

COMMAND_LIMIT = 120.0


class CommandProvider:
    def __init__(self, argv: Sequence[str], join_request: JoinRequest) -> None:
        self._argv, self._settings = argv, join_request.settings
        self._own_address = join_request.own_address
        self._avoided: Sequence[str] = ()

    async def avoid(self, nodes: Sequence[str]) -> None:
        self._avoided = nodes

    async def fulfil(self, job: Job, request: Request) -> None:
        endpoints = await in_thread(partial(self._endpoints, job))
        fields = {
            "id": f"{job.run}-{request.round}-{request.agent or 'all'}",
            "action": request.action,
            "node": request.node or None,
            "reason": request.reason,
            "avoid": list(self._avoided),
            "job": self._settings.job_id,
            "submission": job.spec.submission,
            "endpoint": ",".join(join_host_port(*one) for one in endpoints),
            "size": job.spec.size,
        }
        text = json.dumps(fields) + "\n"
        if problem := await run_command(self._argv, limit=COMMAND_LIMIT, stdin=text.encode()):
            raise ProviderError(f"the provider's command {problem}")

    def _endpoints(self, job: Job) -> list[tuple[str, int]]:
        """The first address may be lost, and this agent's own then leads to the embedded etcd."""
        settings = self._settings
        endpoints = list(settings.all_endpoints)
        if settings.is_embedded and job.data_loss.restored:
            endpoints.append((self._own_address(), endpoints[0][1]))
        return list(dict.fromkeys(endpoints))
