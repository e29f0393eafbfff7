"""`warmroute check` against simulated engines, sound and misconfigured."""

import json

import pytest
import trio
from msgspec.structs import replace

import router.sim.dialects
import router.sim.engine
from actors.subscriber.zeromq import RankReader
from messages.config import ClusterSettings, ModelSettings, WorkerSpec
from router.bridge import BridgeSettings, run_bridge
from router.commands.checks import check_fleet
from router.engines import HttpProbe, engine_for
from router.sim.dialects import CompletionDialect
from tests.support.cluster import CONFIG, start_worker
from tests.support.command import warmroute
from tests.support.paths import ROOT
from tests.support.sim.engine import Fault
from tests.support.store import Store, needs_redis

IMPATIENT = {"health_check_timeout_secs": 2, "connect_timeout_secs": 1}


async def check(*specs, passive=False, **settings):
    return await check_fleet(replace(CONFIG, workers=specs, **settings), passive=passive)


async def only_problem(*specs, **settings):
    [problem] = [each for each in await check(*specs, **settings) if each.level != "ok"]
    return problem


async def run(*arguments):
    done = await trio.run_process(
        warmroute("check", *arguments), capture_stdout=True, capture_stderr=True, check=False
    )
    return done.returncode, (done.stdout + done.stderr).decode()


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
@pytest.mark.parametrize("feed", ["bridge", "zmq"])
async def test_a_sound_worker_passes_on_every_rank(nursery, feed, framework):
    worker = await start_worker(nursery, feed, framework=framework, ranks=2, api_key="key")
    findings = await check(worker.spec)
    assert [(each.title, each.level) for each in findings] == [
        (topic, "ok")
        for topic in ("engine", "load", "cache", "feed", "tokens", "apis", "apis", "chat")
    ]
    assert "announced a new prompt" in findings[3].detail
    assert [request.rank for request in worker.engine.received][:4] == [0, 0, 1, 1]
    assert all("counted alike" in each.detail for each in findings[-3:-1])
    assert [each for each in await check(worker.spec, passive=True) if each.level != "ok"] == []
    assert len(worker.engine.received) == 7 + (framework == "vllm")  # which is tried with a tool


async def test_a_rank_that_connects_late_is_given_time_to_catch_up(nursery, monkeypatch):
    def late_on_rank_1(method):
        async def late(reader):
            await trio.sleep(0.3 * reader.source.rank)
            await method(reader)

        return late

    for name in ("run", "_replay"):
        monkeypatch.setattr(RankReader, name, late_on_rank_1(getattr(RankReader, name)))
    worker = await start_worker(nursery, "zmq", ranks=2)
    assert [each for each in await check(worker.spec, passive=True) if each.level != "ok"] == []


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_missing_flags_are_spelled_as_in_the_manual(nursery, monkeypatch, framework):
    whole = CompletionDialect.whole
    monkeypatch.setattr(CompletionDialect, "whole", lambda request: whole(request) | {"usage": {}})
    findings = await check((await start_worker(nursery, "none", framework=framework)).spec)
    flags = [each.engine_flag for each in findings if each.engine_flag]
    assert flags == [engine_for(framework).events_flag, engine_for(framework).usage_flag]
    manual = (ROOT / "docs" / "engines.md").read_text()
    assert all(flag in manual for flag in flags)


async def test_a_prefix_cache_that_is_off(nursery, monkeypatch):
    report = router.sim.engine.report

    def without_caching(path, *rest):
        found = report(path, *rest)
        return found.replace('caching="True"', 'caching="False"') if path == "/metrics" else found

    monkeypatch.setattr(router.sim.engine, "report", without_caching)
    problem = await only_problem((await start_worker(nursery, "zmq")).spec)
    assert (problem.level, problem.engine_flag) == ("error", "--enable-prefix-caching")


async def test_each_fault_of_a_feed_is_told_apart(nursery):
    silent, crossed, other, sized, gone = [await start_worker(nursery, "bridge") for _ in range(5)]
    silent.engine.publishers[0].lose_batches = 10**9
    await gone.bridge.stop()
    unbridged = await start_worker(nursery, "zmq", ranks=2)
    await other.server.stop()
    findings = await check(
        replace(silent.spec, kv_events=silent.events, kv_replay=silent.replay),
        replace(crossed.spec, kv_events=other.events, kv_replay=other.replay),
        replace(sized.spec, block_size=32),
        gone.spec,
        replace(unbridged.spec, kv_events=sized.spec.kv_events),
        **IMPATIENT,
    )
    errors = {each.subject: each.detail for each in findings if each.level == "error"}
    assert "announced nothing for a new prompt" in errors[silent.url]
    assert f"no publisher at {other.events}" in errors[crossed.url]
    assert errors[sized.url] == "block_size is 32, but the engine's is 16."
    assert "cannot connect" in errors[gone.url]
    assert "a new prompt on rank 0" in errors[unbridged.url]


@pytest.mark.parametrize(
    ("grpc", "fault", "level"),
    [
        (False, Fault(status=404), "ok"),
        (False, Fault(status=400), "warning"),
        (False, Fault(status=500), "error"),
        (True, Fault(), "ok"),
        (True, Fault(cut_after_tokens=0), "error"),
        (True, Fault(status=400), "error"),
    ],
)
async def test_a_chat_is_sent_over_either_transport(nursery, grpc, fault, level):
    worker = await start_worker(nursery, "zmq", grpc=grpc)
    worker.engine.faults.append(fault)
    findings = await check(worker.spec, policy="round_robin")
    assert [each.level for each in findings if each.title == "chat"] == [level]
    assert len(worker.engine.received) == 1


