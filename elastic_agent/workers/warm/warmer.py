"""Warm start: keeps a fork server that has done the script's imports, on spares too.

The first round is cold, and records what the script imports. Seat 0 shares that recipe through the
store. If a forked worker could differ from a new one, the round starts cold, and the log says why.
"""

import asyncio
import hashlib
import logging
import os
import socket
import sys
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from torch.distributed.elastic.agent.server import WorkerSpec

from elastic_agent.boot._resilient_code.kept import on_disk
from elastic_agent.boot._resilient_warm.recorder import VARIABLE
from elastic_agent.process.kept_process import Program
from elastic_agent.process.threads import in_thread
from elastic_agent.workers import Assignment, environment, numa
from elastic_agent.workers.main_file import main_file
from elastic_agent.workers.warm.fork_server import ColdError, ForkServer
from elastic_agent.workers.warm.recipe import Recipe, SharedRecipe, SourceOf, combined, digest
from rendezvous.member.member import Member
from rendezvous.records.code import HeldCode
from rendezvous.store import Put, read_until, retry_until_answered
from rendezvous.util.aio import Condition, now, race, within
from rendezvous.util.text import abridged, counted, duration

log = logging.getLogger(__name__)

# Workers count as done with their imports when they have loaded no module for this many seconds.
SETTLED_AFTER = 1.0
SETTLED_WITHOUT_COLLECTIVES = 15.0  # They may be loading a large library, or waiting for peers.
# A restart waits this long for a server that is adding imports, which cold workers would do too.
BUSY_WAIT = 30.0
# Wait between servers, as the cause of a failure (such as a lack of memory) may take time to pass.
NEXT_SERVER_AFTER = 5.0

_NOT_YET = "the fork server is not ready yet"


class Imports(Protocol):
    def modules(self) -> tuple[list[tuple[int, int]], bool]: ...

    async def imports(self) -> list[Recipe]: ...


