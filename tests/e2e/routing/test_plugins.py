"""The manual's example, and plugins that misbehave, each found through a real entry point."""

import os
import re
import shlex
import sys
import tomllib
from functools import cache

import pytest

from actors.selector import catalogue, check_policies
from messages.config import Config
from tests.support.client import Client, document
from tests.support.cluster import start_cluster, start_worker
from tests.support.command import free_ports, running, warmroute
from tests.support.paths import ROOT
from tests.support.plugins import install
from tests.support.waiting import eventually

MANUAL = (ROOT / "docs" / "plugins.md").read_text()

FAULTY = """
import numpy as np
from msgspec.structs import replace
from actors.selector.policy import *

def policy(kind, method, function):
    part = type("Faulty", (kind,), {method: staticmethod(function)})()
    slot = {Filter: {"filters": (part,)}, Scorer: {"scorers": (part,)}}.get(kind, {"picker": part})
    return PolicyType(Settings, lambda settings: Policy(**slot))

raises = policy(Scorer, "score", lambda request, seen: 1 / 0)
not_finite = policy(Scorer, "score", lambda request, seen: {"x": np.full(len(seen), np.nan)})
wrong_shape = policy(Scorer, "score", lambda request, seen: {"x": np.zeros(9)})
undeclared = policy(Scorer, "score", lambda request, seen: {"x": seen.running})
not_a_mask = policy(Filter, "keep", lambda request, seen: None)
out_of_range = policy(Picker, "pick", lambda request, seen, cost: -1)
not_an_index = policy(Picker, "pick", lambda request, seen, cost: "first")
fails_on_release = policy(Cheapest, "released", lambda attempt: 1 / 0)

crashes = lambda request: 1 / 0
returns_nothing = lambda request: None
invents_a_class = lambda request: replace(request, queue_class="gold")
bad_priority = lambda request: replace(request, priority_jump=float("nan"))
"""
POLICIES = re.findall(r"^(\w+) = policy", FAULTY, re.M)
CLASSIFIERS = re.findall(r"^(\w+) = lambda", FAULTY, re.M)


def from_manual(language):
    return re.search(rf"```{language}\n(.*?)```", MANUAL, re.S)[1]


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    policies = {name: f"faulty:{name}" for name in POLICIES}
    policies |= {"absent": "no_such_module:POLICY", "not_a_policy": "faulty:crashes"}
    classifiers = {name: f"faulty:{name}" for name in CLASSIFIERS}
    groups = {"warmroute.policies": policies, "warmroute.classifiers": classifiers}
    install(tmp_path, "faulty", FAULTY, groups)
    monkeypatch.syspath_prepend(tmp_path)
    catalogue._installed.cache_clear()
    yield
    catalogue._installed.cache_clear()
    sys.modules.pop("faulty", None)


async def test_the_manuals_example(nursery, tmp_path):
    project = tomllib.loads(from_manual("toml"))["project"]
    install(tmp_path, project["name"], from_manual("python"), project["entry-points"])
    large, small = [await start_worker(nursery, "none") for _ in range(2)]
    port, admin_port = free_ports(2)
    (tmp_path / "warmroute.toml").write_text(
        f"port = {port}\nadmin_port = {admin_port}\nmin_initial_workers = 2\n"
        f'[[workers]]\nurl = "{large.url}"\nlabels = {{ price = "50" }}\n'
        f'[[workers]]\nurl = "{small.url}"\nlabels = {{ small = "yes" }}\n'
    )
    command = warmroute(*shlex.split(from_manual("sh").splitlines()[-1])[1:])
    paths = [str(tmp_path), str(ROOT)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    client = Client(nursery, f"http://127.0.0.1:{port}")
    async with running(command, cwd=tmp_path, env=environment) as program:
        await program.ready(client)
        workers = [(await client.chat(document(n, n))).worker for n in (200, 800, 1500)]
        assert workers == [small.url, small.url, large.url]
        huge = await client.post("/v1/chat/completions", client.chat_body("word " * 50_000))
        assert (huge.status, huge.json["error"]["code"]) == (400, "request_rejected")
        assert "50,000 tokens" in huge.json["error"]["message"]
        assert "plugin failed" not in program.output


@pytest.mark.parametrize(
    ("setting", "name"),
    [("policy", name) for name in POLICIES] + [("classifier", name) for name in CLASSIFIERS],
)
async def test_a_faulty_plugin_is_counted_and_requests_go_by_load(nursery, faulty, setting, name):
    cluster = await start_cluster(nursery, "none", "none", **{setting: name})
    replies = [await cluster.client.chat(document("a", 500)) for _ in range(2)]
    assert replies[0].worker != replies[1].worker

    async def is_counted():
        metrics = (await cluster.admin.get("/metrics")).body.decode()
        return f'warmroute_plugin_failures_total{{plugin="{name}"}} 2' in metrics

    await eventually(is_counted)
    assert (await cluster.actors())["selector"].restarts == 0


async def test_the_manuals_classifier_sees_the_fleet(nursery, tmp_path, monkeypatch):
    (source,) = [x for x in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if "fits_a_cache" in x]
    install(tmp_path, "fits", source, {"warmroute.classifiers": {"fits": "fits:fits_a_cache"}})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(catalogue, "_installed", cache(catalogue._installed.__wrapped__))
    cluster = await start_cluster(nursery, "none", "none", classifier="fits")
    await cluster.client.chat(document("a", 2000))
    for worker_id, capacity in ((1, 512), (2, 1024)):
        patch = {"kv_capacity_tokens": capacity}
        await cluster.admin.request("PATCH", f"/workers/{worker_id}", patch)
    body = cluster.client.chat_body(document("a", 2000))
    refused = await cluster.client.post("/v1/chat/completions", body)
    assert refused.status == 400
    assert refused.json["error"]["message"] == "The largest cache holds 1024 tokens."


def test_a_plugin_that_cannot_load_matters_only_where_it_is_used(faulty):
    check_policies(Config())
    with pytest.raises(ValueError, match="'absent' failed to load"):
        check_policies(Config(policy="absent"))
    with pytest.raises(ValueError, match="is not a PolicyType"):
        check_policies(Config(decode_policy="not_a_policy"))
    with pytest.raises(ValueError, match="no classifier named 'crash'; did you mean 'crashes'"):
        check_policies(Config(classifier="crash"))
