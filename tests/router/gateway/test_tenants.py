"""What one client cannot do to another."""

import gc
import gzip
import json
import tracemalloc

import pytest
import trio
from structlog.testing import capture_logs

from actors.runtime.snapshots import Published
from messages.config import ClientKey, Config
from messages.fleet import WorkerFacts
from messages.routing import Route
from router.gateway.report import failure_log
from tests.router.gateway.rig import CHAT, Worker, error_code, hangs, replies, running
from tests.router.gateway.scripts import bodies, pair
from tests.router.http.sockets import until

KEYS = (
    ClientKey(name="a", key="key-a", isolate_cache=True),
    ClientKey(name="b", key="key-b"),
    ClientKey(name="c", key="key-c", isolate_cache=False),
)
A, B, C = ({"x-api-key": key.key} for key in KEYS)


async def test_an_isolated_keys_salt_is_its_own_and_the_same_on_every_router():
    worker = Worker()
    for _ in range(2):
        async with running(worker, client_keys=KEYS) as rig:
            for headers, own in [(A, None), (A, "x"), (B, None), (B, "x"), (C, "x")]:
                await rig.post(headers=headers, cache_salt=own)
                assert rig.prompts.last_salt == bodies(worker)[-1]["cache_salt"]
            assert [route.request.tenant for route in rig.told(Route)] == list("aabbc")
            refused = await rig.post(headers=A, cache_salt=["x"])
            assert error_code(refused) == (400, "invalid_cache_salt")
    salts = [body["cache_salt"] for body in bodies(worker)]
    assert salts[:5] == salts[5:] and len(set(salts)) == 5 and salts[-1] == "x"


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_every_leg_is_salted(framework):
    facts = WorkerFacts(models=("m",), framework="vllm")
    workers = *pair(framework), Worker(facts=facts, role="encode")
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]
    async with running(*workers, client_keys=KEYS) as rig:
        assert (await rig.post(headers=A, messages=messages)).status == 200
    assert [bodies(worker)[0]["cache_salt"] for worker in workers] == [rig.prompts.last_salt] * 3


async def test_a_key_leaves_room_for_the_bodies_of_others():
    worker, body = Worker(hangs), json.dumps({"prompt": "a" * 200_000}).encode()
    async with running(worker, client_keys=KEYS, max_total_payload_size=1_000_000) as rig:
        for held in (1, 2):
            rig.nursery.start_soon(rig.fetch, "POST", CHAT, body, C)
            await until(lambda held=held: worker.running == held)
        worker.script = replies()
        assert error_code(await rig.fetch("POST", CHAT, body, C)) == (
            503,
            "too_many_large_requests",
        )
        assert (await rig.fetch("POST", CHAT, body, A)).status == 200


@pytest.mark.parametrize("allowed", [False, True])
async def test_fields_that_make_an_engine_dial_out_can_be_refused(allowed):
    dial = {"kv_transfer_params": {"remote_host": "peer.invalid"}}
    worker = Worker()
    async with running(worker, allow_kv_transfer_fields=allowed) as rig:
        for fields in (
            dial,
            {"kv_hints": {}},
            {"ec_transfer_params": {}},
            {"bootstrap_host": "peer.invalid"},
            {"vllm_xargs": dial},
            {"sampling_params": {"extra_args": dial}},
        ):
            response = await rig.post(**fields)
            assert response.status == (200 if allowed else 400)
            assert allowed or error_code(response)[1] == "kv_transfer_not_allowed"
        harmless = {"kv_transfer_params": None, "tools": [{"properties": dial}]}
        assert (await rig.post(**harmless)).status == 200


async def test_json_values_are_limited():
    async with running(Worker(), max_json_values=5000) as rig:
        assert (await rig.post(prompt=[1] * 4990, text="," * 2**21)).status == 200
        for fields in ({"prompt": [1] * 5000}, {f"f{n}": 0 for n in range(1024)}):
            assert error_code(await rig.post(**fields)) == (413, "too_many_json_values")


LARGE = b'{"model":"m","x":["' + b"a" * 2_000_000 + b'",[],'


@pytest.mark.parametrize(
    ("body", "headers", "script", "status"),
    [
        pytest.param(LARGE, {}, None, 400, id="malformed"),
        pytest.param(LARGE[:900_000], {}, None, 400, id="malformed, not in a thread"),
        pytest.param(LARGE + b"[" * 200, {}, None, 400, id="deep"),
        pytest.param(LARGE + b'0],"model":"no"}', {}, None, 404, id="unknown model"),
        pytest.param(LARGE * 2, {}, None, 413, id="too large"),
        pytest.param(gzip.compress(LARGE * 2), {"content-encoding": "gzip"}, None, 413, id="bomb"),
        pytest.param(LARGE + b"0]}", {}, replies(500), 500, id="worker's error"),
        pytest.param(LARGE + b"0]}", {}, "dead", 502, id="dead worker"),
        pytest.param(LARGE + b'0],"stream":true}', {}, hangs, 504, id="silent worker"),
        pytest.param(LARGE + b"0]}", {}, hangs, 504, id="request's deadline"),
    ],
)
async def test_no_failure_leaves_its_body_to_the_collector(body, headers, script, status):
    worker = Worker(script, keeps_bodies=False)
    limits = {"first_byte_timeout_secs": 0.1, "request_timeout_secs": 1 if status == 504 else 30}
    async with running(worker, max_payload_size=3_000_000, **limits) as rig:
        if script == "dead":
            worker.alive.cancel()
        gc.disable()
        tracemalloc.start()
        try:
            assert (await rig.fetch("POST", CHAT, body, headers)).status == status
            await until(lambda: tracemalloc.get_traced_memory()[0] < 600_000)
        finally:
            tracemalloc.stop()
            gc.enable()


async def test_refusals_are_logged_but_no_client_floods_the_log(monkeypatch):
    monkeypatch.setattr(failure_log, "_LINES", 3)
    async with running(Worker(), client_keys=KEYS) as rig:
        with capture_logs() as lines:
            for _ in range(10):
                await rig.post()
            await rig.post(headers=C, model="other")
            await rig.fetch("GET", "/v1/models/other", headers=A)
    assert [(x["client"], x["code"]) for x in lines if x["event"] == "request refused"] == [
        *[(None, "invalid_api_key")] * 3,
        ("c", "model_not_found"),
        ("a", "model_not_found"),
    ]


async def test_lines_that_were_left_out_are_counted(nursery, autojump_clock):
    log = failure_log.FailureLog(Published(Config()))
    nursery.start_soon(log.run)
    assert [log._has_room("a", 429) for _ in range(25)].count(True) == 20
    with capture_logs() as lines:
        await trio.sleep(11)
    assert [(x["client"], x["status"], x["count"]) for x in lines] == [("a", 429, 5)]
    assert log._has_room("a", 429)
