"""Provokes the refusals that take a limit or a fault, as one line for each."""

import json
import re

import trio

from tests.released.programs import listed, serving
from tests.support.cluster import start_worker
from tests.support.sim.engine import Fault
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
HELLO = {"model": "sim", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
ENDLESS = HELLO | {"max_tokens": 50_000, "stream": True}
TOKENS = {"model_name": "sim", "token_ids": [1, 2, 3]}

LIMITS = """
admin_token = "admin"
allow_kv_transfer_fields = false
allow_priority_headers = true
max_payload_size = 480_000
max_total_payload_size = 200_000
max_json_values = 145_000
max_connections = 12
client_head_timeout_secs = 1
first_byte_timeout_secs = 2
retry_max_retries = 1
worker_max_concurrent_requests = 1
queue_size = 1
queue_timeout_secs = 1
models.absent = {}
client_keys = [
    {name = "any", key = "any"},
    {name = "one", key = "one", max_concurrent_requests = 1},
    {name = "few", key = "few", tokens_per_minute = 1},
    {name = "picky", key = "picky", models = ["other"]},
    {name = "apart", key = "apart", isolate_cache = true},
]
"""


async def refusals(nursery, folder):
    worker = await start_worker(nursery, "none", speed=1)
    others = [
        await start_worker(nursery, "none", model="paired", framework="sglang", role="prefill"),
        await start_worker(nursery, "none", model="paired", framework="sglang", role="decode"),
    ]
    async with serving(nursery, folder, LIMITS + listed([worker, *others])) as router:
        router.client.headers["x-api-key"] = "any"
        router.admin.headers["authorization"] = "Bearer admin"
        kinds = (_by_content, _by_framing, _by_worker, _by_load, _by_stopping)
        seen = [each for provoke in kinds async for each in provoke(router, worker)]
    seen += [each async for each in _over_grpc(nursery, folder)]
    return {
        f"{place} answers {status} with {json.loads(body)['error']['code']}"
        for place, status, body in seen
    }


async def _over_grpc(nursery, folder):
    workers = [await start_worker(nursery, "none", model=name, grpc=True) for name in ("sim", "b")]
    async with serving(nursery, folder, 'models.b.tokenizer = "/absent"\n' + listed(workers)) as it:
        yield await _post(it.client, {"model": "sim", "query": "a"}, "/rerank")
        yield await _post(it.client, HELLO | {"n": 0})
        yield await _post(it.client, HELLO | {"model": "b"})


async def _post(client, body, path=CHAT, **headers):
    reply = await client.post(path, body, {k.replace("_", "-"): v for k, v in headers.items()})
    return ("admin" if "authorization" in client.headers else "gateway"), reply.status, reply.body


async def _by_content(router, worker):
    client, admin = router.client, router.admin
    yield await _post(client, {"messages": HELLO["messages"]})
    yield await _post(client, HELLO | {"model": "absent"})
    yield await _post(client, HELLO | {"kv_transfer_params": {"a": 1}})
    yield await _post(client, HELLO | {"many": [0] * 150_000})
    yield await _post(client, HELLO | {"large": "a" * 500_000})
    preflight = {"origin": "http://elsewhere.example", "access-control-request-method": "POST"}
    refused = await client.request("OPTIONS", CHAT, headers=preflight)
    yield "gateway", refused.status, refused.body
    yield await _post(client, HELLO, x_api_key="picky")
    yield await _post(client, HELLO | {"cache_salt": 1}, x_api_key="apart")
    yield await _post(client, {"model": "sim", "input": "a"}, "/v1/audio/speech", x_api_key="apart")
    background = {"model": "sim", "input": "a", "background": True}
    yield await _post(client, background, "/v1/responses", x_api_key="few")
    await client.post(CHAT, HELLO, {"x-api-key": "few"})
    yield await _post(client, HELLO, x_api_key="few")
    yield await _post(client, {"model": "paired", "prompt": [[1]] * 70_000}, "/v1/completions")
    paired = await client.post(CHAT, HELLO | {"model": "paired"})
    assert "x-warmroute-prefill-worker" in paired.headers
    yield await _post(admin, TOKENS | {"model_name": "unknown"}, "/select")
    yield await _post(admin, TOKENS | {"token_ids": [0] * 150_000}, "/select")
    lineage = await admin.get("/sessions/s/lineage")
    yield "admin", lineage.status, lineage.body


async def _sent(router, data):
    async with await trio.open_tcp_stream("127.0.0.1", router.port) as stream:
        await stream.send_all(data)
        head, _, body = (await stream.receive_some()).partition(b"\r\n\r\n")
    return "gateway", int(re.search(rb" (\d+)", head)[1]), body


async def _by_framing(router, worker):
    head = b" HTTP/1.1\r\nhost: a\r\nx-api-key: any\r\n"
    yield await _sent(router, b"GET / HTTP/1.1\r\n\r\n")
    yield await _sent(router, b"GET / HTTP/2.0\r\nhost: a\r\n\r\n")
    yield await _sent(router, b"GET /" + head)
    yield await _sent(router, b"GET /" + head + b"long: " + b"a" * 100_000 + b"\r\n\r\n")
    upgrade = b"connection: upgrade\r\nupgrade: websocket\r\n\r\n"
    yield await _sent(router, b"GET /v1/responses" + head + upgrade)

    half = b"POST /v1/completions" + head + b"content-length: 190000\r\n\r\n" + b" " * 150_000
    streams = [await trio.open_tcp_stream("127.0.0.1", router.port)]
    await streams[0].send_all(half)
    await trio.sleep(0.2)
    yield await _post(router.client, HELLO | {"large": "a" * 150_000})
    streams += [await trio.open_tcp_stream("127.0.0.1", router.port) for _ in range(12)]
    yield await _sent(router, b"GET /health" + head + b"\r\n")
    for stream in streams:
        await stream.aclose()
    await trio.sleep(0.2)


async def _by_worker(router, worker):
    worker.engine.faults.append(Fault(cut_after_tokens=0))
    worker.engine.faults.append(Fault(cut_after_tokens=0))
    yield await _post(router.client, HELLO)
    worker.engine.faults.clear()
    worker.engine.faults.append(Fault(hold=trio.Event()))
    yield await _post(router.client, ENDLESS)


async def _by_load(router, worker):
    client, admin = router.client, router.admin

    async def is_queued():
        return (await admin.get("/queue")).json["queued"]

    async with client.open("POST", CHAT, ENDLESS, {"x-api-key": "one"}):
        yield await _post(client, HELLO, x_api_key="one")
        yield await _post(client, HELLO)
        yield await _post(admin, TOKENS, "/select")
        yield await _post(admin, TOKENS, "/select_and_reserve")
        async with await trio.open_tcp_stream("127.0.0.1", router.port) as waiting:
            body = json.dumps(HELLO)
            head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\nx-api-key: any\r\n"
            await waiting.send_all(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
            await eventually(is_queued)
            yield await _post(client, HELLO)


async def _by_stopping(router, worker):
    async with router.client.open("POST", CHAT, ENDLESS):
        router.process.terminate()

        async def is_unready():
            reply = await router.client.get("/readiness")
            return reply.status == 503 and reply

        yield "gateway", 503, (await eventually(is_unready)).body
        yield await _post(router.client, HELLO)
