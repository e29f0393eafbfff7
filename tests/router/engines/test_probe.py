"""What a probe learns of an engine: its models, shape, load and publishers."""

import socket

import msgspec
import pytest

from actors.probe import NotReady, ProbeFailed
from messages.fleet import EventSource, WorkerFacts
from messages.load import RankLoad
from router.engines.event_sockets import reachable
from tests.router.engines.canned import HANG, MODEL, captured, models, reply
from tests.router.engines.probing import probe_of, real, sglang, vllm
from tests.support import hybrid


async def test_real_vllm(start):
    _, probe = await start(vllm())
    facts = await probe.discover()
    assert (facts.framework, facts.models, facts.ranks) == ("vllm", (MODEL,), 1)
    assert (facts.block_size, facts.kv_capacity_tokens) == (32, 1536)
    assert facts.checkpoints is None
    assert facts.event_sources == ()  # it publishes on a relative ipc path
    assert facts.model_cards[0]["max_model_len"] == 1024
    assert await probe.read_load() == (RankLoad(),)


@pytest.mark.parametrize("name", hybrid.BLOCK_SIZES)
async def test_real_vllms_metrics_show_a_hybrid_model(start, name):
    metrics = (hybrid.FOLDER / f"{name}.metrics").read_text()
    for text, found in (metrics, "presumed"), (metrics.replace('val="0"', 'val="None"'), None):
        _, probe = await start(vllm() | {"/metrics": reply(text)})
        assert (await probe.discover()).checkpoints == found


async def test_real_llamacpp_is_adopted_once_loaded(start):
    loading = captured("llamacpp", "health-loading")
    server, probe = await start(real("llamacpp", props="props") | {"/health": loading})
    with pytest.raises(NotReady, match="GET /health answered 503"):
        await probe.discover()
    server.routes["/health"] = captured("llamacpp", "health")
    facts = await probe.discover()
    assert (facts.framework, facts.models) == ("llamacpp", (MODEL,))
    assert (facts.block_size, facts.kv_capacity_tokens) == (None, 2048)
    busy = server.routes["/metrics"].replace(b"processing 0", b"processing 2")
    server.routes["/metrics"] = busy.replace(b"deferred 0", b"deferred 5")
    assert await probe.read_load() == (RankLoad(running=2, waiting=5),)


async def test_rediscovery_is_cheap_equal_and_sees_new_adapters(start):
    server, probe = await start(vllm())
    first = await probe.discover()
    later = server.routes["/v1/models"].replace(b"1798167412", b"1798169999")
    server.routes["/v1/models"] = later.replace(b"modelperm-92", b"modelperm-00")
    server.paths.clear()
    assert await probe.discover() == first
    assert server.paths == ["/v1/models", "/health", "/metrics"]
    server.routes["/v1/models"] = models(MODEL, owner="vllm", sql=MODEL)
    facts = await probe.discover()
    assert (facts.models, facts.adapters, facts.block_size) == ((MODEL,), {"sql": MODEL}, 32)


async def test_details_are_read_again_after_an_outage(start):
    server, probe = await start(real("vllm"))
    await probe.discover()
    server.routes["/health"] = reply(status=503)
    with pytest.raises(ProbeFailed):
        await probe.check_health()
    server.routes = vllm()
    server.routes["/metrics"] = server.routes["/metrics"].replace(b'size="32"', b'size="64"')
    server.routes["/kv_event_sources"] = reply({"0": {"publisher": "zmq", "endpoint": "tcp://*:7"}})
    facts = await probe.discover()
    assert (facts.block_size, facts.event_sources) == (64, (EventSource(0, "tcp://127.0.0.1:7"),))


async def test_older_vllm_with_two_ranks(start):
    metrics = """vllm:cache_config_info{mamba_block_size="7",block_size="16",num_gpu_blocks="200"} 1
vllm:num_requests_running{engine="0",model_name="a } b"} 1.0
vllm:num_requests_running{engine="1",model_name="a } b"} 3.0 1700000000
vllm:num_requests_waiting_by_reason{engine="1",reason="capacity"} 9.0
vllm:num_requests_waiting{engine="1"} 4.0
vllm:gpu_cache_usage_perc{engine="1"} 0.5"""
    sources = {
        rank: {"publisher": "zmq", "endpoint": f"tcp://*:1{rank}", "topic": "kv"} for rank in "01"
    }
    sources["1"]["replay_endpoint"] = "tcp://0.0.0.0:21"
    _, probe = await start(
        real("vllm") | {"/metrics": reply(metrics), "/kv_event_sources": reply(sources)}
    )
    facts = await probe.discover()
    assert (facts.ranks, facts.block_size, facts.kv_capacity_tokens) == (2, 16, 1600)
    assert facts.event_sources == (
        EventSource(0, "tcp://127.0.0.1:10", None, "kv"),
        EventSource(1, "tcp://127.0.0.1:11", "tcp://127.0.0.1:21", "kv"),
    )
    assert await probe.read_load() == (
        RankLoad(running=1),
        RankLoad(rank=1, running=3, waiting=4, kv_usage=0.5),
    )


