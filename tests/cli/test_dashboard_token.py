"""The dashboard shows job data only to a request that has its token."""

import urllib.error

import pytest

from rendezvous.records.faults import Fault
from tests.support.dashboard import get, records_of, serve, store, token_of


def refusal(url, **headers):
    with pytest.raises(urllib.error.HTTPError) as caught:
        get(url, with_token=False, headers=headers)
    with caught.value as answer:
        return answer.code, answer.headers, answer.read().decode()


def test_only_the_printed_token_opens_the_routes_with_job_data(cluster):
    job = cluster.job_id
    store(cluster.endpoint, records_of(job, causes=[Fault(kind="crash", detail="CANARY")]))
    server, url = serve(cluster, *cluster.job_flags)
    token = token_of(url)

    wrong_parameters = ("", token[:-1], token + "0", "%C3%A9", "%FF%00", "%ED%A0%80")
    wrong_headers = ("Bearer", f"Bearer {token[:-1]}", "Bearer \xe9\xff", f"Basic {token}", token)
    for path in ("", "index.html", "jobs", "state", "run"):
        route = f"{url}{path}?job={job}&run=1"
        for code, headers, body in (
            refusal(route),
            refusal(route, Cookie=f"token={token}"),
            *(refusal(f"{route}&token={wrong}") for wrong in wrong_parameters),
            *(refusal(route, Authorization=wrong) for wrong in wrong_headers),
        ):
            assert (code, headers["WWW-Authenticate"]) == (401, "Bearer")
            assert "that `resilient dashboard` printed" in body
            assert job not in body and token not in body
        assert job in get(f"{route}&token={token}", with_token=False)
        for scheme in ("Bearer", "bearer"):
            assert job in get(route, headers={"Authorization": f"{scheme} {token}"})

    assert "CANARY" in get(f"{url}state")
    assert refusal(f"{url}state?token={token}", Host="rebound.example")[0] == 403
    assert server.output == f"serving {url}?token={token}\n"
