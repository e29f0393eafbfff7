"""The alert rules, the Grafana dashboard and the manual name only what /metrics has."""

import json
import re
from importlib.metadata import version

import pytest
import yaml

from messages.cluster import ClusterStatus
from router.admin.metrics import Scrape, cluster_families
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.faults import CHAT, cause, families
from tests.support.paths import ROOT
from tests.support.sim.engine import Fault
from tests.support.waiting import eventually

SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_count", "_sum"]}


def expressions():
    groups = yaml.safe_load((ROOT / "deploy/prometheus-alerts.yml").read_text())["groups"]
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    return [
        *(rule["expr"] for group in groups for rule in group["rules"]),
        *(target["expr"] for panel in dashboard["panels"] for target in panel["targets"]),
        *(variable["query"] for variable in dashboard["templating"]["list"]),
    ]


@pytest.fixture
async def scraped(nursery):
    """After enough has gone wrong for the families to have their labels."""
    cluster = await start_cluster(nursery, "bridge")
    [worker] = cluster.workers
    await cluster.client.chat(document("a"))
    worker.engine.faults.extend([Fault(status=503), Fault(cut_after_tokens=1)])
    await cluster.client.post(CHAT, cluster.client.chat_body("Hello", max_tokens=100))
    await worker.bridge.stop()
    await eventually(lambda: cause(cluster, worker))
    return [family for family in await families(cluster) if not family.name.endswith("_created")]


def labels_of(family):
    return {label for sample in family.samples for label in sample.labels}


async def test_rules_and_panels_name_real_metrics_and_labels(scraped):
    status = ClusterStatus(name="a", store="redis://a", state="live")
    scraped += Scrape(list(cluster_families(status))).collect()
    known = {f.name + end: labels_of(f) for f in scraped for end in SUFFIXES[f.type]}
    named = set()
    for expression in expressions():
        names = re.findall(r"warmroute_\w+", expression)
        assert set(names) <= known.keys(), expression
        labels = set(re.findall(r"(\w+)(?:=~?|![=~])\"", expression))
        labels |= set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression))))
        for name in names:
            assert labels <= known[name] | {"instance"}, expression
        named.update(names)
    assert len(named) > 20


async def test_the_manual_lists_every_metric(scraped):
    row = r"^\| `(\w+)` \| (counter|gauge|histogram) \|(.*?)\|"
    rows = re.findall(row, (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    listed = {f"warmroute_{name}": (kind, labels) for name, kind, labels in rows}
    real = {f.name + ("_total" if f.type == "counter" else ""): f for f in scraped}
    assert listed.keys() == real.keys()
    for name, (kind, labels) in listed.items():
        assert kind == real[name].type, name
        if real[name].samples:
            assert set(re.findall(r"\w+", labels)) == labels_of(real[name]) - {"le"}, name


async def test_the_version_and_failed_reloads_and_upgrades_are_shown(nursery):
    cluster = await start_cluster(nursery, "none")
    for error in (None, "a reason"):
        cluster.daemon.lifecycle.reload_error = cluster.daemon.lifecycle.upgrade_error = error
        lines = (await cluster.admin.get("/metrics")).body.decode().splitlines()
        for name in ("reload", "upgrade"):
            assert f"warmroute_{name}_failed {float(bool(error))}" in lines
    assert f'warmroute_build_info{{version="{version("warmroute")}"}} 1.0' in lines
