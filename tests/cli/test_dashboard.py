"""The dashboard in a real browser."""

import contextlib
import re
import select
import shutil
import signal
import socket
import socketserver
import threading
from urllib.error import HTTPError
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from rendezvous.records.faults import Fault
from rendezvous.records.nodes import NodeRecord, Straggler
from rendezvous.store import Put
from tests.support.cluster import PATIENCE, until
from tests.support.dashboard import get, printed_url, records_of, serve, store, token_of
from tests.support.etcd import keys_of
from tests.support.formats import DURATIONS, PERCENTAGES

pytestmark = pytest.mark.browser

ODD = "<b>x</b>"
HOSTS = [f"ip-10-0-{100 + n // 200}-{n % 200}.ec2.internal" for n in range(2048)]
GREEN = "rgb(26, 127, 75)"


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "there is no Chromium on PATH. Install it, for instance: apt-get install chromium"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as made:
        yield made


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield page
    assert errors == []


def open_dashboard(page, cluster, place="", env=None):
    server, url = serve(cluster, "--rdzv-endpoint", cluster.endpoint, env=env)
    page.goto(printed_url(url) + place)
    return server, url


def until_redrawn(page):
    """Wait for a change of the time that the job has trained for."""
    training = page.locator(".account td").first
    expect(training).not_to_have_text(training.inner_text())


