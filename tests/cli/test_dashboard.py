"""The dashboard in a real browser, and its metrics."""

import re
import shutil
import urllib.error
import urllib.request

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from examples.local_etcd import LocalEtcd
from tests.support.cluster import BIN, PATIENCE, ROOT, UNEVEN

ODD = "<b>x</b>"


@pytest.fixture
def etcd(tmp_path):
    with LocalEtcd(tmp_path / "etcd") as server:
        yield server


@pytest.fixture
def page():
    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    assert path, "there is no Chromium on PATH. Install it, for instance: apt-get install chromium"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        page, errors = browser.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield page
        browser.close()
    assert errors == []


def serve(cluster, *flags):
    server = cluster.execute(
        BIN / "resilient", "dashboard", "--port", "0", *flags, node="dashboard"
    )
    return server.says(r"serving (http://127\.0\.0\.1:\d+/)")[1]


def get(url, **options):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, **options)) as answer:
        return answer.read().decode()


@pytest.mark.browser
def test_a_lost_node_an_error_the_end_and_an_unreachable_store(cluster, etcd, page):
    a, odd, c = cluster.start_in_order("a", ODD, "c")
    url, requests = serve(cluster, "--rdzv-endpoint", etcd.endpoint), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    page.get_by_role("link", name=cluster.job_id).click()
    tiles = page.locator(".tile")
    expect(tiles).to_have_text(["aseat 0, running", f"{ODD}seat 1, running", "ccold"])

    odd.kill_node()
    expect(tiles).to_have_text(["aseat 0, running", "cseat 1, running"])
    cluster.order(cluster.round(2)[0], "raise ValueError('<img src=x onerror=alert(1)>')")
    page.get_by_text("Error and stack").click()
    expect(page.locator("pre")).to_contain_text("ValueError: <img src=x onerror=alert(1)>")
    expect(page.locator(".bar .ran")).to_have_count(3)
    assert page.locator("main img").count() == 0

    page.get_by_role("link", name=ODD).click()
    expect(page.locator("h1")).to_have_text(f"{ODD}gone")
    expect(page.locator("main")).to_contain_text(
        re.compile(r"known of it, from .*\d:\d\d.*was lost")
    )
    page.goto(f"{url}#job={cluster.job_id}&node=never")
    expect(page.locator("main")).to_contain_text("It has no agent in this job")

    page.goto(f"{url}#job={cluster.job_id}")
    cluster.finish(a, c)
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    etcd.kill()
    expect(page.get_by_role("alert")).to_contain_text("Not live: cannot reach etcd")
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    assert all(request.startswith(url) for request in requests)


@pytest.mark.browser
def test_a_straggler_is_marked(cluster, page):
    cluster.script = [UNEVEN, "sleeps", "b", 3]
    cluster.policy(stragglers={"window": 4}, warm_start=False)
    cluster.start_in_order("a", "b")
    page.goto(serve(cluster, *cluster.job_flags))
    expect(page.locator(".tile.straggler")).to_have_text("bseat 1, straggler")
    page.locator(".tile.straggler").click()
    expect(page.locator("main")).to_contain_text("Rank 1 holds the others up.")


def test_metrics_have_all_that_the_alerts_use_and_nothing_can_be_changed(cluster, etcd):
    _, odd, _ = cluster.start_in_order("a", 'b"\n', "c")
    cluster.round(1)
    odd.kill_node()
    cluster.round(2)
    url = serve(cluster, *cluster.job_flags)

    def samples():
        families = text_string_to_metric_families(get(f"{url}metrics"))
        return {
            (s.name, *(v for k, v in s.labels.items() if k != "job_id")): s.value
            for f in families
            for s in f.samples
        }

    found = samples()
    assert found["resilient_phase", "running"] == found["resilient_restarts_total",] == 1
    assert found["resilient_faults", "node_lost", 'b"\n'] == 1
    [group] = yaml.safe_load((ROOT / "examples" / "alerts.yaml").read_text())["groups"]
    used = {name for rule in group["rules"] for name in re.findall(r"resilient_\w+", rule["expr"])}
    assert used <= {name for name, *_ in found}

    with pytest.raises(urllib.error.HTTPError, match="501"):
        get(f"{url}state", data=b"{}")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        get(f"{url}state", headers={"Host": "rebound.example"})
    etcd.kill()
    assert samples() == {("resilient_store_up",): 0}