class Warmer:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._argv = [str(word) for word in (spec.entrypoint, *environment.arguments(spec.args, 0))]
        self._why_never_warm = _why_never_warm(spec)
        self.variables = {} if self._why_never_warm else {VARIABLE: ""}  # for every worker
        self._why_cold = self._why_never_warm
        self._source_of: SourceOf = on_disk
        self._recipe: Recipe | None = None
        self._is_own = False  # whether `_recipe` was recorded by this agent's own workers
        self._ready: ForkServer | None = None
        self._server_lock = asyncio.Lock()
        self._retiring: list[asyncio.Task[None]] = []  # each closes one replaced server
        self._changed = Condition()

    async def keepers_for(
        self, programs: Sequence[Program], assignment: Assignment
    ) -> list[socket.socket]:
        """Return a channel to a forked keeper for each program, or none if they must start cold."""
        if assignment.why_cold:
            log.info("workers start cold: %s.", assignment.why_cold)
            return []
        if self._ready and await within(BUSY_WAIT, self._server_lock.acquire()):
            try:
                if self._ready:
                    return await self._ready.keepers_for(programs)
            except Exception as error:  # Whatever has gone wrong, a cold start still works.
                self._set(None, str(error))
            except asyncio.CancelledError:
                # The server's answer is still to come, and would be mistaken for a later one.
                self._set(None, _NOT_YET)
                raise
            finally:
                self._server_lock.release()
        if assignment.restarts and (self._why_cold or self._ready):
            log.info("workers start cold: %s.", self._why_cold or _NOT_YET)
        return []

    async def run(self, probes: Imports, source_of: SourceOf, member: Member) -> None:
        """Keep a server ready. Even if this fails, forked workers live on until `close_servers`."""
        if self._why_never_warm:
            return
        self._source_of = source_of
        try:
            await race(
                self._learn(probes, member),
                self._follow_shared_recipe(member),
                self._supervise_servers(),
                self._publish_readiness(member),
            )
        except Exception as error:
            self._set(None, f"warm start has failed ({error!r})")
            member.update_record(warm=False)
            raise

    async def close_servers(self) -> None:
        """Kill all servers and the workers forked from them. Call this after `run` has ended."""
        await asyncio.sleep(0)  # Let new tasks start: one cancelled earlier skips its cleanup.
        for task in self._retiring:
            task.cancel()
        await asyncio.gather(*self._retiring, return_exceptions=True)

    async def _key_and_secret(self, member: Member) -> tuple[str, bytes]:
        """Derive the recipe's store key and HMAC key from the script's text and arguments."""
        arguments = self._argv[2:]  # after `python -u`
        text = await in_thread(
            lambda: self._source_of(os.path.realpath(main_file(arguments) or ""))
        )
        secret = hashlib.sha256(ascii([digest(text), arguments]).encode()).digest()
        return member.keys.recipe(hashlib.sha256(b"name" + secret).hexdigest()[:16]), secret

    async def _publish(self, member: Member, recipe: Recipe) -> None:
        if member.seat and member.seat.role_index == 0 and recipe.is_worthwhile:
            key, secret = await self._key_and_secret(member)
            shared = Put(key, SharedRecipe.of(recipe, secret).encode())
            await retry_until_answered(member.store.write)([shared], {})

    async def _is_stale(self, recipe: Recipe) -> bool:
        return bool(await in_thread(partial(recipe.edited_files, self._source_of)))

    def _set(self, ready: ForkServer | None, why_cold: str | None) -> None:
        self._ready, self._why_cold = ready, why_cold
        self._changed.notify()

    def _use(self, recipe: Recipe, *, is_own: bool) -> None:
        self._recipe, self._is_own = recipe, is_own
        self._changed.notify()

    async def _own_recipe(self) -> Recipe | None:
        """Return the recipe from this agent's workers, unless the code has changed since."""
        recipe = self._recipe if self._is_own else None
        return None if recipe is None or await self._is_stale(recipe) else recipe

    async def _publish_readiness(self, member: Member) -> None:
        while True:
            await self._changed.until(lambda: bool(self._ready) != member.record.warm)
            member.update_record(warm=bool(self._ready))

    async def _learn(self, probes: Imports, member: Member) -> None:
        learned = seen = probes.modules()[0]
        since = now()
        while True:
            await member.changed.until(lambda: member.seat and member.job.phase == "running")
            await asyncio.sleep(SETTLED_AFTER / 2)
            modules, is_training = probes.modules()
            if modules != seen:
                seen, since = modules, now()
            settle_time = SETTLED_AFTER if is_training else SETTLED_WITHOUT_COLLECTIVES
            if modules != learned and now() - since >= settle_time:
                learned = modules
                if workers := await probes.imports():
                    # A variable counts as varying only if this agent's own recipe got it wrong. A
                    # recipe from the store leaves some variables out on purpose.
                    before = await self._own_recipe()
                    trusted = (before, *workers) if before else ()
                    varying = [name for recipe in trusted for name in recipe.varying]
                    recipe = await in_thread(partial(combined, workers, varying, self._source_of))
                    if recipe != before:
                        self._use(recipe, is_own=True)
                        await self._publish(member, recipe)

    async def _follow_shared_recipe(self, member: Member) -> None:
        """Use the recipe in the store while this agent is a spare, with no workers of its own."""

        async def follow_recipe() -> None:
            (key, secret), revision = await self._key_and_secret(member), 0
            while True:
                found = await read_until(
                    member.store,
                    key,
                    wanted=lambda f: f.revision_of(key) != revision,  # noqa: B023
                )
                shared = found.readable(key, SharedRecipe)
                if (recipe := shared and shared.verified(secret)) and not await self._own_recipe():
                    self._use(recipe, is_own=False)
                revision = found.revision_of(key)

        def code_as_spare() -> HeldCode | None:
            return member.record.code if member.job.layout.tasks and not member.seat else None

        while True:
            await member.changed.until(code_as_spare)
            held = code_as_spare()
            await race(follow_recipe(), member.changed.until(lambda: code_as_spare() != held))  # noqa: B023

    async def _supervise_servers(self) -> None:
        """Start a server, and replace it whenever it becomes unusable."""
        failed: Recipe | None = None  # a recipe with which no server worked; it is not tried again

        def is_worth_a_try() -> bool:
            recipe = self._recipe
            is_same = failed and recipe and recipe.extends(failed) and failed.extends(recipe)
            return bool(recipe and recipe.is_worthwhile and not is_same)

        while True:
            await self._changed.until(is_worth_a_try)
            if self._recipe and await self._is_stale(self._recipe):
                await self._changed.next()
                continue
            try:
                failed = await self._run_one_server()
            except OSError as error:  # A lack of memory, processes or descriptors may pass.
                self._warn_cold(str(error))
            await asyncio.sleep(NEXT_SERVER_AFTER)

    def _warn_cold(self, why: str) -> None:
        if why != self._why_cold:
            log.warning("no warm start: %s.", why)
        self._set(None, why)

    async def _run_one_server(self) -> Recipe | None:
        """Keep one server up to date while it is usable. Return its recipe if it never worked."""
        server = ForkServer(self._argv, *environment.for_fork_server(self._spec), self._source_of)
        began, has_worked = now(), False
        self._why_cold = self._why_cold or _NOT_YET

        def has_changed() -> bool:
            return self._recipe is not server.recipe or not self._ready

        try:
            while (recipe := self._recipe) and await server.can_learn(recipe):
                async with self._server_lock:
                    await server.learn(recipe)
                if not has_worked:
                    has_worked = True
                    self._set(server, None)
                    _log_ready(server, recipe, now() - began)
                await race(self._changed.until(has_changed), server.raise_on_exit())
                if not self._ready:
                    break
        except ColdError as error:
            self._warn_cold(str(error))
        finally:
            self._set(None, self._why_cold or _NOT_YET)
            self._retiring = [task for task in self._retiring if not task.done()]
            self._retiring.append(asyncio.create_task(server.retire()))
        return None if has_worked else server.recipe


def _log_ready(server: ForkServer, recipe: Recipe, seconds: float) -> None:
    modules = counted(len(recipe.modules), "module")
    log.info("warm start is ready: %s imported in %s.", modules, duration(seconds))
    if server.late:
        log.info(
            "warm start cannot preload %s of %s, because %s runs first and might affect them. For "
            "faster restarts, move the script's imports above that line.",
            counted(sum(server.late.values()), "module"),
            abridged(list(server.late)),
            recipe.end_of_top,
        )
    for why in dict.fromkeys(server.skipped.values()):
        log.info("warm start cannot preload some modules, because %s.", why)


def _why_never_warm(spec: WorkerSpec) -> str | None:
    """Say why these workers can never be forked, or return None.

    The server runs the worker's own command line, and relies on our `sitecustomize` to pause it.
    Any program that skips `sitecustomize` would run the user's job instead.
    """
    words = [str(word) for word in spec.args]
    is_script = words[:1] == ["-u"] and len(words) > 1 and (words[1] == "-m" or words[1][:1] != "-")
    if spec.entrypoint != sys.executable or not is_script:
        return "the workers are not a script or module run by the agent's own Python"
    first, second = (environment.arguments(words, local_rank) for local_rank in (0, 1))
    if spec.local_world_size > 1 and first != second:
        return "each worker has a command line of its own"
    return numa.why_not_after_a_fork(spec)
