"""The file and DNS sources, and the rules for `[[discovery]]`."""

import json
import os
import socket

import pytest
import trio

from messages.config import DiscoverySettings, KubernetesPods, WorkerSpec
from router.discovery import Discovery, list_once, source
from tests.router.config.files import load, refusal

A = WorkerSpec(url="http://a:8000")


async def listing(**settings):
    sources = Discovery().sources_for([DiscoverySettings(**settings)])
    await list_once(sources)
    return sources[0].latest.value


async def test_an_entry_goes_over_the_settings_beside_its_source(tmp_path):
    entries = ["http://[::1]:81/v1", {"url": "http://B", "labels": {"zone": "b"}, "ranks": 2}]
    (path := tmp_path / "workers.json").write_text(json.dumps(entries))
    shared = {"kv_events": "ws://{host}:5600", "labels": {"zone": "a", "at": "{host} {port}"}}
    found = await listing(file=str(path), ranks=4, **shared)
    assert [(w.url, w.kv_events, w.labels, w.ranks) for w in found.workers] == [
        ("http://[::1]:81", "ws://[::1]:5600", {"zone": "a", "at": "::1 81"}, 4),
        ("http://b", "ws://b:5600", {"zone": "b", "at": "b 80"}, 2),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "f").write_text('[\r\n{"url": "http://a:8000"}\r\n]\r\n', encoding)
    assert (await listing(file=str(path))).workers == (A,)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("fifo", "not a regular file"),
        ("", "empty"),
        ('[{"url": "http://a"}, {"ur', "half-written"),
        ('{"url": "http://a"}', "must be a list"),
        ("[5]", "[0]: must be a table"),
        ('[{"url": "a:8000"}]', "[0].url: must start with"),
        ('[{"url": "http://a", "lables": {}}]', "the nearest known one is labels"),
        ('["http://a", {"url": "http://a/", "ranks": 2}]', "listed twice"),
        ('["http://a", "http://b", "http://c"]', "over 2 workers"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
async def test_a_bad_file_is_a_finding_that_names_the_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(source, "MOST_WORKERS", 2)
    path = tmp_path / "workers.json"
    if content == "fifo":
        os.mkfifo(path)
    elif content is not None:
        path.write_text(content)
    found = await listing(file=str(path))
    assert (found.state, found.workers) == ("failing", ())
    assert cause in found.finding.detail


class Resolver(trio.abc.HostnameResolver):
    addresses = ()

    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        assert host == b"engines.internal"
        if self.addresses is None:
            await trio.sleep_forever()
        if not self.addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        families = {False: socket.AF_INET, True: socket.AF_INET6}
        return [(families[":" in each], type, 0, "", (each, 0)) for each in self.addresses]

    async def getnameinfo(self, sockaddr, flags):
        raise AssertionError


async def test_dns_follows_the_addresses_and_a_failure_keeps_them(nursery, mock_clock):
    trio.socket.set_custom_hostname_resolver(resolver := Resolver())
    mock_clock.rate = 200
    table = DiscoverySettings(dns="http://engines.internal:8000/a", kv_events="ws://{host}:5600")
    [seam] = Discovery().sources_for([table])

    async def after(addresses):
        resolver.addresses = addresses
        with seam.latest.changes() as changes:
            await changes.receive()
        return seam.state, [(each.url, each.kv_events) for each in seam.latest.value.workers]

    nursery.start_soon(seam.run)
    both = [(f"http://127.0.0.{n}:8000/a", f"ws://127.0.0.{n}:5600") for n in (1, 2)]
    assert await after(["127.0.0.2", "::1", "127.0.0.1", "127.0.0.2"]) == ("live", both)
    assert await after([]) == ("failing", both)
    assert await after(None) == ("failing", both)
    assert "did not answer" in seam.latest.value.finding.detail
    assert await after(["::1"]) == ("live", [("http://[::1]:8000/a", "ws://[::1]:5600")])


async def test_kubernetes_outside_a_pod_asks_for_a_server(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    found = await listing(kubernetes=KubernetesPods(selector="app=vllm", port=8000))
    assert "not in a pod, so set server" in found.finding.detail


def test_the_three_kinds_load(tmp_path):
    config = load(
        tmp_path,
        '[[discovery]]\nfile = "/run/workers.json"\n'
        '[[discovery]]\ndns = "http://Engines.internal:8000/v1"\nkv_events = "ws://{host}:5600"\n'
        '[[discovery]]\nkubernetes = { namespace = "llm", selector = "app=vllm", port = 8000 }\n',
    )
    assert [each.place for each in Discovery().sources_for(config.discovery)] == [
        "/run/workers.json",
        "http://engines.internal:8000",
        "pods app=vllm in llm",
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("ranks = 2", "discovery[0]: needs exactly one of file, dns, kubernetes"),
        ('file = "f"\ndns = "http://a"', "needs exactly one"),
        ('dns = "engines:8000"', "discovery[0].dns: must start with"),
        ('file = "f"\nurl = "http://a"', "only for kubernetes"),
        ('file = "f"\nkv_events = "ws://{hots}:1"', "discovery[0].kv_events: needs the name"),
        ('file = "f"\npolicy = "fastest"', "belongs above"),
        ('kubernetes = { selector = "a" }', "discovery[0].kubernetes.port: is required"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, table, message):
    assert message in refusal(tmp_path, f"[[discovery]]\n{table}")
