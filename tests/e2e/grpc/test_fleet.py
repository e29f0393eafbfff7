"""gRPC workers as members of a fleet: discovery, feeds, retries, pairs, and HTTP beside them."""

import json
import subprocess
import sys
from io import BytesIO
from zipfile import ZipFile

import pytest
import trio
from msgspec.structs import replace

from messages.config import ClientKey, ModelSettings, WorkerSpec
from router.commands.checks import check_fleet
from router.config.convert import ConfigError
from router.config.workers import checked_worker
from router.grpc.client.connection import STREAM_WINDOW
from tests.support.client import Client, document
from tests.support.cluster import CONFIG, Cluster, start_worker
from tests.support.command import free_ports, running, warmroute
from tests.support.grpc import last_request, route, start_grpc_worker
from tests.support.sim.engine import Fault
from tests.support.sim.grpc_tokenizer import archive
from tests.support.transfers import P2P, complete
from tests.support.waiting import eventually

either_service = pytest.mark.parametrize("framework", ["vllm", "sglang"])
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
NOT_CARRIED = {
    "cache_salt": ("/v1/completions", {"prompt": "a", "cache_salt": "s"}),
    "echo": ("/v1/completions", {"prompt": "a", "echo": True}),
    "adapter": ("/v1/completions", {"prompt": "a", "lora_path": "tuned"}),
    "image_url": ("/v1/chat/completions", {"messages": [{"role": "user", "content": IMAGE}]}),
    "/v1/responses": ("/v1/responses", {"input": "a"}),
    "/tokenize": ("/tokenize", {"prompt": "a"}),
}


async def shown(cluster):
    return (await cluster.admin.get("/workers")).json["workers"]


@either_service
async def test_discovery_and_events_make_predictions_exact_on_each_rank(nursery, framework):
    workers = [await start_grpc_worker(nursery, framework=framework, ranks=2) for _ in range(2)]
    cluster = await route(nursery, *workers)
    facts = cluster.registered(workers[0]).facts
    assert (facts.framework, facts.models, facts.ranks) == (framework, ("sim",), 2)
    assert (facts.block_size, facts.kv_capacity_tokens) == (16, 131072)
    assert (await cluster.client.get("/v1/models")).json["data"][0]["max_model_len"] == 131072

    places = {}
    for turn in range(2):
        for name in "abcdef":
            reply = await cluster.client.chat(document(name, 500))
            await cluster.settled()
            place = reply.worker, cluster.served(reply).engine.received[-1].rank
            assert places.setdefault(name, place) == place
            assert reply.predicted_tokens == reply.cached_tokens >= turn * 2000
    assert {rank for _, rank in places.values()} == {0, 1}
    assert {each["status"] for each in await shown(cluster)} == {"ready"}


async def test_a_worker_stays_pending_until_it_answers_and_rejoins_after_a_restart(nursery):
    worker = await start_grpc_worker(nursery, api_key="secret")
    await worker.server.stop()
    cluster = Cluster(nursery, [worker])
    await cluster.start_router()

    async def is_pending():
        [view] = await shown(cluster)
        return view["status"] == "pending" and "cannot connect" in str(view)

    await eventually(is_pending)
    for _ in range(2):
        await worker.server.start()
        await cluster.settled()
        assert (await cluster.client.chat(document("a", 100))).predicted_tokens == 0
        await cluster.settled()
        await worker.server.stop()
        await cluster.feed_lost(worker)


async def test_lost_events_clear_the_worker_and_a_late_start_is_a_finding(nursery):
    worker = await start_grpc_worker(nursery)
    cluster = await route(nursery, worker)
    await cluster.client.chat(document("a", 100))
    await cluster.settled()
    worker.engine.lose_events()

    async def is_shown():
        await cluster.client.chat(document(f"{trio.current_time()}", 50))
        return "feed_joined_late" in str(await shown(cluster))

    await eventually(is_shown)
    worker.engine.ranks[0].reset_cache()
    await cluster.settled()


async def test_a_worker_without_events_has_no_feed(nursery):
    worker = await start_grpc_worker(nursery, feed="none")
    cluster = await route(nursery, worker)
    assert cluster.registered(worker).subscriber is None
    await cluster.client.chat(document("a", 500))
    assert (await cluster.client.chat(document("a", 500))).predicted_tokens > 1500


