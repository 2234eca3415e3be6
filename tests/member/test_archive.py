"""A new run keeps the earlier runs of its id."""

import asyncio
import json
import random
from pathlib import Path

import pytest

from elastic_agent import JobClient
from elastic_agent.client.history import archived_history, history
from elastic_agent.client.reading import read_history, read_view
from rendezvous import archive
from rendezvous.core.timing import Timing
from rendezvous.member.archiver import LOCK_SECONDS
from rendezvous.member.joining import Joining
from rendezvous.member.member import Member
from rendezvous.records.agents import AgentRecord
from rendezvous.records.faults import Fault
from rendezvous.records.spec import JobSpec, Task
from rendezvous.store import Delete, Put, RefusedError, StoreError, write_in_batches
from rendezvous.store.memory import MemoryStore
from rendezvous.util.aio import forever, now
from tests.simulation import clock
from tests.simulation.network import Etcd, Link
from tests.support import observed
from tests.support.dashboard import get, records_of, serve, store
from tests.support.etcd import keys_of, settings_for, stored, with_store, write

KEYS = settings_for("").keys
CRASH = Fault(kind="crash", node="b", rank=1, exit_code=1, detail="Traceback\nKeyError: 'night'")
SAMPLES = sorted(Path(__file__).parents[1].glob("compatibility/stored/job-*.json"))


async def join(etcd, name="new", keys=KEYS):
    record = AgentRecord(agent=name, node=name, address=name, task=Task(role="r", script="s"))
    member = Member(etcd, keys, record, Timing(2, 20))
    await Joining(member, JobSpec(size=2, workers_per_seat=1), 60, starter=None).run()
    return member


async def add_abandoned_run(etcd):
    await write_in_batches(etcd, records_of("job", causes=[CRASH], phase="abandoned"), {})
    return etcd


async def earlier_runs(etcd):
    return (await read_history(etcd, KEYS, await read_view(etcd, KEYS)))["earlier_runs"]


async def check_that_history_is_unchanged(etcd):
    view = await read_view(etcd, KEYS)
    await join(etcd)
    [run] = await earlier_runs(etcd)
    assert run == history(view, run["replaced"]) | {"replaced": run["replaced"]}
    assert any(entry["cause"] for entry in run["rounds"])


@pytest.mark.parametrize("phase", ["abandoned", "succeeded", "failed", "stopped"])
def test_an_earlier_run_has_the_history_that_it_had_as_the_current_run(phase):
    async def relaunch():
        etcd = MemoryStore()
        records = records_of("job", causes=[CRASH] * 3, phase=phase)
        await write_in_batches(etcd, records, {})
        await check_that_history_is_unchanged(etcd)
        entries = (await etcd.read(KEYS.all_jobs)).entries
        under_root = (entry for key, entry in entries.items() if key.startswith(KEYS.root))
        assert not any(b"night" in entry.value for entry in under_root), "the arbiter loads these"

    clock.run(relaunch())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_a_run_of_an_earlier_release_is_kept(sample):
    async def relaunch():
        etcd, records = MemoryStore(), json.loads(sample.read_text())
        lasting = (key for key in records if not key.startswith(("arbiter", "members", "claims")))
        await etcd.write([Put(KEYS.root + k, json.dumps(records[k]).encode()) for k in lasting], {})
        await etcd.write([Delete(KEYS.recent)], {})
        await check_that_history_is_unchanged(etcd)

    clock.run(relaunch())


def test_failed_launches_push_out_the_oldest_runs_but_not_the_longest():
    async def relaunch():
        etcd = await add_abandoned_run(MemoryStore())
        for number in range(15):
            await (await join(etcd, f"run{number}")).lease.release()
        newest = [f"run{number}" for number in range(13, 4, -1)]
        assert [run["run"] for run in await earlier_runs(etcd)] == [*newest, "r"]
        assert len((await etcd.read(KEYS.archive)).entries) == 2 * archive.KEPT_RUNS

    clock.run(relaunch())


class CountingLink(Link):
    history_reads = 0

    async def read(self, *keys, limit=0):
        self.history_reads += KEYS.events in keys
        return await super().read(*keys, limit=limit)


@pytest.mark.parametrize("trouble", [0, 0.1])
def test_agents_that_race_archive_the_run_once(trouble):
    async def race(seed):
        etcd = await add_abandoned_run(Etcd(lambda entries: None))
        links = [CountingLink(etcd, random.Random(seed * 20 + n), trouble) for n in range(20)]
        members = await asyncio.gather(*(join(link, f"a{n}") for n, link in enumerate(links)))
        await asyncio.sleep(5)  # for the writes that were delayed
        assert len({member.job.run for member in members}) == 1
        assert [run["run"] for run in await earlier_runs(etcd)] == ["r"]
        assert trouble or sum(link.history_reads for link in links) == 1

    for seed in range(10):
        random.seed(seed)
        clock.run(race(seed))


