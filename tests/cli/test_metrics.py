"""The dashboard's metrics, and its alert rules in Prometheus's own tool."""

import json
import re
import shutil
import subprocess
import urllib.error

import pytest
import yaml

from elastic_agent.cli.dashboard.metrics import STORE_UP_HELP
from rendezvous.records.faults import Fault
from rendezvous.records.nodes import Exclusion, ProviderProblem, Straggler
from rendezvous.store import Delete, Put
from tests.support.cluster import ROOT, until
from tests.support.dashboard import get, records_of, scrape, serve, store
from tests.support.etcd import settings_for

RULES = ROOT / "examples" / "alerts.yaml"
[GROUP] = yaml.safe_load(RULES.read_text())["groups"]


def test_metrics_have_all_that_the_alerts_use_and_nothing_can_be_changed(cluster, own_etcd):
    _, odd, _ = cluster.start_in_order("a", 'z"\n', "c")
    cluster.round(1)
    odd.kill_node()
    cluster.round(2)
    _, url = serve(cluster, *cluster.job_flags)
    found, job = scrape(url), cluster.job_id
    assert found["resilient_phase", job, "running"] == found["resilient_restarts_total", job] == 1
    assert found["resilient_faults", job, "node_lost", 'z"\n'] == 1
    used = {name for rule in GROUP["rules"] for name in re.findall(r"resilient_\w+", rule["expr"])}
    assert used <= {name for name, *_ in found}

    with pytest.raises(urllib.error.HTTPError, match="501"):
        get(f"{url}state", data=b"{}")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        get(f"{url}state", headers={"Host": "rebound.example"})
    own_etcd.kill()
    assert scrape(url) == {("resilient_store_up",): 0}


def test_a_job_that_is_not_live_is_read_again_only_when_it_has_changed(cluster, own_etcd):
    def calls():
        text = get(f"http://{cluster.endpoint}/metrics")
        counts = re.findall(r'grpc_server_started_total{grpc_method="(?:Txn|Range)".*} (.*)', text)
        return sum(map(float, counts))

    def phases():
        return {k[1]: k[2] for k, value in scrape(url).items() if k[0].endswith("phase") and value}

    expected = {f"job/{n}": ("succeeded", "abandoned")[n % 2] for n in range(40)}
    expected["live"] = "running"
    store(cluster.endpoint, *(records_of(job, phase=phase) for job, phase in expected.items()))
    _, url = serve(cluster, "--rdzv-endpoint", cluster.endpoint)
    assert phases() == expected
    before = calls()
    assert phases() == expected
    assert 0 < calls() - before <= 2

    forgotten = [Delete(settings_for("", "job/0").keys.root)]
    store(cluster.endpoint, forgotten, records_of("job/2"), records_of("new", phase="failed"))
    del expected["job/0"]
    until(lambda: phases() == expected | {"job/2": "running", "new": "failed"})
    assert json.loads(get(f"{url}jobs"))["jobs"][0]["job"] == "new"

    own_etcd.kill()
    assert scrape(url) == {("resilient_store_up",): 0}
    own_etcd.start()
    own_etcd.wait_until_ready()
    store(cluster.endpoint, records_of("job/4", phase="stopped"))
    until(lambda: phases().get("job/4") == "stopped")


def test_the_troubles_of_a_job_end_with_it(cluster, own_etcd):
    slow = (Straggler(node="a", seat=0, rank=0, round=1),)
    for job, phase in (("live", "running"), ("ended", "failed")):
        problem = ProviderProblem(problem="it is down").encode()
        records = records_of(job, phase=phase, is_stalled=True, stragglers=slow)
        store(
            cluster.endpoint, records, [Put(settings_for("", job).keys.provider_problem, problem)]
        )
    found = scrape(serve(cluster, "--rdzv-endpoint", cluster.endpoint)[1])
    for name in ("resilient_stalled", "resilient_stragglers", "resilient_provider_failing"):
        assert (found[name, "live"], found[name, "ended"]) == (1, 0)


def test_the_open_metrics_have_no_free_text_even_when_reading_fails(cluster, own_etcd):
    def keys(job):
        return settings_for("", job).keys

    cause = Fault(kind="crash", node="a", error="CANARY-error", detail="CANARY-traceback")
    exclusion = Exclusion(node="z", reason="CANARY-exclusion")
    problem = ProviderProblem(problem="CANARY-provider")
    store(
        cluster.endpoint,
        records_of("live", causes=[cause]),
        records_of("ended", causes=[cause], phase="failed"),
        [Put(keys("live").exclusion("z"), exclusion.encode())],
        [Put(keys("live").provider_problem, problem.encode())],
        [Put(keys("unreadable").job, b'{"CANARY-record": 1}')],
    )
    _, url = serve(cluster, "--rdzv-endpoint", cluster.endpoint)
    private = get(f"{url}state?job=live")
    for text in ("error", "traceback", "exclusion", "provider"):
        assert f"CANARY-{text}" in private
    assert '"phase": "unreadable"' in get(f"{url}jobs")

    public = get(f"{url}metrics", with_token=False)
    assert 'resilient_faults{cause="crash",job_id="live",node="a"} 1' in public
    assert "CANARY" not in public
    # A new label must be checked for free text before it is added here.
    labels = set(re.findall(r'(\w+)="', public))
    assert labels == {"job_id", "node", "phase", "state", "class", "cause"}

    own_etcd.kill()
    assert get(f"{url}metrics", with_token=False).splitlines() == [
        f"# HELP resilient_store_up {STORE_UP_HELP}",
        "# TYPE resilient_store_up gauge",
        "resilient_store_up 0.0",
    ]