async def test_what_grpc_cannot_carry_is_refused_by_name_or_goes_to_http(nursery):
    worker = await start_grpc_worker(nursery, framework="sglang")
    cluster = await route(nursery, worker)
    cases = NOT_CARRIED | {"seed": ("/v1/completions", {"prompt": "a", "seed": 1})}
    for cause, request in cases.items():
        error = (await cluster.client.post(*request)).json["error"]
        assert error["code"] == "not_supported_over_grpc" and cause in error["message"]
    assert not worker.engine.received

    http = await start_worker(nursery, "none", adapters=("tuned",))
    mixed = await route(nursery, worker, http, policy="round_robin")
    for request in [*cases.values()] * 2:
        reply = await mixed.client.post(*request)
        assert (reply.status, reply.worker) == (200, http.url)

    async def both_serve():
        fields = {"echo": False, "user": "me", "best_of": None}
        return len({(await mixed.client.chat("Hi", **fields)).worker for _ in range(2)}) == 2

    await eventually(both_serve)


async def test_an_isolated_key_never_reaches_a_worker_that_would_drop_its_salt(nursery):
    worker = await start_grpc_worker(nursery)
    keys = (ClientKey(name="a", key="secret-a", isolate_cache=True),)
    over_http = await start_worker(nursery, model="other")  # or the router would not start
    client = (await route(nursery, worker, over_http, client_keys=keys)).client
    body = {"model": "sim", "prompt": "a"}
    reply = await client.post("/v1/completions", body, {"x-api-key": "secret-a"})
    assert reply.status == 400 and "isolate_cache" in reply.json["error"]["message"]


@pytest.mark.parametrize("fault", [Fault(status=503), Fault(status=500), Fault(cut_after_tokens=0)])
async def test_a_retry_has_a_fresh_id(nursery, fault):
    first, second = [await start_grpc_worker(nursery) for _ in range(2)]
    cluster = await route(nursery, first, second, policy="round_robin")
    first.engine.faults.append(fault)

    async def retried():
        reply = await cluster.client.chat("Hello", {"x-request-id": "mine"})
        return not first.engine.faults and reply

    reply = await eventually(retried)
    assert (reply.worker, reply.text) == (second.url, " sim" * 4)
    failed, served = last_request(first), last_request(second)
    assert failed.pop("request_id") != served.pop("request_id")
    assert failed == served


@pytest.mark.parametrize("over_grpc", [False, True])
async def test_a_retry_may_change_its_framework_and_transport(nursery, over_grpc):
    failing = await start_grpc_worker(nursery)
    other = await (start_grpc_worker if over_grpc else start_worker)(nursery, framework="sglang")
    cluster = await route(nursery, failing, other, policy="round_robin")
    failing.engine.faults += [Fault(status=503)] * 100

    async def retried():
        assert (await cluster.client.chat("Hello")).worker == other.url
        return len(failing.engine.faults) < 100

    await eventually(retried)
    assert len(failing.engine.faults) == 99


async def test_a_clients_error_is_not_retried_and_a_cut_stream_ends_with_an_error(nursery):
    worker = await start_grpc_worker(nursery)
    client = (await route(nursery, worker)).client
    worker.engine.faults += Fault(status=400), Fault(cut_after_tokens=2)
    refused = await client.post("/v1/chat/completions", client.chat_body("Hi"))
    assert (refused.status, refused.json["error"]["message"]) == (400, "An injected fault.")
    cut = await client.chat("Hi")
    assert (cut.text, cut.events[-1]["error"]["code"]) == (" sim sim", "worker_failed")
    assert len(worker.engine.received) == 2


@pytest.mark.parametrize("stream", [True, False])
@either_service
async def test_hanging_up_aborts_the_generation(nursery, framework, stream):
    worker = await start_grpc_worker(nursery, framework=framework, speed=1)
    cluster = await route(nursery, worker)
    await cluster.client.chat("Hi", stream=stream)
    async with trio.open_nursery() as asking:
        asking.start_soon(lambda: cluster.client.chat("Hi", stream=stream, max_tokens=100_000))
        await eventually(lambda: worker.engine.in_flight)
        asking.cancel_scope.cancel()
    await cluster.settled()
    id = last_request(worker)["request_id"].encode()
    assert [id in each for each in worker.engine.aborted] == [True] * (framework == "sglang")


async def test_a_batch_that_fills_its_connection_is_aborted_too(nursery, monkeypatch):
    monkeypatch.setattr("router.grpc.client.connection.MAX_CALLS", 3)
    worker = await start_grpc_worker(nursery, framework="sglang", speed=1)
    cluster = await route(nursery, worker)
    body = {"prompt": ["a", "b", "c"], "max_tokens": 100_000}
    async with trio.open_nursery() as asking:
        asking.start_soon(cluster.client.post, "/v1/completions", body)
        await eventually(lambda: len(worker.engine.received) == 3)
        asking.cancel_scope.cancel()
    await cluster.settled()
    await eventually(lambda: len(set(worker.engine.aborted)) == 3)


