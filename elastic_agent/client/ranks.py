"""Asks a job's agents for their ranks' stacks and output, for `JobClient` and the dashboard."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from elastic_agent.client.views import Json, View
from elastic_agent.queries.caller import Call, ask_all
from elastic_agent.queries.groups import group_ranks, ranks_json
from elastic_agent.queries.messages import Query, RankReply, Reply, secret_for
from elastic_agent.queries.output import last_lines
from rendezvous.errors import ResilientError, UsageError
from rendezvous.job_key import KEY_FILE_VARIABLE, KEY_VARIABLE, JobKey
from rendezvous.records.agents import Seat
from rendezvous.settings import Settings
from rendezvous.util.text import abridged, printable


def all_ranks(view: View) -> range:
    return range(view.job.spec.size * view.job.spec.workers_per_seat)


def ranks_on(view: View, node: str) -> list[int]:
    seats = {seat.number for seat in view.gang.seats.values() if seat.node == node}
    if not seats:
        raise ResilientError(f"node {node!r} has no seat in job {view.job_id}.")
    return [rank for rank in all_ranks(view) if rank // view.job.spec.workers_per_seat in seats]


async def stacks(view: View, settings: Settings, ranks: Sequence[int]) -> Json:
    by_seat = _by_seat(view, ranks)
    if view.phase == "waiting":
        raise ResilientError(
            f"no round is running, so there are no stacks. Job {view.job_id} is waiting: "
            f"{view.job.reason}"
        )
    asked_at = time.time()
    results = await _ask(view, settings, "stacks", by_seat)
    replies = [
        # An agent that is still starting this round describes the workers of its last one.
        RankReply(rank=one.rank, state="not_started")
        if one.state == "exited" and reply.round < view.job.round
        else one
        for reply in results.values()
        if isinstance(reply, Reply)
        for one in reply.ranks
    ]
    nodes = {rank: seat.node for seat, own in by_seat.items() for rank in own}
    return {
        "job": view.job_id,
        "phase": view.phase,
        "round": view.job.round,
        "time": asked_at,
        "groups": group_ranks(replies, nodes),
        "unanswered": [
            {"node": seat.node, "seat": seat.number, **ranks_json(own), "reason": results[seat]}
            for seat, own in by_seat.items()
            if isinstance(results[seat], str)
        ],
    }


async def logs(view: View, settings: Settings, rank: int, lines: int) -> Json:
    if lines < 1:
        raise UsageError(f"the number of lines must be at least 1, and is {lines}.")
    [(seat, reply)] = (await _ask(view, settings, "output", _by_seat(view, [rank]))).items()
    if isinstance(reply, str):
        raise ResilientError(f"no answer for rank {rank}. The agent on {seat.node} {reply}.")
    [worker] = reply.ranks
    if worker.state == "not_started":
        raise ResilientError(f"rank {rank} has not been started on {seat.node}.")
    return {
        "job": view.job_id,
        "rank": rank,
        "node": seat.node,
        "round": reply.round,
        "time": time.time(),
        "ended": printable(worker.ended) or None,
        "stdout": last_lines(worker.stdout, lines),
        "stderr": last_lines(worker.stderr, lines),
    }


def _by_seat(view: View, ranks: Sequence[int]) -> dict[Seat, list[int]]:
    """Raise unless the job is live and has these ranks."""
    job, known = view.job, all_ranks(view)
    if not view.is_live:
        state = f"has ended: {job.reason}" if job.verdict else "has no agent that answers."
        raise ResilientError(
            f"job {view.job_id} {state} Only live agents have stacks and output. "
            "`resilient history` shows the errors of failed rounds."
        )
    seats, by_seat = {seat.number: seat for seat in view.gang.seats.values()}, defaultdict(list)
    for rank in ranks:
        if not isinstance(rank, int) or rank not in known:
            raise UsageError(
                f"job {view.job_id} has no rank {rank!r}. Its ranks are 0 to {known[-1]}."
            )
        if (seat := seats.get(rank // job.spec.workers_per_seat)) is None:
            raise ResilientError(
                f"no node has rank {rank} yet. Job {view.job_id} is {view.phase}: {job.reason}"
            )
        by_seat[seat].append(rank)
    return by_seat


async def _ask(
    view: View,
    settings: Settings,
    wants: Literal["stacks", "output"],
    by_seat: Mapping[Seat, list[int]],
) -> dict[Seat, Reply | str]:
    """Return each seat's reply, or else the rest of a sentence that begins "The agent"."""
    members = view.gang.members
    agents = {seat: members[seat.agent] for seat in by_seat if seat.agent in members}
    key_ids = {agent.key_id for agent in agents.values()}
    keys = await asyncio.to_thread(_find_keys, settings, view.job_id, key_ids)
    results: dict[Seat, Reply | str] = dict.fromkeys(by_seat, "has left the job")
    calls = {}
    for seat, agent in agents.items():
        if key := keys.get(agent.key_id):
            secret = secret_for(key, view.job_id, agent.agent)
            calls[seat] = Call(agent.endpoint, secret, Query(wants=wants, ranks=(*by_seat[seat],)))
        else:
            results[seat] = "has a job key that this machine lacks. Give every node the same key"
    return results | dict(zip(calls, await ask_all(list(calls.values())), strict=True))


def _find_keys(settings: Settings, job_id: str, wanted: set[str]) -> dict[str, JobKey]:
    """Return this user's keys that have the `wanted` ids. This may block on a scheduler."""
    found, tried = {}, []
    for key in settings.find_keys() if settings.find_keys and wanted else ():
        tried.append(key.origin)
        if (key_id := key.id_in(job_id)) in wanted:
            found[key_id] = key
        if len(found) == len(wanted):
            break
    if wanted and not found:
        problem = "none was found on this machine"
        if tried:
            problem = f"the key from {abridged(tried)} is another one"
        raise ResilientError(
            f"stacks and output need the key of job {job_id}, and {problem}. Run this as the job's "
            f"user, or set {KEY_FILE_VARIABLE} to a copy of the agents' key file, or "
            f"{KEY_VARIABLE} to its text. See docs/explanation/security.md."
        )
    return found
