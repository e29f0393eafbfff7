from dataclasses import replace

import pytest

from actors.findings import Cause
from messages.cluster import ClusterStatus, ReplicaStatus
from messages.config import Config
from messages.discovery import SourceStatus
from messages.findings import Finding
from messages.load import CachePressure, WaitingRequest
from messages.processes import GatewayReport
from router.admin.api import Lifecycle
from router.admin.dashboard.findings import findings, verdict
from tests.router.admin.dashboard.surveys import crash, standing, survey

WELL = standing(1)
FEED_DOWN = standing(2, degraded=Finding("feed_down", "It is down.", "Start the bridge."))


def clustered(other="live", lag=0.0, lately=None, **fields):
    replica = ReplicaStatus(
        name="b", is_self=False, state=other, lag_secs=lag, heard_secs_ago=0, in_flight=0
    )
    fields = {"name": "a", "store": "redis://s", "state": "live", "replicas": (replica,), **fields}
    return survey(WELL, cluster=ClusterStatus(**fields), lately=lately or {})


def pressed(held=0, waited=0.0, others=0, tokens=900, capacity=1000, **config):
    pressure = CachePressure(
        capacity_tokens=capacity, working_set_tokens=tokens, held_requests=held, workers_needed=2
    )
    first = WaitingRequest(
        request_id="r",
        model="m",
        session=None,
        prompt_tokens=1,
        waited_secs=waited,
        reason="cache_pressure",
        eviction_harm=1,
    )
    found = survey(WELL, queued=held + others, pressure={"m": pressure}, waiting=[first][:held])
    return replace(found, config=Config(**config))


CASES = {
    "": [
        survey(WELL),
        survey(WELL, crashes=[crash("selector", ago=61), crash("registry", "operator")]),
        survey(WELL, crashes=[crash("subscriber:1", "refused"), crash("cluster", "slow")] * 5),
        survey(WELL, queued=3, lately={"errors": 1, "requests": 1000, "shed:m": 0}),
        survey(WELL, gateway=GatewayReport(tokenizers={"m": "loaded"})),
        pressed(),
        pressed(held=1, waited=0.5),
        pressed(tokens=500, cache_wait_secs=0),
        pressed(capacity=0, cache_wait_secs=0),
    ],
    "warning cache_pressure": [pressed(held=600, waited=30, others=3)],
    "warning long_queue, warning cache_pressure": [pressed(held=1, waited=30, others=600)],
    "info holding_off": [pressed(cache_wait_secs=0)],
    "warning changing_head": [
        survey(WELL, gateway=GatewayReport(changing_heads={"other": "Move it."}))
    ],
    "error no_workers": [survey()],
    "error no_answer": [survey(WELL, selector=None)],
    "error none_available, warning unhealthy": [
        survey(standing(1, health="unhealthy")),
        survey(WELL, standing(2, model="other", breaker="open")),
    ],
    "error none_available, info draining": [survey(standing(1, draining=True))],
    "warning unreachable": [survey(WELL, standing(2, health="pending", last_error="refused"))],
    "warning pending": [survey(WELL, standing(2, health="pending"))],
    "warning asleep": [survey(WELL, standing(2, health="asleep"))],
    "info draining": [survey(WELL, standing(2, health="asleep", draining=True))],
    "error not_ready": [survey(WELL, unready_reason="Tokenizers are still loading.")],
    "error shutting_down": [survey(WELL, lifecycle=Lifecycle(stopping=True))],
    "warning reload_failed": [survey(WELL, lifecycle=Lifecycle(reload_error="x: unknown"))],
    "warning upgrade_failed": [survey(WELL, lifecycle=Lifecycle(upgrade_error="it exited"))],
    "info restart_needed": [survey(WELL, lifecycle=Lifecycle(awaiting_restart=("port",)))],
    "warning unauthorised": [survey(WELL, standing(2, rejects_with="401"))],
    "error unauthorised": [survey(WELL, standing(2, model="other", rejects_with="403"))],
    "warning rejecting": [survey(WELL, standing(2, rejects_with="503"))],
    "warning hits_missing": [survey(standing(1, hits="missing"))],
    "info hits_unreported": [survey(standing(1, hits="unreported"))],
    "info no_feed": [survey(standing(1, feed=False))],
    "warning feed_down": [
        survey(FEED_DOWN, crashes=[crash("subscriber:2", "refused")] * 5),
        survey(FEED_DOWN, crashes=[crash("subscriber:2", "drill", ago=70)]),
    ],
    "warning feed_down, warning crash": [
        survey(FEED_DOWN, crashes=[crash("subscriber:2"), crash("subscriber:2", "refused")])
    ],
    "info drill": [survey(FEED_DOWN, crashes=[crash("subscriber:2", "drill")] * 5)],
    "warning crash": [
        survey(WELL, crashes=[crash("selector")]),
        survey(WELL, crashes=[crash("selector", ago=30)] * 3),
        survey(WELL, crashes=[crash("gateway_process:1", "killed")]),
    ],
    "warning crash_loop": [survey(WELL, crashes=[crash("load_tracker:1")] * 3)],
    "error crash_loop": [survey(WELL, crashes=[crash("selector")] * 3)],
    "warning errors": [
        survey(WELL, lately={"errors": 2, "requests": 100}),
        survey(WELL, lately={"errors": 90, "throttled": 90, "requests": 100}, still_failing=True),
        survey(WELL, lately={"errors": 50, "requests": 100}),
    ],
    "error errors": [survey(WELL, lately={"errors": 50, "requests": 100}, still_failing=True)],
    "warning long_queue": [
        survey(WELL, queued=600),
        survey(WELL, queued=2, lately={"queued_secs": 30, "decisions": 10}),
    ],
    "warning tokenizer": [
        survey(WELL, gateway=GatewayReport(tokenizers={"m": "failed: no such folder"}))
    ],
    "warning index_shedding": [survey(WELL, lately={"shed:m": 10})],
    "warning plugin": [survey(WELL, lately={"plugin:mine": 1})],
    "warning store_down": [clustered("silent", state="down"), clustered(state="connecting")],
    "warning replica_silent": [clustered("silent", lag=1)],
    "warning replica_lagging": [clustered(lag=1)],
    "warning replica_key_mismatch": [clustered("key_mismatch", lately={"cluster_skipped": 9})],
    "warning replica_version_mismatch": [clustered("version_mismatch")],
    "warning store_garbage": [
        clustered(unreadable_workers=1),
        clustered(lately={"cluster_skipped": 1}),
    ],
    "warning unshared_workers": [clustered(unshared_workers=1)],
    "warning access_log": [
        survey(WELL, gateway=GatewayReport(access_log_problem="No space left on device"))
    ],
    "warning state_file": [survey(WELL, state_problem="it was set aside")],
}


