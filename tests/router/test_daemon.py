import os
import socket
import ssl
from functools import partial

import pytest
import trio
import trustme
from msgspec.structs import replace

from messages.config import ClientKey, ClusterSettings
from messages.supervision import StopChild
from messages.upgrade import Inheritance
from router.config.convert import ConfigError
from router.daemon import in_time, serve
from router.process import systemd
from router.upgrade import Predecessor
from tests.support.cluster import CONFIG, start_cluster
from tests.support.command import free_ports
from tests.support.store import Store, needs_redis
from tests.support.waiting import eventually


def issue_certificate(folder):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    return trust


async def get_over_tls(url, path, trust):
    port = int(url.removeprefix("https://127.0.0.1:"))
    stream = await trio.open_ssl_over_tcp_stream(
        "127.0.0.1", port, ssl_context=trust, https_compatible=True
    )
    async with stream:
        await stream.send_all(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        return int((await stream.receive_some()).split()[1])


async def test_both_ports_serve_tls_and_a_reload_renews_the_certificate(nursery, tmp_path):
    trust = issue_certificate(tmp_path)
    paths = {"tls_cert_path": f"{tmp_path}/cert.pem", "tls_key_path": f"{tmp_path}/key.pem"}
    config = replace(CONFIG, **paths)
    daemon = await nursery.start(serve, config)

    async def statuses(trust):
        targets = ((daemon.url, "/health"), (daemon.admin_url, "/workers"))
        return [await get_over_tls(url, path, trust) for url, path in targets]

    assert await statuses(trust) == [200, 200]
    (tmp_path / "key.pem").write_text("half written")
    with pytest.raises(ConfigError, match="tls_cert_path"):
        await daemon.reload(config)
    assert await statuses(trust) == [200, 200]
    trust = issue_certificate(tmp_path)
    await daemon.reload(config)
    assert await statuses(trust) == [200, 200]


async def test_a_reload_keeps_the_settings_that_need_a_restart(nursery):
    daemon = await nursery.start(serve, CONFIG)
    await daemon.reload(replace(CONFIG, port=1, queue_size=7))
    assert daemon.core.config.value == replace(CONFIG, queue_size=7)


@pytest.mark.parametrize("actor", ["registry", "selector"])
async def test_the_watchdog_starves_while_an_actor_hangs(nursery, monkeypatch, actor):
    fed, verdicts = [], []
    monkeypatch.setenv("WATCHDOG_USEC", "200000")
    monkeypatch.setattr(systemd, "notify", fed.append)
    daemon = (await start_cluster(nursery)).daemon

    async def is_alive(timeout):
        verdicts.append(await daemon.actors_answer(timeout))
        return verdicts[-1]

    nursery.start_soon(partial(systemd.feed_watchdog, is_alive))
    await eventually(lambda: "WATCHDOG=1" in fed)
    daemon.core.supervisor.deliver(StopChild(actor))
    await eventually(lambda: verdicts[-3:] == [False] * 3)
    assert len(fed) == sum(verdicts)


async def test_a_restart_does_not_open_a_deployed_gateway(tmp_path):
    by_hand = replace(CONFIG, admin_port=free_ports(1)[0])
    deployed = replace(CONFIG, state_dir=str(tmp_path))

    async def start(config, **settings):
        async with trio.open_nursery() as nursery:
            await nursery.start(serve, replace(config, **settings))
            nursery.cancel_scope.cancel()

    await start(by_hand, api_key="k")
    await start(by_hand)
    await start(deployed, api_key="k")
    with pytest.RaisesGroup(pytest.RaisesExc(ConfigError, match="remove the last key")):
        await start(deployed)
    await start(deployed, allow_anonymous=True)
    await start(deployed)


@pytest.mark.parametrize("api_key", [None, "k"])
async def test_a_daemon_that_does_not_say_whether_it_has_keys_is_asked(nursery, api_key):
    daemon = await nursery.start(serve, replace(CONFIG, api_key=api_key))
    link = socket.socket().detach()
    silent = Predecessor(Inheritance(link=link, sockets={}, socket_activated=False, was_ready=True))
    assert await silent.has_keys(daemon.url, CONFIG) == bool(api_key)
    assert await silent.has_keys(f"http://127.0.0.1:{free_ports(1)[0]}", CONFIG)


async def test_a_file_that_hangs_fails_the_reload(monkeypatch, tmp_path):
    monkeypatch.setattr("router.daemon._FILE_SECS", 0.05)
    os.mkfifo(pipe := tmp_path / "key")
    with pytest.raises(ConfigError, match="not read or written within"):
        await in_time(pipe.read_text)
    pipe.write_text("lets the thread go")


async def test_a_state_folder_that_hangs_fails_the_reload(nursery, monkeypatch, tmp_path):
    config = replace(CONFIG, state_dir=str(tmp_path))
    daemon = await nursery.start(serve, config)
    monkeypatch.setattr("router.daemon._FILE_SECS", 0.5)
    os.mkfifo(pipe := tmp_path / "admin.token")
    with pytest.raises(ConfigError, match="not read or written within"):
        await daemon.reload(replace(config, api_key="k"))
    pipe.write_text("lets the thread go")
    assert not (daemon.core.config.value.keys or daemon.lifecycle.admin_token.made)


async def test_a_worker_that_returns_still_has_its_responses(nursery):
    keys = tuple(ClientKey(name=name, key=name) for name in "ab")
    cluster = await start_cluster(nursery, "none", "none", client_keys=keys)
    cluster.client.headers["x-api-key"] = "a"
    made = await cluster.client.post("/v1/responses", {"input": "a", "max_output_tokens": 2})
    await cluster.admin.request("DELETE", f"/workers?url={made.worker}")
    await cluster.admin.post("/workers", {"url": made.worker})
    await cluster.settled()
    found = await cluster.client.get(f"/v1/responses/{made.json['id']}")
    assert (found.status, found.worker) == (200, made.worker)


@needs_redis
async def test_a_reload_gives_the_store_a_new_password(nursery):
    with Store() as store:
        store.cli("CONFIG", "SET", "requirepass", "new")
        settings = ClusterSettings(url=store.url, password="old")
        daemon = await nursery.start(serve, replace(CONFIG, cluster=settings))
        await eventually(lambda: daemon.core.cluster.value.state == "down")
        await daemon.reload(replace(CONFIG, cluster=replace(settings, password="new")))
        await eventually(lambda: daemon.core.cluster.value.state == "live")
        assert not daemon.lifecycle.awaiting_restart


async def test_responses_that_are_not_stored_push_out_no_owner(nursery):
    cluster = await start_cluster(nursery, "none", max_sessions=2)
    body = {"input": "a", "max_output_tokens": 2}
    made = await cluster.client.post("/v1/responses", body)
    for _ in range(3):
        assert (await cluster.client.post("/v1/responses", body | {"store": False})).status == 200
    assert (await cluster.client.get(f"/v1/responses/{made.json['id']}")).status == 200
