"""The provider `command`: the user's program gets each request as JSON on its standard input."""

import json
from collections.abc import Sequence

from elastic_agent.process.command import run_command
from elastic_agent.process.threads import in_thread
from rendezvous.errors import ProviderError
from rendezvous.records.job import Job
from rendezvous.records.nodes import Request
from rendezvous.settings import JoinRequest
from rendezvous.util.net import join_host_port

COMMAND_LIMIT = 120.0


async def submit(
    argv: Sequence[str], joined: JoinRequest, job: Job, request: Request, avoided: Sequence[str]
) -> None:
    endpoints = list(joined.settings.all_endpoints)
    if joined.settings.is_embedded and job.data_loss.restored:
        # The etcd's first host may be lost. This agent's address then leads to the present host.
        endpoints.append((await in_thread(joined.own_address), endpoints[0][1]))
    fields = {
        "id": f"{job.run}-{request.round}-{request.agent or 'all'}",
        "action": request.action,
        "node": request.node or None,
        "reason": request.reason,
        "avoid": list(avoided),
        "job": joined.settings.job_id,
        "submission": job.spec.submission,
        "endpoint": ",".join(join_host_port(*one) for one in dict.fromkeys(endpoints)),
        "size": job.spec.size,
    }
    text = json.dumps(fields) + "\n"
    if problem := await run_command(argv, limit=COMMAND_LIMIT, stdin=text.encode()):
        raise ProviderError(f"the provider's command {problem}")