async def test_a_stream_is_checked_against_the_feed_although_its_client_wants_no_usage(nursery):
    cluster = await route(nursery, await start_grpc_worker(nursery))
    for _ in range(2):
        reply = await cluster.client.chat(document("a", 100), stream_options=None)
        await cluster.settled()
    assert b"usage" not in reply.body

    async def is_counted():
        return (await shown(cluster))[0]["reported_cached_tokens"] == reply.predicted_tokens > 0

    await eventually(is_counted)


@pytest.mark.parametrize("broken", ["_logprob", "_gathered"], ids=["at a token", "at its end"])
async def test_a_fault_in_one_reply_spares_the_others_on_its_connection(
    nursery, monkeypatch, broken
):
    worker = await start_grpc_worker(nursery, speed=2)
    client = (await route(nursery, worker)).client
    monkeypatch.setattr(f"router.grpc.replies.choice.ChatChoice.{broken}", None)
    async with client.open(
        "POST", "/v1/chat/completions", client.chat_body("a", max_tokens=99)
    ) as other:
        body = client.chat_body("b", logprobs=True, stream=False)
        failed = await client.post("/v1/chat/completions", body)
        assert failed.status == 500
        assert (await other.read()).text == " sim" * 99


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "engine",
    [{}, {"kv_connector": "mooncake"}, {"framework": "sglang"}],
    ids=["nixl", "mooncake", "sglang"],
)
async def test_pairs_hand_over_within_one_transport(nursery, engine, stream):
    prefill, decode = [
        await start_grpc_worker(nursery, role=role, ranks=2, **engine)
        for role in ("prefill", "decode")
    ]
    partnerless = await start_worker(nursery, "none", role="decode", **engine)
    cluster = await route(nursery, partnerless, prefill, decode)

    async def is_served():  # once the tokenizer is in
        body = cluster.client.chat_body("Hi")
        reply = await cluster.client.post("/v1/chat/completions", body)
        return reply.headers.get("x-warmroute-worker") == decode.url

    await eventually(is_served)
    for name in "abcd":
        reply = await cluster.client.chat(document(name, 100), stream=stream, stop="x")
        assert (reply.worker, reply.text) == (decode.url, " sim" * 4)
        assert reply.headers["x-warmroute-prefill-worker"] == prefill.url
        assert reply.cached_tokens == reply.usage["prompt_tokens"] - 1  # it was handed over
        assert b"kv_transfer_params" not in reply.body