ALWAYS = "1x90"
FOR_40_MINUTES = "1x39 stale"


def case(name, series, **firing):
    """Series have a sample a minute. `at_N` names all the alerts that fire after N minutes."""
    return pytest.param({"up": ALWAYS, "resilient_store_up": ALWAYS} | series, firing, id=name)


def phase(name, values=ALWAYS):
    return {f'resilient_phase{{phase="{name}"}}': values}


def troubles(values):
    """Every job's alert has its cause."""
    counter = values.replace("1x", "0+1x")
    return {
        **{key: values for name in ("failed", "waiting", "restarting") for key in phase(name)},
        **phase("running", values),
        **{f"resilient_{name}": values for name in ("stalled", "stragglers", "provider_failing")},
        "resilient_spares": values.replace("1x", "0x"),
        "resilient_restarts_total": counter,
        "resilient_failed_saves_total": counter,
    }


OF_JOBS = {rule["alert"] for rule in GROUP["rules"] if "job_id" in str(rule.get("annotations"))}
DEAD = {"up": "1x39 0x50", "resilient_store_up": FOR_40_MINUTES}
NONE = set()

CASES = [
    case("all is well", phase("running") | {"resilient_spares": ALWAYS}, at_60=NONE),
    case(
        "a job fails", phase("failed", "0x9 1x9 0x9"), at_11=NONE, at_15={"JobFailed"}, at_22=NONE
    ),
    case("it is stuck", phase("restarting"), at_9=NONE, at_11={"JobIsStuckRestarting"}),
    case("3 restarts", {"resilient_restarts_total": "0x9 1 2 3x70"}, at_20=NONE, at_62=NONE),
    case(
        "4 restarts",
        {"resilient_restarts_total": "0x9 1 2 4x70"},
        at_20={"RestartsAreFrequent"},
        at_80=NONE,
    ),
    case("a new run", {"resilient_restarts_total": "9x9 0x70"}, at_20=NONE),
    case(
        "the provider fails until the job ends",
        {"resilient_provider_failing": ALWAYS}
        | phase("running", "1x19 0x70")
        | phase("succeeded", "0x19 1x70"),
        at_10={"ProviderFails"},
        at_30=NONE,
    ),
    case(
        "the dashboard dies",
        troubles(FOR_40_MINUTES) | DEAD,
        at_39=OF_JOBS,
        at_41=OF_JOBS,
        at_85={*OF_JOBS, "DashboardIsDown"},
    ),
    case(
        "it is no longer scraped",
        troubles(FOR_40_MINUTES) | DEAD | {"up": FOR_40_MINUTES},
        at_85={*OF_JOBS, "DashboardIsDown"},
    ),
    case(
        "one of two dashboards dies",
        DEAD | {'resilient_store_up{instance="other"}': ALWAYS},
        at_45={"DashboardIsDown"},
    ),
    case(
        "etcd is lost, and then the dashboard",
        troubles(FOR_40_MINUTES) | {"resilient_store_up": "1x39 0x19 stale", "up": "1x59 0x30"},
        at_50={*OF_JOBS, "StoreUnreachable"},
        at_85={*OF_JOBS, "StoreUnreachable", "DashboardIsDown"},
    ),
    case(
        "it is back, and the job is forgotten",
        phase("failed", "1x9 stale")
        | {"up": "1x9 0x9 1x70", "resilient_store_up": "1x9 stale _x9 1x70"},
        at_15={"JobFailed", "DashboardIsDown"},
        at_22=NONE,
    ),
    case(
        "it dies in a restart",
        phase("restarting", "0x38 1 stale") | DEAD,
        at_85={"DashboardIsDown"},
    ),
]


def with_labels(series):
    name, _, rest = series.partition("{")
    labels = {"job": "resilient", "instance": "dashboard"}
    labels |= {} if name in ("up", "resilient_store_up") else {"job_id": "j"}
    labels |= dict(re.findall(r'(\w+)="(\w+)"', rest))
    return name + "{" + ",".join(f'{label}="{value}"' for label, value in labels.items()) + "}"


@pytest.mark.prometheus
@pytest.mark.parametrize(("series", "firing"), CASES)
def test_the_alerts_that_fire(tmp_path, series, firing):
    checks = [
        {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{when.removeprefix('at_')}m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
        }
        for when, names in firing.items()
    ]
    inputs = [{"series": with_labels(name), "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    file = tmp_path / "test.yaml"
    # As on a real server, the rules are not evaluated at the moments of the samples.
    tests = {"rule_files": [str(RULES)], "evaluation_interval": "45s", "tests": [test]}
    file.write_text(yaml.safe_dump(tests))
    promtool = shutil.which("promtool") or ROOT / ".tools" / "bin" / "promtool"
    done = subprocess.run([promtool, "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
