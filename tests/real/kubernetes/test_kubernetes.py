"""Discovery and the manifests, against a real API server: `make test-kubernetes`."""

from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
import trio
from msgspec.structs import replace

from actors.runtime.snapshots import Published
from messages.config import DiscoverySettings, KubernetesPods
from messages.discovery import Listing
from router.discovery import pods
from tests.e2e.moves.draining import FAST, LONG, SLOW, begun
from tests.real.kubernetes.server import ApiServer, Namespace, manifests
from tests.router.config.files import load
from tests.support.cluster import Cluster, start_worker
from tests.support.faults import holding
from tests.support.replicas import listed
from tests.support.streams import CHAT, heard
from tests.support.waiting import eventually

pytestmark = [pytest.mark.opt_in("WARMROUTE_TEST_KUBERNETES"), pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    started = ApiServer(tmp_path_factory.mktemp("kubernetes"))
    try:
        started.start()
        yield started
    finally:
        started.close()


@pytest.fixture
def namespace(server):
    return Namespace(server)


def manifest(kind, name):
    return next(m for m in manifests() if (m["kind"], m["metadata"]["name"]) == (kind, name))


async def outside(nursery, namespace, folder, port, account="warmroute", **settings):
    """A router that is not in a pod, with the manifests' own service account."""
    (folder / "token").write_text(namespace.token(account) + "\n")
    wanted = KubernetesPods(
        namespace=namespace.name,
        selector="app=vllm,tier notin (batch)",
        port=port,
        server=namespace.server.url,
        token_path=str(folder / "token"),
        ca_cert_path=str(namespace.server.ca_path),
    )
    cluster = Cluster(nursery, [], discovery=(DiscoverySettings(kubernetes=wanted, **settings),))
    await cluster.start_router()
    return cluster


async def source(cluster, state):
    async def check():
        [found] = (await cluster.admin.get("/discovery")).json["sources"]
        assert found["state"] == state, found
        return found

    return await eventually(check)


def test_the_manifests_are_valid_and_the_routers_pod_is_restricted(server, namespace):
    misspelt = manifest("Service", "warmroute") | {"metadata": {"name": "x", "lables": {}}}
    assert server.request("POST", namespace.path_for(misspelt), misspelt)[0] == 400
    for name, level in (("vllm", "baseline"), ("warmroute", "restricted")):
        labels = {"pod-security.kubernetes.io/warn": level}
        server.call("PATCH", namespace.path, {"metadata": {"labels": labels}})
        spec = manifest("Deployment", name)["spec"]["template"]["spec"]
        server.call("POST", f"{namespace.path}/pods", {"metadata": {"name": name}, "spec": spec})


def test_the_role_allows_only_listing_and_watching_its_own_pods(server, namespace):
    namespace.add_pod("a")
    token, own = namespace.token(), namespace.path
    assert server.request("GET", f"{own}/pods", token=token)[0] == 200
    for method, path in [
        ("GET", f"{own}/secrets"),
        ("GET", f"{own}/pods/a/log"),
        ("DELETE", f"{own}/pods/a"),
        ("GET", "/api/v1/namespaces/default/pods"),
    ]:
        assert server.request(method, path, token=token)[0] == 403


async def test_a_pods_life_under_the_manifests_configuration(
    nursery, namespace, tmp_path, monkeypatch
):
    (tmp_path / "token").write_text(namespace.token())
    (tmp_path / "namespace").write_text(namespace.name)
    (tmp_path / "ca.crt").write_bytes(namespace.server.ca_path.read_bytes())
    monkeypatch.setattr(pods, "SERVICE_ACCOUNT", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(namespace.server.port))
    worker = await start_worker(nursery, "bridge")
    text = manifest("ConfigMap", "warmroute")["data"]["warmroute.toml"]
    text = text.replace("8000", str(urlsplit(worker.url).port))
    text = text.replace("5600", str(urlsplit(worker.spec.kv_events).port))
    [router] = manifest("Deployment", "warmroute")["spec"]["template"]["spec"]["containers"]
    config = load(tmp_path, text, **{each["name"]: each["name"] for each in router["env"]})
    cluster = Cluster(nursery, [worker], workers=(), discovery=config.discovery)
    await cluster.start_router()

    namespace.add_pod("unscheduled")
    namespace.add_pod("other", "127.0.0.2", app="web")
    namespace.add_pod("loading", "127.0.0.3", ready=False)
    namespace.add_pod("a", "127.0.0.1", version="v2")
    await listed(cluster.admin, "labels", {worker.url: {"app": "vllm", "version": "v2"}})
    await cluster.settled()  # with a live feed
    relabelled = {"metadata": {"labels": {"version": None}}}
    namespace.server.call("PATCH", f"{namespace.path}/pods/a", relabelled)
    await listed(cluster.admin, "labels", {worker.url: {"app": "vllm"}})
    for ready in (False, True):
        namespace.set_status("a", ready)
        assert await listed(cluster.admin, "draining", {worker.url: not ready}) == {worker.url: 1}

    async with holding(cluster) as send:
        await send(["It outlives its pod."])
        namespace.delete_pod("a", grace_secs=300)
        await listed(cluster.admin, "status", {worker.url: "draining"})
        namespace.delete_pod("a")
        await listed(cluster.admin, "status", {})


async def test_a_terminating_pods_stream_moves_before_its_sigterm(nursery, namespace, tmp_path):
    first, second = [await start_worker(nursery, "none", **each) for each in (SLOW, FAST)]
    spec = manifest("Deployment", "vllm")["spec"]["template"]["spec"] | {"nodeName": "node"}
    pod = {"metadata": {"name": "a", "labels": {"app": "vllm"}}, "spec": spec}
    namespace.server.call("POST", f"{namespace.path}/pods", pod)
    namespace.set_status("a", True, phase="Running", podIP="127.0.0.1")
    cluster = await outside(nursery, namespace, tmp_path, urlsplit(first.url).port)
    await cluster.settled([first])
    async with AsyncExitStack() as stack:
        reply = await begun(stack, cluster, CHAT, LONG)
        await cluster.admin.post("/workers", {"url": second.url})
        namespace.delete_pod("a", grace_secs=20)
        deleted_at = trio.current_time()
        await eventually(lambda: second.engine.received)
        assert 3 < trio.current_time() - deleted_at < 15
        assert heard(CHAT, (await reply.read()).events).text == " sim" * LONG


async def test_pages_ipv6_finished_pods_and_many_labels(nursery, namespace, tmp_path, monkeypatch):
    monkeypatch.setattr(pods, "_PAGE_PODS", 2)
    port = urlsplit((await start_worker(nursery, "none")).url).port
    namespace.add_pod("a", "127.0.0.1", **{f"label-{n}": "x" for n in range(100)})
    namespace.add_pod("b", "::1")
    namespace.add_pod("c", "127.0.0.3", tier="batch")
    namespace.add_pod("d", "127.0.0.4")
    namespace.set_status("d", False, phase="Failed")
    namespace.add_pod("e", "127.0.0.5")
    settings = {"labels": {"app": "ours", "at": "{host}"}}
    cluster = await outside(nursery, namespace, tmp_path, port, **settings)
    urls = [f"http://{host}:{port}" for host in ("127.0.0.1", "[::1]", "127.0.0.5")]
    await listed(cluster.admin, "origin", dict.fromkeys(urls, "kubernetes"))
    crowded, ipv6, _ = (await cluster.admin.get("/workers")).json["workers"]
    assert (len(crowded["labels"]), ipv6["labels"]) == (64, {"app": "ours", "at": "::1"})


async def test_an_expired_watch_misses_nothing(nursery, namespace, tmp_path, monkeypatch):
    watch, expired, may_watch = pods.PodsApi.watch, [], trio.Event()

    async def late_watch(api, version, hear):
        await may_watch.wait()
        try:
            return await watch(api, version, hear)
        except pods.Expired:
            expired.append(version)
            raise

    monkeypatch.setattr(pods.PodsApi, "watch", late_watch)
    port = urlsplit((await start_worker(nursery, "none")).url).port
    urls = [f"http://127.0.0.{n}:{port}" for n in (1, 2, 3)]
    namespace.add_pod("stays", "127.0.0.1")
    namespace.add_pod("goes", "127.0.0.2")
    cluster = await outside(nursery, namespace, tmp_path, port)
    await listed(cluster.admin, "id", {urls[0]: 2, urls[1]: 1})
    namespace.delete_pod("goes")
    namespace.add_pod("comes", "127.0.0.3")
    namespace.server.compact()
    may_watch.set()
    await listed(cluster.admin, "id", {urls[0]: 2, urls[2]: 3})
    assert len(expired) == 1
    assert (await cluster.actors())["source:1"].restarts == 0


async def test_the_token_is_read_again_and_a_refusal_removes_nobody(
    nursery, namespace, tmp_path, monkeypatch
):
    monkeypatch.setattr(pods, "_WATCH_SECS", 1)
    worker = await start_worker(nursery, "none")
    namespace.add_pod("a", "127.0.0.1")
    cluster = await outside(nursery, namespace, tmp_path, urlsplit(worker.url).port)
    await listed(cluster.admin, "status", {worker.url: "ready"})
    (tmp_path / "token").write_text(namespace.token("default"))
    finding = (await source(cluster, "failing"))["finding"]
    assert finding["cause"] == "source_forbidden" and "403" in finding["detail"]
    await cluster.client.chat("Still served.")
    (tmp_path / "token").write_text(namespace.token())
    await source(cluster, "live")

    [table] = cluster.config.discovery
    distrusting = replace(table, kubernetes=replace(table.kubernetes, ca_cert_path=None))
    await cluster.daemon.reload(replace(cluster.config, discovery=(distrusting,)))
    assert "certificate" in (await source(cluster, "failing"))["finding"]["detail"]
    await listed(cluster.admin, "id", {worker.url: 1})


async def test_a_role_without_watch_fails_steadily_and_still_follows_the_pods(
    nursery, server, namespace, tmp_path, monkeypatch
):
    def allow(*verbs):
        role = manifest("Role", "warmroute")
        path = namespace.path_for(role).replace("?", "/warmroute?")
        server.call("PATCH", path, {"rules": [role["rules"][0] | {"verbs": verbs}]})

    states, publish = [], Published.publish

    def noting(published, value):
        if isinstance(value, Listing):
            states.append(value.state)
        publish(published, value)

    monkeypatch.setattr(Published, "publish", noting)
    allow("list")
    port = urlsplit((await start_worker(nursery, "none")).url).port
    cluster = await outside(nursery, namespace, tmp_path, port)
    assert "cannot watch" in (await source(cluster, "failing"))["finding"]["detail"]
    namespace.add_pod("a", "127.0.0.1")
    await listed(cluster.admin, "status", {f"http://127.0.0.1:{port}": "ready"})
    assert set(states) == {"failing"}
    allow("list", "watch")
    await source(cluster, "live")


async def test_a_restart_of_the_server_removes_nobody(nursery, server, namespace, tmp_path):
    worker = await start_worker(nursery, "none")
    port = urlsplit(worker.url).port
    namespace.add_pod("a", "127.0.0.1")
    cluster = await outside(nursery, namespace, tmp_path, port)
    await listed(cluster.admin, "status", {worker.url: "ready"})
    server.stop()
    try:
        assert (await source(cluster, "failing"))["workers"] == 1
        await cluster.client.chat("Still served.")
    finally:
        await trio.to_thread.run_sync(server.start)
    await source(cluster, "live")
    namespace.add_pod("b", "127.0.0.2")
    await listed(cluster.admin, "id", {worker.url: 1, f"http://127.0.0.2:{port}": 2})