async def test_broken_metrics_neither_bar_a_worker_nor_erase_its_facts(start):
    server, probe = await start(vllm() | {"/metrics": reply(status=500)})
    assert (await probe.discover()).block_size is None
    server.routes = vllm()
    facts = await probe.discover()
    assert facts.block_size == 32
    server.routes |= {"/health": reply(status=503), "/metrics": reply(status=500)}
    with pytest.raises(ProbeFailed):
        await probe.check_health()
    server.routes["/health"] = reply()
    assert await probe.discover() == facts


async def test_sglang_prefill_worker(start):
    events = {"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": 10, "topic": ""}
    events |= {"block_size": 64, "dp_size": 2, "replay_endpoint_port_base": 20}
    routes = sglang(
        kv_events=events,
        page_size=1,
        max_total_num_tokens=50000,
        disaggregation_mode="prefill",
        disaggregation_bootstrap_port=8998,
    )
    server, probe = await start(routes, api_key="k1")
    facts = await probe.discover()
    assert (facts.framework, facts.role, facts.bootstrap_port) == ("sglang", "prefill", 8998)
    assert (facts.ranks, facts.block_size, facts.kv_capacity_tokens) == (2, 64, 50000)
    assert facts.event_sources[1] == EventSource(1, "tcp://127.0.0.1:11", "tcp://127.0.0.1:21")
    assert "/health" not in server.paths  # that would generate a token
    assert all("authorization: Bearer k1" in head for head in server.heads)


async def test_older_sglang(start):
    info = {"page_size": 1, "dp_size": 2, "attn_dp_size": 2, "disaggregation_mode": "null"}
    routes = {"/v1/models": models("m", owner="sglang"), "/health": reply()}
    _, probe = await start(routes | {"/get_server_info": reply(info)})
    facts = await probe.discover()
    assert (facts.ranks, facts.block_size, facts.role, facts.event_sources) == (4, 1, None, ())


async def test_sglang_waits_until_its_role_is_known(start):
    _, probe = await start(sglang() | {"/server_info": reply(status=500)})
    with pytest.raises(ProbeFailed, match="/server_info answered 500"):
        await probe.discover()


LOADS = {"dp_rank": 1, "num_running_reqs": 3, "num_waiting_reqs": 1, "token_usage": 0.25}
PRIORITIES = """sglang:num_running_reqs{dp_rank="1",priority=""} 3
sglang:num_running_reqs{dp_rank="1",priority="5"} 2
sglang:num_queue_reqs{dp_rank="1",tp_rank="0"} 1
sglang:num_queue_reqs{dp_rank="1",tp_rank="1"} 1
"""


@pytest.mark.parametrize(
    ("path", "body", "rest"),
    [
        (
            "/v1/loads",
            {"loads": [LOADS | {"num_used_tokens": 900, "num_total_tokens": 1200}]},
            {"waiting_tokens": 300, "kv_usage": 0.25},
        ),
        ("/get_load", [{"dp_rank": 1, "num_reqs": 4, "num_waiting_reqs": 1}], {}),
        ("/metrics", PRIORITIES, {}),
    ],
)
async def test_each_form_of_sglang_load(start, path, body, rest):
    server, probe = await start({path: reply(body)}, framework="sglang")
    assert await probe.read_load() == (RankLoad(rank=1, running=3, waiting=1, **rest),)
    server.paths.clear()
    await probe.read_load()
    assert server.paths == [path]


async def test_a_plain_server_is_asked_nothing_else(start):
    server, probe = await start({"/health": reply(), "/v1/models": models("b", "a")})
    facts = await probe.discover()
    assert (facts.framework, facts.models) == ("anonymous", ("a", "b"))
    assert await probe.read_load() == ()
    assert set(server.paths) == {"/health", "/v1/models"}


async def test_either_of_health_and_models_is_enough(start):
    _, probe = await start({"/health": reply()}, models=("m",))
    assert await probe.discover() == WorkerFacts(models=("m",))
    server, probe = await start({"/v1/models": models("m")})
    await probe.discover()
    await probe.check_health()
    assert server.paths.count("/health") == 1


@pytest.mark.parametrize("framework", ["vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize("metrics", [reply(status=404), reply(status=501), reply("other 1\n")])
async def test_an_engine_without_load_is_asked_once(start, framework, metrics):
    server, probe = await start({"/metrics": metrics}, framework=framework)
    assert await probe.read_load() == ()
    server.paths.clear()
    assert await probe.read_load() == ()
    assert server.paths == []


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (reply(status=401), "api_key"),
        (reply("<html>"), "did not answer with JSON"),
        (reply("[" * 100_000), "did not answer with JSON"),
        (reply({"data": [{"id": 7}, {"id": "a\nb"}, {"id": "x" * 600}, 3]}), "lists no model"),
        (reply(" " * 5 * 2**20), "is over"),
        (b"nonsense\r\n\r\n", "GET /v1/models"),
    ],
    ids=range(6),
)
async def test_a_bad_model_list_names_its_cause(start, answer, reason):
    _, probe = await start({"/health": reply(), "/v1/models": answer})
    with pytest.raises(ProbeFailed, match=reason):
        await probe.discover()


