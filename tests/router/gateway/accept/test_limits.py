"""Keys, their limits, the bound on held bodies, and what is reported of each request."""

import pytest
import trio
from msgspec.structs import replace
from structlog.testing import capture_logs

from actors.runtime.replies import ask
from messages.config import ClientKey
from messages.routing import Progress
from messages.supervision import InspectSupervisor, RestartChild
from tests.router.gateway.rig import (
    CHAT,
    DONE,
    TOKEN,
    Worker,
    error_code,
    hangs,
    replies,
    running,
    streams,
)
from tests.router.http.sockets import connect, read_to_end, read_until, until

BEARER = {"authorization": "Bearer s3cret"}


def named(**limits):
    return (ClientKey(name="team", key="s3cret", **limits), ClientKey(name="free", key="other"))


async def upload(rig, declared, sent=b"", headers=""):
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\n{headers}content-length: {declared}\r\n\r\n"
    return await connect(rig.port, head.encode() + sent)


async def test_only_a_known_key_gets_in_and_a_reload_changes_them():
    async with running(Worker(), api_key="shared", client_keys=named()) as rig:
        for headers, status in [
            (BEARER, 200),
            ({"authorization": "bearer shared"}, 200),
            ({"x-api-key": "other", "authorization": "Bearer stale"}, 200),
            ({}, 401),
            ({"authorization": "Bearer s3cre"}, 401),
            ({"authorization": "Basic s3cret"}, 401),
            ({"x-api-key": "é"}, 401),
        ]:
            assert (await rig.post(headers=headers)).status == status
            assert (await rig.fetch("GET", "/v1/models", headers=headers)).status == status
        for path in ("/health", "/readiness"):
            assert (await rig.fetch("GET", path)).status == 200
        actors = (await ask(rig.core.supervisor, InspectSupervisor)).actors
        assert [actor.messages for actor in actors if actor.kind == "limiter"] == [0]
        rig.core.config.publish(replace(rig.core.config.value, client_keys=()))
        assert error_code(await rig.post(headers=BEARER)) == (401, "invalid_api_key")


async def test_a_stranger_is_refused_before_sending_a_body():
    asks = "expect: 100-continue\r\n"
    async with running(Worker(), api_key="k") as rig, await upload(rig, 99, b"", asks) as client:
        assert (await read_to_end(client)).startswith(b"HTTP/1.1 401")


async def test_a_rate_limit_counts_requests_and_not_attempts():
    keys = named(requests_per_second=0.001, burst=2)
    async with running(Worker(replies(503)), client_keys=keys) as rig:
        responses = [await rig.post(headers=BEARER) for _ in range(3)]
        assert [response.status for response in responses[:2]] == [503, 503]
        assert error_code(responses[2]) == (429, "rate_limit_exceeded")
        assert 1 < int(responses[2].headers["retry-after"]) <= 1000
        assert (await rig.post(headers={"x-api-key": "other"})).status == 503


@pytest.mark.parametrize("restart", [False, True])
async def test_a_keys_slot_lasts_as_long_as_its_request(restart):
    worker = Worker(streams(TOKEN, trio.Event()))
    async with running(worker, client_keys=named(max_concurrent_requests=1)) as rig:
        async with await upload(rig, 2, b"{}", "x-api-key: s3cret\r\n") as client:
            await read_until(client, TOKEN)
            refused = await rig.post(headers=BEARER)
            assert error_code(refused) == (429, "concurrency_limit_exceeded")
            assert refused.headers["retry-after"] == "1"
            if restart:
                assert await ask(rig.core.supervisor, lambda r: RestartChild("limiter", "drill", r))
        await rig.until_idle()
        worker.script = replies()
        assert [(await rig.post(headers=BEARER)).status for _ in range(2)] == [200, 200]


async def test_large_bodies_share_a_bound_that_small_ones_ignore():
    worker, large = Worker(hangs), "a" * 200_000
    async with running(worker, max_total_payload_size=300_000) as rig:
        late = await upload(rig, 200_000)  # a promise takes no room, and reserves none
        async with late, await rig.open(prompt=large):
            await until(lambda: worker.running)
            worker.script = replies()
            refused = await rig.post(prompt=large)
            assert error_code(refused) == (503, "too_many_large_requests")
            assert refused.headers["retry-after"] == "1"
            assert rig.metric("requests_total", route="other", model="", status="503", key="") == 1
            await late.send_all(large.encode())
            assert b"too_many_large_requests" in await read_to_end(late)
            assert (await rig.post(prompt="a" * 60_000)).status == 200
        await until(lambda: rig.metric("request_bytes_held") == 0)
        async with await upload(rig, 200_000, b" " * 100_000):
            await until(lambda: rig.metric("request_bytes_held") == 100_000)
        await until(lambda: rig.metric("request_bytes_held") == 0)
        assert (await rig.post(prompt=large * 2)).status == 200  # alone, any body may pass


async def test_progress_is_reported_to_a_policy_that_wants_it():
    gates = [trio.Event(), trio.Event()]
    worker = Worker(streams(TOKEN * 16, gates[0], TOKEN * 16, gates[1], TOKEN, DONE))
    settings = {"policy": "kv_cost", "policy_settings": {"router_track_output_blocks": True}}
    async with running(worker, **settings) as rig, await rig.open(stream=True) as client:
        for reports, gate in enumerate(gates, 1):
            await until(lambda reports=reports: len(rig.told(Progress)) == reports)
            gate.set()
        await read_to_end(client)
    assert [progress.output_tokens for progress in rig.told(Progress)] == [16, 32]


@pytest.mark.parametrize("level", ["debug", "info"])
async def test_each_request_has_one_line_and_failures_are_warnings(level):
    worker = Worker()
    scripts = [replies(), replies(400), replies(501), streams(TOKEN, end=False)]
    async with running(worker, client_keys=named(), log_level=level) as rig:
        with capture_logs() as lines:
            for number, worker.script in enumerate(scripts):
                await rig.post(headers={**BEARER, "x-request-id": f"r{number}"}, prompt="private")
            await until(lambda: any(line.get("request") == "r3" for line in lines))
    logged = [(x["request"], x["log_level"], x["status"]) for x in lines if "request" in x]
    quiet = [("r0", "debug", 200)] if level == "debug" else []
    assert logged == [*quiet, ("r1", "info", 400), ("r2", "warning", 501), ("r3", "warning", 200)]
    assert "team" in str(lines) and "s3cret" not in str(lines) and "private" not in str(lines)