@contextlib.contextmanager
def tunnel_to(port):
    """Forward another local port to `port`, as `ssh -L` does. Yield the other port."""

    class Forwarder(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
                other_end = {self.request: far, far: self.request}
                while True:
                    source = select.select(list(other_end), [], [])[0][0]
                    if not (data := source.recv(65536)):
                        return
                    other_end[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forwarder) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def test_the_token_works_through_a_tunnel_until_the_dashboard_restarts(cluster, browser):
    store(cluster.endpoint, records_of(cluster.job_id))
    server, url = serve(cluster, *cluster.job_flags)
    port, token, requests = urlsplit(url).port, token_of(url), []
    with tunnel_to(port) as local_port, browser.new_context() as context:
        page, tunnel = context.new_page(), f"http://localhost:{local_port}/"
        page.on("request", lambda request: requests.append(request))
        page.goto(f"{tunnel}?token={token}")
        with context.expect_page() as new_tab:
            page.locator(".tile").last.click(button="middle")
        expect(new_tab.value.locator("h1")).to_have_text("b running")
        page.locator(".tile").first.click()
        expect(page.locator("h1")).to_have_text("a running")
        assert {request.resource_type for request in requests} >= {"script", "fetch"}
        assert not any(request.header_value("Referer") for request in requests)
        assert {request.resource_type for request in requests if token in request.url} == {
            "document"
        }
        page.reload()
        expect(page.locator("h1")).to_have_text("a running")
        assert context.cookies() == []

        new_tab.value.goto(tunnel)
        expect(new_tab.value.locator("body")).to_contain_text("This dashboard needs a token.")
        server.kill_node()
        serve(cluster, *cluster.job_flags, "--port", str(port))
        expect(page.get_by_role("alert")).to_contain_text("has restarted with a new token")


def test_lost_nodes_an_error_the_end_and_an_unreachable_store(cluster, own_etcd, page):
    cluster.policy(warm_start=False)  # or the spares would turn warm after 15 s
    a, odd, b, *spares = cluster.start_in_order("a", ODD, "b", "c", "d")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    _, url = open_dashboard(page, cluster)
    page.get_by_role("link", name=cluster.job_id).click()
    tiles, heading, main = page.locator(".tile"), page.locator("h1"), page.locator("main")
    seats = ["aseat 0, running", f"{ODD}seat 1, running"]
    expect(tiles).to_have_text([*seats, "bcold", "ccold", "dcold"])

    tiles.last.click()
    expect(main).to_contain_text("No seat: every seat is filled.")
    page.go_back()

    b.kill_node(), odd.kill_node()
    seated = cluster.nodes(2)[1]  # A restart does not wait for a spare that is ready later.
    [idle] = {"c", "d"} - {seated}
    expect(tiles).to_have_text(["aseat 0, running", f"{seated}seat 1, running", f"{idle}cold"])
    cluster.order(cluster.round(2)[0], "raise ValueError('<img src=x onerror=alert(1)>')")
    page.get_by_text("Error and stack").click()
    expect(page.locator("pre")).to_contain_text("ValueError: <img src=x onerror=alert(1)>")
    expect(page.locator(".figures")).to_contain_text("2 of 5of the budget used")
    expect(page.locator(".bar .time-stopping")).to_have_count(2)
    assert page.locator("main img").count() == 0

    for node in (ODD, "b"):
        page.locator("section", has_text="Nodes that have gone").get_by_text(
            node, exact=True
        ).click()
        expect(heading).to_have_text(f"{node} gone")
        expect(main).to_contain_text(re.compile(r"Last seen at .*\d:\d\d \S+: its agent died"))
        page.get_by_role("link", name=cluster.job_id).click()

    cluster.round(3)
    [spare] = cluster.status()["spares"]
    cluster.finish(a, *spares)
    expect(heading).to_have_text(f"{cluster.job_id} succeeded")
    for node, state in (("never", "unknown"), (spare["node"], "left")):
        page.goto(f"{printed_url(url)}#job={cluster.job_id}&node={node}")
        expect(heading).to_have_text(f"{node} {state}")
    own_etcd.kill()
    expect(page.get_by_role("alert")).to_contain_text("Not live: cannot reach etcd")
    expect(main).to_contain_text("it stayed until the job ended")
    assert all(request.startswith(url) for request in requests)


def test_the_keyboard_the_mouse_and_a_selection_work_while_the_page_changes(cluster, page):
    cluster.start_in_order("a", "b")
    cluster.order(cluster.round(1)[1], "raise ValueError('bad')")
    open_dashboard(page, cluster, f"#job={cluster.job_id}")
    summary, error = page.get_by_text("Error and stack"), page.locator("pre")
    summary.wait_for()
    for _ in range(4):  # past the link to all jobs, the seats and the round's node
        page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    expect(summary).to_be_focused()
    page.keyboard.press("Enter")
    error.select_text()
    until_redrawn(page)

    summary.focus()
    cluster.resilient("restart", "--wait")
    expect(page.locator("section", has_text="Events")).to_contain_text("ordered a restart")
    expect(summary).to_be_focused()
    expect(error).to_be_visible()
    assert "ValueError: bad" in page.evaluate("getSelection().toString()")

    page.locator(".tile").first.hover()
    page.mouse.down()
    until_redrawn(page)
    page.mouse.up()
    expect(page.locator("h1")).to_have_text("a running")


def test_a_frozen_server_gives_a_banner_that_stays_in_view(cluster, page):
    store(cluster.endpoint, records_of(cluster.job_id, causes=[Fault(kind="crash")] * 30))
    server, _ = open_dashboard(page, cluster, f"#job={cluster.job_id}")
    page.locator("summary").last.scroll_into_view_if_needed()
    server.signal(signal.SIGSTOP)
    banner = page.get_by_role("alert")
    expect(banner).to_contain_text("Not live: the dashboard's server does not answer. This is from")
    expect(banner).to_be_in_viewport(ratio=1)
    expect(page.locator("h1")).not_to_be_in_viewport()
    expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    expect(page).to_have_title(f"not live: {cluster.job_id}")

    page.evaluate("location.hash = 'job=other'")
    expect(banner).to_have_text("Not live: the dashboard's server does not answer.")
    expect(page.locator("main")).to_have_text("All jobsother")
    page.go_back()
    server.signal(signal.SIGCONT)
    expect(page).to_have_title(f"running: {cluster.job_id}")
    expect(banner).to_be_hidden()


def test_each_job_is_shown_as_itself_and_a_stalled_one_is_not_green(cluster, own_etcd, page):
    store(cluster.endpoint, records_of('"mine"'), records_of("stuck", quiet=True))
    _, url = open_dashboard(page, cluster, env={"PET_RDZV_ID": '"mine"'})
    badge = page.locator("h1 .badge")
    expect(page).to_have_title('running: "mine"')
    expect(badge).to_have_css("background-color", GREEN)

    page.get_by_role("link", name="All jobs").click()
    expect(page.locator(".badge")).to_have_text(["stalled", "running"])
    expect(page.locator(".badge").first).not_to_have_css("background-color", GREEN)
    page.get_by_role("link", name="stuck").click()
    expect(page).to_have_title("stalled: stuck")
    expect(badge).to_have_text("stalled")

    page.goto(f"{printed_url(url)}#job=other")
    expect(page.get_by_role("alert")).to_have_text("Not live: there is no job 'other'.")
    expect(page.locator("main")).to_have_text("All jobsother")


@pytest.mark.parametrize("size", [4, 2048])
def test_it_fits_a_phone_and_names_the_bad_seats(cluster, own_etcd, page, size):
    hosts, job = HOSTS[:size], "llama-70b-pretraining-with-a-long-context-2026-12-30"
    detail = f'File "/{"a-long-path/" * 20}train.py", line 3\nKeyError: {"x" * 200}'
    cause = Fault(kind="crash", node=hosts[0], rank=0, error="x" * 200, detail=detail)
    slow = (Straggler(node=hosts[1], seat=1, rank=8, round=2),)
    store(
        cluster.endpoint, records_of(job, hosts, gone=hosts[-1:], causes=[cause], stragglers=slow)
    )

    def fits():
        return page.evaluate(
            "[...document.querySelectorAll('html, pre, .tile b')]"
            ".every(element => element.scrollWidth <= element.clientWidth)"
        )

    page.set_viewport_size({"width": 390, "height": 800})
    open_dashboard(page, cluster)
    page.get_by_role("link", name=job).wait_for()
    assert fits()
    page.get_by_role("link", name=job).click()
    page.get_by_text("Error and stack").click()
    problems = page.locator("section", has_text="Needs attention").locator("tbody tr")
    expect(problems).to_contain_text([f"{hosts[-1]}gone", f"{hosts[1]}straggler"])
    expect(page.locator(".tile")).to_have_count(size)
    assert fits()

    if size > 64:
        page.get_by_label("A node's name").fill(hosts[1])
        page.keyboard.press("Enter")
    else:
        page.locator(".tile.straggler").click()
    expect(page.locator("main")).to_contain_text("Rank 8 holds the others up.")
    assert fits()


def test_an_old_browser_shows_exact_durations_times_with_a_zone_and_past_deaths(cluster, browser):
    keys = keys_of(cluster)
    death = NodeRecord(run="r", node="b", agent="old", last_seen=1.8e9, why_gone="its agent died")
    records = records_of(cluster.job_id, [*HOSTS[:64], "b"], causes=[Fault(kind="crash")])
    store(cluster.endpoint, records, [Put(keys.node("b old"), death.encode())])
    with browser.new_page(timezone_id="UTC") as page:
        page.add_init_script(
            "delete Map.groupBy; delete Array.prototype.toReversed; delete AbortSignal.timeout"
        )
        open_dashboard(page, cluster, f"#job={cluster.job_id}")
        row = page.locator("section", has_text="Nodes that have gone").locator("tbody td")
        expect(row).to_have_text(["b", "2027-01-15 08:00:00 UTC", "its agent died. It is back."])
        expect(page.locator("main")).to_contain_text("65 running")
        for name, texts in (("duration", DURATIONS), ("percent", PERCENTAGES)):
            script = f"numbers => import('./parts.js').then(parts => numbers.map(parts.{name}))"
            assert page.evaluate(script, list(texts)) == list(texts.values())


def test_an_earlier_run_is_listed_and_has_a_page_with_its_errors(cluster, page):
    cause = Fault(kind="crash", node="b", rank=1, detail=f"KeyError: {ODD}")
    store(cluster.endpoint, records_of(cluster.job_id, causes=[cause], phase="abandoned"))
    cluster.start("a")
    until(lambda: cluster.status()["run"] != "r", "a new run")
    open_dashboard(page, cluster, f"#job={cluster.job_id}")
    listed = page.locator("section", has_text="Earlier runs")
    expect(listed.locator(".badge")).to_have_text(["abandoned"])
    listed.get_by_role("link").click()
    expect(page.locator("h1")).to_have_text("Earlier run r abandoned")
    expect(page.locator(".bar .time-down")).to_have_count(1)
    page.get_by_text("Error and stack").click()
    expect(page.locator("pre")).to_have_text(f"KeyError: {ODD}")
    page.get_by_role("link", name=cluster.job_id).click()
    expect(page.locator("h1")).to_have_text(f"{cluster.job_id} waiting")


def test_a_nodes_page_shows_stacks_and_output_as_text_and_only_on_request(cluster, page):
    cluster.size, cluster.workers = 1, 2
    cluster.opening(f"print({ODD!r}, RANK, flush=True); note('ready'); time.sleep(1000)")
    cluster.start("a")
    requests = []
    page.on("request", lambda request: requests.append(urlsplit(request.url).path))
    _, url = open_dashboard(page, cluster, f"#job={cluster.job_id}&node=a")
    cluster.until_noted("ready", 2)
    stacks = page.get_by_role("button", name="Stacks")
    expect(stacks).to_be_visible()
    assert not {"/stacks", "/logs"} & set(requests)

    stacks.click()
    expect(page.locator("h3")).to_have_text("Ranks 0-1: in <module> (opening.py:1)")
    expect(page.locator("pre")).to_contain_text(ODD)
    page.get_by_role("button", name="Output of rank 1").click()
    expect(page.locator("pre")).to_have_text(f"{ODD} 1")

    for path in f"stacks?job={cluster.job_id}&node=a", f"logs?job={cluster.job_id}&rank=0":
        with pytest.raises(HTTPError, match="401") as refusal:
            get(url + path, with_token=False)
        refusal.value.close()
    assert "is not a rank" in get(f"{url}logs?job={cluster.job_id}&rank=x")
    assert "has no seat" in get(f"{url}stacks?job={cluster.job_id}&node=x")