class FailsToArchive(MemoryStore):
    """Awaits `failure` in place of each write to the archive, if it is set."""

    failure = None

    async def write(self, changes, expect):
        if self.failure and any(change.key.startswith(KEYS.archive) for change in changes):
            await self.failure()
        return await super().write(changes, expect)


def test_an_agent_that_dies_half_way_loses_nothing_and_holds_nobody_up_for_long():
    async def relaunch():
        etcd = await add_abandoned_run(FailsToArchive())
        etcd.failure, began = forever, now()
        killed = asyncio.create_task(join(etcd, "killed"))
        await asyncio.sleep(1)
        killed.cancel()
        etcd.failure = None
        await check_that_history_is_unchanged(etcd)
        assert LOCK_SECONDS <= now() - began < LOCK_SECONDS + 3

    clock.run(relaunch())


@pytest.mark.parametrize(
    "error", [RefusedError("request is too large", 3), StoreError("no answer")]
)
def test_a_run_begins_even_if_etcd_does_not_take_the_archive(error, caplog):
    async def fail():
        raise error

    async def relaunch():
        etcd = await add_abandoned_run(FailsToArchive())
        etcd.failure = fail
        assert (await join(etcd)).job.run == "new"

    clock.run(relaunch())
    assert f"the history of job job's last run is lost: {error}" in caplog.text


def test_an_event_of_a_later_release_is_skipped():
    async def relaunch():
        await join(etcd := await add_abandoned_run(MemoryStore()))
        return (await etcd.read(KEYS.archived_run(1))).value_of(KEYS.archived_run(1))

    value = clock.run(relaunch()).replace(b'"type":"started"', b'"type":"novel"', 1)
    events = archived_history("job", archive.ArchivedRun.decode("key", value))["events"]
    assert [event["number"] for event in events] == [2, 3]


def test_a_run_with_a_thousand_long_tracebacks_fits_one_transaction_of_etcd(cluster):
    keys, client = keys_of(cluster), JobClient(cluster.endpoint, cluster.job_id)
    cause = CRASH.replace(detail='"' * 4096)  # JSON doubles the size of these.
    store(cluster.endpoint, records_of(cluster.job_id, causes=[cause] * 1000, phase="failed"))
    before = client.history()
    with_store(cluster.endpoint, lambda etcd: join(etcd, keys=keys))
    [run] = client.history()["earlier_runs"]
    assert run["account"] == before["account"]
    assert 100 < len(run["rounds"]) < len(before["rounds"])
    assert run["rounds"][-100:] == before["rounds"][-100:]


def test_a_damaged_earlier_run_hides_nothing_else(cluster, caplog):
    keys = keys_of(cluster)
    store(cluster.endpoint, records_of(cluster.job_id, causes=[CRASH], phase="failed"))
    write(cluster, Put(keys.run_summary(1), b"{"), Put(keys.archived_run(1), b"{"))
    with_store(cluster.endpoint, lambda etcd: join(etcd, keys=keys))
    [run] = observed.history(cluster)["earlier_runs"]
    assert run["run"] == "r"
    assert any(keys.archived_run(1) in record.getMessage() for record in caplog.records)


def test_a_relaunch_is_shown_with_the_run_before_it_until_the_job_is_forgotten(cluster):
    cluster.size, client = 1, JobClient(cluster.endpoint, cluster.job_id)
    agent = cluster.start("a")
    cluster.order(cluster.round(1)[0], "raise KeyError('night')")
    cluster.round(2)
    cluster.finish(agent)
    first = client.history()
    assert cluster.start("a").wait() == 0

    told = json.loads(cluster.resilient("history", "--json")[1])
    [run] = told["earlier_runs"]
    assert (run["run"], run["rounds"]) == (first["run"], first["rounds"])
    assert (len(told["rounds"]), first["earlier_runs"]) == (1, [])
    current, earlier = cluster.resilient("history", "--errors")[1].split("\nearlier run ")
    assert "Traceback" in earlier and "goodput" in earlier and "night" not in current

    _, url = serve(cluster, *cluster.job_flags)
    [row] = json.loads(get(f"{url}state"))["earlier_runs"]
    assert (row["run"], row["restarts"], row["elapsed"]) == (run["run"], 1, run["elapsed"])
    path = f"{url}run?job={cluster.job_id}&run="
    assert json.loads(get(f"{path}{row['number']}"))["history"] == run
    assert all("no earlier run" in json.loads(get(path + n))["error"] for n in ("7", "x", ""))

    assert not any("@" in job_id for job_id in client.jobs())
    client.forget()
    archived = with_store(cluster.endpoint, lambda etcd: etcd.read(keys_of(cluster).archive))
    assert not (archived.entries or stored(cluster))