async def test_a_chat_that_the_router_itself_would_refuse(nursery, monkeypatch):
    monkeypatch.setattr("tests.support.sim.grpc_tokenizer.VOCABULARY", 128256)
    problem = await only_problem((await start_worker(nursery, "zmq", grpc=True)).spec)
    assert problem.level == "error" and "not in the model's vocabulary" in problem.detail


async def test_a_wrong_key_is_named(nursery):
    worker = await start_worker(nursery, "none", api_key="key")
    assert "api_key" in (await only_problem(WorkerSpec(url=worker.url))).detail


async def test_tokenizer_and_template_are_compared(nursery, real_tokenizer, wrong_template):
    spec = (await start_worker(nursery, "zmq")).spec
    right = ModelSettings(tokenizer=real_tokenizer)
    findings = await check(spec, models={"sim": right})
    assert {each.level for each in findings} == {"ok"}
    assert "agrees with the engine on plain text, a chat" in findings[-4].detail
    wrong = {"sim": replace(right, chat_template=wrong_template)}
    assert "chat_template disagrees" in (await only_problem(spec, models=wrong)).detail
    assert "unused" in (await only_problem(spec, models={"Sim": right})).detail
    absent = {"sim": ModelSettings(tokenizer=f"{real_tokenizer}/absent")}
    assert "does not load" in (await only_problem(spec, models=absent)).detail


async def test_another_models_tokenizer(nursery, folder):
    spec = (await start_worker(nursery, "zmq")).spec
    problem = await only_problem(spec, models={"sim": ModelSettings(tokenizer=folder)})
    assert "tokenizer disagrees with the engine on plain text" in problem.detail


async def test_the_command_and_its_exit_statuses(nursery):
    worker = await start_worker(nursery, "none")
    status, output = await run("--worker-urls", worker.url)
    assert status == 0 and output.endswith("0 errors, 1 warning.\n")
    assert f"Start the engine with: {engine_for('vllm').events_flag}\n" in output
    status, output = await run("--worker-urls", worker.url, "--strict", "--json")
    assert (status, json.loads(output)["ok"]) == (1, False)
    await worker.server.stop()
    status, output = await run("--worker-urls", worker.url)
    assert status == 1 and "cannot connect" in output
    assert (await run("--worker-urls", worker.url, "--offline"))[0] == 0
    status, output = await run("--policy", "fastets")
    assert status == 2 and "fastest" in output


async def test_a_keyed_bridge_passes_only_with_its_key(nursery, tmp_path):
    (key := tmp_path / "key").write_text("k" * 32)
    worker = await start_worker(nursery, "zmq")
    bridge = BridgeSettings(
        source=worker.events, replay=worker.replay, port=0, shared_key_path=str(key)
    )
    port = await nursery.start(run_bridge, bridge)
    bridged = replace(worker.spec, kv_events=f"ws://127.0.0.1:{port}", kv_replay=None)
    for spec in (bridged, worker.spec):
        assert {each.level for each in await check(spec, shared_key_path=str(key))} == {"ok"}
    assert "shared_key_path" in (await only_problem(bridged)).detail


@needs_redis
async def test_the_store_answers_refuses_or_is_gone():
    async def finding(password):
        [found] = await check(cluster=ClusterSettings(url=store.url, password=password))
        assert (found.title, password in found.detail) == ("store", False)
        return found.level, "password" in found.detail

    with Store("--requirepass", "hunter2") as store:
        assert await finding("hunter2") == ("ok", False)
        assert await finding("hunter3") == ("error", True)
    assert await finding("hunter2") == ("error", False)


async def test_an_api_that_the_engine_restates_otherwise(nursery, monkeypatch):
    def without_tools(request):
        return [router.sim.dialects.encode_chat(request.body["messages"])]

    monkeypatch.setattr(router.sim.dialects.MessagesDialect, "prompts", without_tools)
    problem = await only_problem((await start_worker(nursery, "zmq")).spec)
    assert (problem.level, problem.title) == ("warning", "apis")
    assert "/v1/messages with tools has" in problem.detail


async def test_an_unknown_capacity_is_named_where_it_stops_holding(nursery, monkeypatch):
    worker, discover = await start_worker(nursery, "none"), HttpProbe.discover

    async def without_capacity(probe):
        return replace(await discover(probe), kv_capacity_tokens=None)

    async def noted(spec=worker.spec, **settings):
        found = await check(spec, passive=True, **settings)
        return [each for each in found if each.cause == "capacity_unknown"]

    assert not await noted()
    monkeypatch.setattr(HttpProbe, "discover", without_capacity)
    [note] = await noted()
    assert "no cold prompt is held" in note.detail and "kv_capacity_tokens" in note.remedy
    assert "cached_tokens" in note.remedy
    assert not await noted(replace(worker.spec, kv_capacity_tokens=1000))
    assert not await noted(cache_wait_secs=0)
    assert not await noted(policy="cache_aware")
