"""Setting gRPC workers up: settings, the extra, and `warmroute check`."""

import subprocess
import sys

import pytest
import trio
from msgspec.structs import replace

from messages.config import WorkerSpec
from router.commands.checks import check_fleet
from router.config.convert import ConfigError
from router.config.workers import checked_worker
from tests.support.client import Client
from tests.support.cluster import CONFIG, Cluster, start_worker
from tests.support.command import free_ports, running, warmroute
from tests.support.grpc import either_service, route, shown, start_grpc_worker
from tests.support.waiting import eventually


async def test_an_http_port_is_named_as_the_mistake(nursery):
    http = await start_worker(nursery, "none")
    spec = WorkerSpec(url=http.url.replace("http", "grpc"))
    cluster = Cluster(nursery, [], workers=(spec,))
    await cluster.start_router()

    async def is_named():
        return "is this its HTTP port?" in str(await shown(cluster))

    await eventually(is_named)


async def test_without_the_extra_a_worker_says_what_to_install(nursery):
    worker, (port, admin_port) = await start_grpc_worker(nursery), free_ports(2)
    hidden = "import sys; sys.modules['smg_grpc_proto'] = sys.modules['google'] = None"
    command = [
        sys.executable,
        "-c",
        f"{hidden}; import router.commands.cli; router.commands.cli.main()",
        "serve",
    ]
    flags = ["--port", str(port), "--admin-port", str(admin_port), "--worker-urls", worker.url]
    async with running(command + flags) as program:
        await eventually(lambda: "pip install 'warmroute[grpc]'" in program.output)
        reply = await Client(nursery, f"http://127.0.0.1:{port}").post("/v1/completions", {})
        assert reply.status == 503 and "Traceback" not in program.output


def test_the_daemon_loads_no_protobuf_for_http_workers():
    loaded = "import sys, router.commands.cli, router.daemon; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", loaded], text=True).split()
    assert "router.daemon" in modules
    assert not [
        name for name in modules if name.startswith(("google", "smg", "router.grpc.client"))
    ]


@either_service
async def test_check_tries_a_grpc_worker_and_status_shows_it(nursery, framework):
    worker = await start_grpc_worker(
        nursery, framework=framework, ranks=2, api_key="key", rust=True
    )
    findings = await check_fleet(replace(CONFIG, workers=(worker.spec,)), passive=False)
    topics = ("engine", "load", "tokens", "outputs", "cache", "feed", "chat")
    assert [(each.title, each.level) for each in findings] == [(topic, "ok") for topic in topics]
    assert "hermes" in findings[3].detail.lower()
    assert "announced a new prompt" in findings[-2].detail
    assert [request.rank for request in worker.engine.received] == [0, 0, 1, 1, 0]

    for rank in worker.engine.ranks:
        rank.reset_cache()
    cluster = await route(nursery, worker)
    status = warmroute("status", "--url", cluster.daemon.admin_url)
    printed = await trio.run_process(status, capture_stdout=True, check=False)
    assert worker.url in printed.stdout.decode()


async def test_check_names_a_wrong_key_a_missing_feed_and_a_missing_tokenizer(nursery):
    worker = await start_grpc_worker(nursery, feed="none", api_key="key")
    worker.engine.archive = b""

    async def problems(spec):
        findings = await check_fleet(replace(CONFIG, workers=(spec,)), passive=True)
        return {each.cause: each.detail for each in findings if each.level != "ok"}

    assert list(await problems(worker.spec)) == ["no_tokens", "no_publisher"]
    assert "api_key" in (await problems(replace(worker.spec, api_key="wrong")))["unreachable"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"url": "grpc://a:1/path"}, "takes no path"),
        ({"framework": "llamacpp"}, "must be vllm or sglang"),
        ({"sampling_defaults": {"echo": True}}, "no sampling field 'echo'"),
        ({"sampling_defaults": {"top_p": 2}}, "top_p"),
    ],
)
def test_settings_that_grpc_cannot_honour_are_errors(settings, cause):
    assert checked_worker(WorkerSpec(url="GRPCS://Gpu1:443/")).url == "grpcs://gpu1"
    with pytest.raises(ConfigError, match=cause):
        checked_worker(WorkerSpec(**{"url": "grpc://a:1"} | settings))