async def test_silence_and_refusal_fail_the_probe(start):
    _, probe = await start({"/health": HANG}, timeout=0.05)
    with pytest.raises(ProbeFailed, match="GET /health"):
        await probe.check_health()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ProbeFailed, match="cannot connect"):
            await probe_of(f"http://127.0.0.1:{closed.getsockname()[1]}").discover()


@pytest.mark.parametrize("junk", [-1, 10**18, 1.5, True, "²", "", [], [[1]], {"a": {}}, None])
async def test_junk_in_any_field_is_ignored(start, junk):
    fields = ["dp_size", "attn_dp_size", "page_size", "max_total_num_tokens", "block_size"]
    fields += ["disaggregation_mode", "endpoint_host", "endpoint_port_base", "topic", "dp_rank"]
    fields += ["num_running_reqs", "token_usage", "total_slots", "default_generation_settings"]
    table = dict.fromkeys([*fields, "endpoint"], junk) | {"publisher": "zmq"}
    answer = reply(table | {"kv_events": table, "0": table, "1" * 9: junk, "loads": [table, junk]})
    routes = dict.fromkeys(["/server_info", "/props", "/kv_event_sources", "/v1/loads"], answer)
    metrics = 'vllm:num_requests_running{engine="0"} NaN\nvllm:kv_cache_usage_perc +Inf\n'
    metrics += 'vllm:num_requests_running{engine="99999"} 1\nvllm:num_requests_waiting{\n'
    routes |= {"/health": reply(), "/metrics": reply(metrics)}
    for framework in ("vllm", "sglang", "llamacpp"):
        _, probe = await start(routes, framework=framework, models=("m",))
        sglang = framework == "sglang"
        assert await probe.discover() == WorkerFacts(
            framework=framework,
            models=("m",),
            prefixes_adapters=sglang,
            reads_shared_store=sglang,
            decodes_alone=not sglang,
            takes_transfer_hints=framework == "vllm",
        )
        for load in await probe.read_load():
            assert load.rank == 0 and load.kv_usage <= 1
            assert all(0 <= figure <= 1e12 for figure in msgspec.structs.astuple(load))


@pytest.mark.parametrize(
    ("endpoint", "worker", "expected"),
    [
        ("tcp://*:5557", "gpu1:8000", "tcp://gpu1:5557"),
        ("tcp://[::]:5557", "[fd00::1]:8000", "tcp://[fd00::1]:5557"),
        ("tcp://*:5557", "localhost", "tcp://127.0.0.1:5557"),
        ("tcp://gpu1:5557", "gpu1", "tcp://gpu1:5557"),
        ("tcp://127.0.0.1:5557", "localhost", "tcp://127.0.0.1:5557"),
        ("ipc:///run/kv", "127.0.0.1", "ipc:///run/kv"),
        ("tcp://127.0.0.1:5557", "gpu1", None),
        ("tcp://elsewhere:5557", "gpu1", None),
        ("ipc:///run/kv", "gpu1", None),
        ("ipc://kv.sock", "127.0.0.1", None),
        ("inproc://kv", "127.0.0.1", None),
        ("tcp://*:0", "gpu1", None),
        ("tcp://*:70000", "gpu1", None),
    ],
)
def test_only_reachable_endpoints_are_kept(endpoint, worker, expected):
    assert reachable(endpoint, f"http://{worker}") == expected


async def test_llamacpp_cards_keep_what_it_said(start):
    server, probe = await start(real("llamacpp", props="props"))
    facts = await probe.discover()
    assert (facts.context_tokens, facts.aliases) == (1024, {})
    assert facts.model_cards[0]["meta"]["n_ctx_train"] == 8192
    meta = {"deep": [[1]]} | {f"k{n}": n for n in range(100)}
    card = {"id": "m", "owned_by": "llamacpp", "aliases": ["m", "quick", 7], "meta": meta}
    server.routes["/v1/models"] = reply({"data": [card]})
    facts = await probe.discover()
    assert (facts.models, facts.aliases, facts.context_tokens) == (("m",), {"quick": "m"}, 1024)
    assert facts.model_cards[0]["meta"] == meta


@pytest.mark.parametrize(("slots", "capacity"), [(1, 8192), (2, 16384), (4, 8192)])
async def test_llamacpps_default_slots_share_one_cache(start, slots, capacity):
    props = {"default_generation_settings": {"n_ctx": 8192}, "total_slots": slots}
    _, probe = await start(real("llamacpp") | {"/props": reply(props)})
    assert (await probe.discover()).kv_capacity_tokens == capacity
