"""What a scrape of the dashboard costs, as ended jobs gather in its etcd."""

import contextlib
import io
import time
from statistics import median

from rendezvous.records.faults import Fault
from tests.support.cluster import Cluster
from tests.support.dashboard import get, records_of, serve, store

LIVE = 10
ENDED = (0, 100, 1000)


def job(name, phase):
    return records_of(name, "abcdefgh", causes=[Fault(kind="crash", node="a")] * 3, phase=phase)


def seconds_of_a_scrape(url):
    began = time.perf_counter()
    get(f"{url}metrics")
    return time.perf_counter() - began


def measure(folder, etcd, runs):
    yield (
        "Ended jobs in etcd",
        "First scrape",
        "Later scrapes",
        "Later scrapes, relative to no ended jobs",
    )
    store(etcd.endpoint, *(job(f"live-{n}", "running") for n in range(LIVE)))
    later = []
    for count in ENDED:
        store(etcd.endpoint, *(job(f"ended-{n}", "succeeded") for n in range(count)))
        cluster = Cluster(folder / str(count), etcd.endpoint)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.closing(cluster):
            _, url = serve(cluster, "--rdzv-endpoint", etcd.endpoint)
            first = seconds_of_a_scrape(url)
            later.append(median(seconds_of_a_scrape(url) for _ in range(10 * runs)))
        yield f"{count:,}", f"{first:.2f} s", f"{later[-1]:.3f} s", f"{later[-1] / later[0]:.2f}"