@pytest.mark.parametrize("expected", CASES)
def test_each_condition_has_its_finding(expected):
    for case in CASES[expected]:
        found = findings(case)
        assert ", ".join(f"{each.level} {each.cause}" for each in found) == expected
        assert all(each.remedy for each in found if each.level != "info")
        is_well = all(each.level == "info" for each in found)
        assert verdict(case).status == "ok" or not is_well
        assert is_well or verdict(case).headline != "All is well"


@pytest.mark.parametrize(
    ("case", "status"),
    [
        ("warning errors", "ok"),
        ("warning crash", "ok"),
        ("warning cache_pressure", "ok"),
        ("error errors", "impaired"),
        ("warning crash_loop", "impaired"),
        ("warning asleep", "impaired"),
        ("warning pending", "impaired"),
        ("warning reload_failed", "impaired"),
        ("error not_ready", "down"),
        ("error shutting_down", "down"),
        ("error no_workers", "down"),
    ],
)
def test_the_status_says_whether_something_is_broken_now(case, status):
    assert {verdict(each).status for each in CASES[case]} == {status}


def test_workers_with_one_cause_share_a_finding():
    degraded = Finding("feed_silent", "No events.", "Add the flag.")
    [finding] = findings(survey(*(standing(n, degraded=degraded) for n in range(1, 4001))))
    assert finding.title == "4,000 workers are degraded: feed silent"
    assert finding.detail == "http://gpu1 (and 3,999 more): No events."
    assert (finding.remedy, finding.subject) == ("Add the flag.", "feed_silent")


def test_a_failing_source_and_an_unwritten_state_file_are_shown():
    finding = Cause.source_dns("the name does not resolve", title="A source of workers is failing")
    source = SourceStatus(
        name="source:1", origin="dns", place="http://a", state="failing", workers=0, finding=finding
    )
    found = findings(survey(sources=[source], state_write_error="No space left on device"))
    assert [each.cause for each in found] == ["no_workers", "state_unwritten", "source_dns"]