async def test_a_configured_tokenizer_is_used_in_place_of_the_workers(nursery, tmp_path):
    worker = await start_grpc_worker(nursery)
    ZipFile(BytesIO(worker.engine.archive)).extractall(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    worker.engine.archive = b"no archive"

    client = (await route(nursery, worker)).client
    error = (await client.post("/v1/completions", {"prompt": "a"})).json["error"]
    assert error["code"] == "tokenizer_unavailable" and "not a zip file" in error["message"]

    models = {"sim": ModelSettings(tokenizer=str(tmp_path))}
    await (await route(nursery, worker, models=models)).client.chat("Hi")
    assert bytes(last_request(worker)["tokenized"]["input_ids"]) == b"Q: Hi"


async def test_the_tokenizer_is_that_of_most_workers_although_a_canary_came_first(nursery):
    canary, *others = [await start_grpc_worker(nursery) for _ in range(3)]
    report = canary.engine._report
    canary.engine._report = lambda method: (
        report(method) | ({"tokenizer_path": "v2"} if method == "GetModelInfo" else {})
    )
    with ZipFile(buffer := BytesIO(), "w") as files:
        files.writestr(name := "tokenizer.json", ZipFile(BytesIO(archive())).read(name))
        files.writestr("chat_template.jinja", "v2")
    canary.engine.archive = buffer.getvalue()
    cluster = await route(nursery, canary)

    async def prompt_tokens():
        return (await cluster.client.chat("Hi")).usage["prompt_tokens"]

    assert await prompt_tokens() == len("v2")
    for worker in others:
        await cluster.admin.post("/workers", {"url": worker.url})

    async def has_the_usual_template():
        return await prompt_tokens() > len("v2")

    await eventually(has_the_usual_template)


async def test_a_transfer_hint_reaches_the_worker(nursery):
    holder, other = await start_worker(nursery, **P2P), await start_grpc_worker(nursery, **P2P)
    cluster = await route(nursery, holder, other, allow_pin_headers=True)

    async def has_its_tokenizer():
        return (await complete(cluster, other, prompt="a")).status == 200

    await eventually(has_its_tokenizer)
    await complete(cluster, holder)
    await complete(cluster, other)
    sent = json.loads(last_request(other)["kv_transfer_params_json"])
    assert sent["remote_kv_source"]["remote_port"] == holder.engine.settings.p2p_port


async def test_a_worker_that_does_not_tell_is_taken_for_sglang(nursery):
    worker = await start_grpc_worker(nursery, framework="sglang")
    answer = worker.engine._answer

    async def reticent(call):
        call.method = call.method.replace("Info", "Unknown")
        await answer(call)

    await worker.server.stop()
    worker.engine._answer = reticent
    await worker.server.start()
    cluster = await route(nursery, worker, workers=(replace(worker.spec, models=("sim",)),))
    assert cluster.registered(worker).facts.framework == "sglang"
    assert (await cluster.client.chat("Hi")).text == " sim" * 4


async def test_an_http_port_is_named_as_the_mistake(nursery):
    http = await start_worker(nursery, "none")
    spec = WorkerSpec(url=http.url.replace("http", "grpc"))
    cluster = Cluster(nursery, [], workers=(spec,))
    await cluster.start_router()

    async def is_named():
        return "is this its HTTP port?" in str(await shown(cluster))

    await eventually(is_named)


async def test_gateway_processes_serve_grpc_workers(nursery):
    workers = [await start_grpc_worker(nursery) for _ in range(2)]
    cluster = await route(nursery, *workers, gateway_processes=2)
    first = await cluster.client.chat(document("a", 500))
    await cluster.settled()
    for _ in range(4):  # each on a new connection, which either process may get
        again = await Client(nursery, cluster.daemon.url).chat(document("a", 500))
        assert (again.worker, again.text) == (first.worker, " sim" * 4)
        assert again.predicted_tokens == again.cached_tokens > 1900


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


async def test_a_client_that_does_not_read_stalls_no_other_and_loses_nothing(nursery):
    worker = await start_grpc_worker(nursery, speed=10_000, tokens_per_chunk=64)
    cluster = await route(nursery, worker)
    client, tokens = cluster.client, 6000
    body = client.chat_body("Hi", max_tokens=tokens, logprobs=True, top_logprobs=20)
    async with client.open("POST", "/v1/chat/completions", body) as slow:
        [connection] = (
            cluster.daemon.gateway.transports.to(worker.spec)._channel(worker.url).connections
        )
        [call] = connection.calls.values()
        await eventually(lambda: call.paused and call.owed > STREAM_WINDOW - 1000)
        assert (await client.chat("Hello", max_tokens=500)).text == " sim" * 500
        assert list(connection.calls.values()) == [call] and call.paused
        assert (await slow.read()).text == " sim" * tokens


async def test_a_silent_worker_times_out_and_an_unhealthy_one_leaves(nursery):
    stuck, other = [await start_grpc_worker(nursery) for _ in range(2)]
    cluster = await route(nursery, stuck, other, policy="round_robin", first_byte_timeout_secs=1)
    stuck.engine.faults.append(Fault(hold=trio.Event()))
    assert {(await cluster.client.chat("Hi")).worker for _ in range(2)} >= {other.url}
    assert not stuck.engine.faults
    stuck.engine.healthy = False

    async def has_left():
        return [each["available"] for each in await shown(cluster)] == [False, True]

    await eventually(has_left)


@either_service
async def test_check_tries_a_grpc_worker_and_status_shows_it(nursery, framework):
    worker = await start_grpc_worker(nursery, framework=framework, ranks=2, api_key="key")
    findings = await check_fleet(replace(CONFIG, workers=(worker.spec,)), passive=False)
    topics = ("engine", "load", "tokens", "outputs", "cache", "feed")
    assert [(each.title, each.level) for each in findings] == [(topic, "ok") for topic in topics]
    assert "the tool parser is hermes, the reasoning parser think" in findings[3].detail
    assert "announced a new prompt" in findings[-1].detail
    assert [request.rank for request in worker.engine.received] == [0, 0, 1, 1]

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


async def test_the_trace_context_goes_along_if_grpc_allows_its_text(nursery):
    cluster = await route(nursery, worker := await start_grpc_worker(nursery))
    await cluster.client.chat("Hello", {"traceparent": "00-ab-cd-01", "baggage": "a=\xff"})
    heard = worker.engine.received[-1].headers
    assert (heard["traceparent"], heard.get("baggage")) == ("00-ab-cd-01", None)
