"""A command's end of a query: asks many agents at once, within limits on time and open files."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from elastic_agent.queries.messages import LONGEST_TEXT, SERVICE, Query, Reply
from elastic_agent.runtime.snapshots.channel import AsyncChannel, WrongKeyError
from rendezvous.agent_port import call_service
from rendezvous.records.base import Endpoint
from rendezvous.util.aio import timeout, within
from rendezvous.util.net import join_host_port
from rendezvous.util.text import duration

# Two texts, in which JSON may spend twelve bytes on a character, and the other fields.
_BYTES_PER_RANK = 25 * LONGEST_TEXT


@dataclass(frozen=True)
class Call:
    agent: Endpoint
    secret: str = field(repr=False)
    query: Query


@dataclass(frozen=True)
class Limits:
    connections: int = 200  # well below the usual limit of 1,024 open files
    each: float = 5.0  # seconds for one agent
    total: float = 30.0


async def ask_all(calls: Sequence[Call], limits: Limits = Limits()) -> list[Reply | str]:
    """Return each agent's reply, or else the rest of a sentence that begins "The agent"."""
    too_late = f"was not reached within {duration(limits.total)}, as many others did not answer"
    results: list[Reply | str] = [too_late] * len(calls)
    remaining = enumerate(calls)

    async def ask_one_after_another() -> None:
        for index, call in remaining:
            results[index] = await _ask(call, limits.each)

    callers = [ask_one_after_another() for _ in range(min(limits.connections, len(calls)))]
    await within(limits.total, asyncio.gather(*callers))
    return results


async def _ask(call: Call, seconds: float) -> Reply | str:
    where, query, writer = join_host_port(call.agent.address, call.agent.port), call.query, None
    try:
        async with timeout(seconds):
            reader, writer = await call_service(call.agent.address, call.agent.port, SERVICE)
            with contextlib.closing(writer):
                channel = await AsyncChannel.call(reader, writer, call.secret)
                await channel.send(query.model_dump())
                answer = await channel.receive(len(query.ranks) * _BYTES_PER_RANK)
        reply = Reply.model_validate(answer)
    except asyncio.TimeoutError:
        if writer:
            return f"did not answer within {duration(seconds)}, and may be frozen"
        return (
            f"accepted no connection at {where} within {duration(seconds)}. Its node is down, or "
            "a firewall blocks that port"
        )
    except WrongKeyError:
        return f"is not at {where}: what answers there does not have its key"
    except (EOFError, ConnectionResetError, BrokenPipeError):
        return "hung up. It is leaving the job, or is a version or kind that takes no queries"
    except (OSError, ValueError) as error:
        if writer:
            return "sent an invalid reply"
        return f"cannot be reached at {where}: {_reason(error)}"
    if tuple(one.rank for one in reply.ranks) != query.ranks:
        return "sent an invalid reply"
    return reply


def _reason(error: Exception) -> str:
    """asyncio's own message repeats the address, and leaves out what the error number means."""
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return str(error)
