"""What a running warmroute shows its users, as one line for each promise.

A line's last word is the name that it promises.
"""

import json
import re

import trio
from prometheus_client.parser import text_string_to_metric_families

from tests.released.programs import listed, serving
from tests.support.client import document
from tests.support.cluster import start_worker
from tests.support.command import warmroute
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
KEY = {"authorization": "Bearer client-key"}
POSTED = """
    /v1/chat/completions /v1/completions /v1/responses /v1/messages /generate /inference/v1/generate
    /invocations /completion /infill /v1/embeddings /v2/embed /embedding /encode /pooling /rerank
    /v1/rerank /v2/rerank /reranking /score /v1/score /classify /v1/classify /tokenize /detokenize
    /apply-template /v1/messages/count_tokens /v1/audio/transcriptions /v1/audio/translations
    /v1/audio/speech /v1/responses/input_tokens
"""
STORED = (
    *("GET /v1/responses/r", "DELETE /v1/responses/r", "POST /v1/responses/r/cancel"),
    "GET /v1/responses/r/input_items",
)
HEADERS = (
    *({"x-prompt-tokens": "many"}, {"x-warmroute-max-wait-secs": "soon"}),
    *({"x-warmroute-require-labels": "absent"}, {"x-warmroute-prefer-labels": "a;weight=heavy"}),
    *({"x-warmroute-pin-worker": "first"}, {"x-warmroute-pin-rank": "first"}),
    *({"x-warmroute-allow-workers": "all"}, {"x-warmroute-priority": "high"}),
    *({"x-warmroute-strict-priority": "high"}, {"x-warmroute-class": "absent"}),
    {"x-warmroute-pin-worker": "1", "x-warmroute-allow-workers": "2"},
    *({"authorization": "Bearer wrong"}, {"authorization": "", "x-api-key": "client-key"}),
    *({"authorization": "Bearer slow-key"},) * 2,
    *({"x-session-id": "s"}, {"content-encoding": "unheard-of"}),
)
PROMPT = {"token_ids": list(range(200))}
ADMIN = (
    *("GET /workers", "GET /workers/1", "GET /workers/99", "GET /supervisor", "GET /cluster"),
    *("GET /explanations", "GET /explanations/asked", "GET /explanations/absent", "GET /absent"),
    *("GET /loads", "GET /ready", "GET /dump", "GET /sessions/s/lineage", "PUT /workers"),
    *("GET /", "GET /sessions/absent/lineage", "DELETE /reservations/absent"),
    *("GET /discovery", "GET /status", "GET /queue", "GET /supervisor/crashes?actor=selector"),
    *("GET /remote_index", "GET /index/feeds", "GET /workers?url=http://absent"),
    ("POST /explain", {"messages": [{"role": "user", "content": "Hello"}]}),
    *(("POST /select", PROMPT), ("POST /select", {}), ("POST /overlap_scores", PROMPT)),
    ("POST /potential_loads", PROMPT),
    *(("POST /select_and_reserve", PROMPT | {"selection_id": "r"}),) * 2,
    *("POST /reservations/r/prefill_complete", "POST /reservations/r/output_block"),
    *("DELETE /reservations/r?attempt=999999", "DELETE /reservations/r"),
    ("POST /reservations", {"selection_id": "absent"}),
    *(("POST /workers", {"url": "ftp://a"}), ("POST /workers", b"{")),
    *(("PATCH /workers/2", {"draining": True}), "DELETE /workers/2"),
    *(("POST /supervisor/restart", {"name": n}) for n in ("absent", "historian", "limiter")),
)


async def observe(nursery, folder, store):
    workers = [await start_worker(nursery, speed=50) for _ in range(2)]
    (folder / "found.json").write_text("[]")
    settings = f"""
        api_key = "client-key"
        admin_token = "admin-token"
        allow_pin_headers = true
        allow_priority_headers = true
        session_lineage = true
        metrics_by_worker = true
        tokenize_timeout_secs = 10
        cluster.url = "{store.url}"
        client_keys = [{{name = "slow", key = "slow-key", requests_per_second = 0.001}}]
        discovery = [{{file = "{folder}/found.json"}}]
        models.sim.shares = {{"track=canary" = 0.1}}
    """
    async with serving(nursery, folder, settings + listed(workers)) as router:
        admin = router.admin
        admin.headers["authorization"] = "Bearer admin-token"

        async def feeds_are_live():
            shown = (await admin.get("/workers")).json["workers"]
            return all(each["feed_trusted"] and each["reported_load"] for each in shown)

        await eventually(feeds_are_live)
        seen = {line async for line in _gateway(router.client)}
        for command in ("status", "check"):
            words = warmroute(command, "--json", "--config", router.config)
            done = await trio.run_process(words, capture_stdout=True, check=False)
            seen.update(_fields(f"warmroute {command} prints", json.loads(done.stdout)))
        seen.update([line async for line in _admin(admin)])
        # An engine is no bridge, so this feed fails.
        no_bridge = workers[0].url.replace("http", "ws")
        await admin.request("PATCH", "/workers/1", {"kv_events": no_bridge})

        async def is_degraded():
            return (await admin.get("/workers/1")).json["degraded"]

        seen.add(f"degraded by {(await eventually(is_degraded))['cause']}")
        return seen | set(_metrics(await admin.get("/metrics")))


async def _gateway(client):
    for route in (*(f"POST {path}" for path in POSTED.split()), *STORED):
        reply = await client.request(*route.split(), {"model": "absent"}, KEY)
        if b"route_not_found" not in reply.body and reply.status != 405:
            yield f"gateway serves {route}"
    for path in ("/health", "/readiness", "/v1/models", "/v1/models/sim", "/absent", CHAT):
        for line in _reply(f"gateway GET {path}", await client.get(path, KEY)):
            yield line
    chat = client.chat_body(document("a", 300), stream=False)
    cases = {f"{each} #{number}": (chat, each) for number, each in enumerate(HEADERS)}
    cases |= {
        "a chat": (chat, {"x-request-id": "asked"}),
        "a stream": (client.chat_body("Hello"), {}),
        "no JSON": (b"{", {}),
        "deep JSON": (b'{"a":' + b"[" * 500 + b"]" * 500 + b"}", {}),
        "an unknown model": (chat | {"model": "absent"}, {}),
        "a number for a model": (chat | {"model": 1}, {}),
    }
    for name, (body, headers) in cases.items():
        reply = await client.post(CHAT, body, KEY | headers)
        for line in _reply(f"gateway, {name}", reply, fields=reply.status != 200):
            yield line


async def _admin(admin):
    for call in ADMIN:
        route, body = (call, b"") if isinstance(call, str) else call
        for line in _reply(f"admin {route}", await admin.request(*route.split(), body)):
            yield line
    for header in ({"origin": "http://elsewhere"}, {"sec-fetch-site": "cross-site"}):
        for line in _reply(f"admin, {header}", await admin.get("/workers", header)):
            yield line
    for line in _metrics(await admin.get("/metrics")):
        yield line
    for line in _operations((await admin.get("/openapi.json")).json):
        yield line


def _metrics(reply):
    text = reply.body.decode()
    yield from (
        f"{kind} {name}" for name, kind in re.findall(r"# TYPE warmroute_(\w+) (\w+)", text)
    )
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if not sample.name.endswith("_created"):
                yield from (f"{family.name} has the label {label}" for label in sample.labels)


def _reply(name, reply, fields=True):
    yield f"{name} answers {reply.status}"
    yield from (f"{name} has {h}" for h in reply.headers if re.match("x-|retry-|allow", h))
    if fields and "json" in reply.headers.get("content-type", ""):
        if reply.status >= 400 and "error" in reply.json:
            yield f"{name} is refused with {reply.json['error']['code']}"
        elif not name.startswith("admin"):  # whose fields are all in its OpenAPI document
            yield from _fields(name, reply.json)


def _fields(name, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{name} {key}"
            if key not in ("failures", "crashes", "findings"):  # what these hold is down to chance
                yield from _fields(f"{name} {key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(name, item)


def _operations(openapi):
    def schema(name, node):
        if "$ref" in node:
            yield from schema(name, openapi["components"]["schemas"][node["$ref"].split("/")[-1]])
        yield from (f"{name} may be {value}" for value in node.get("enum", ()))
        for key, inner in node.get("properties", {}).items():
            yield f"{name} {key}"
            yield from schema(f"{name} {key}", inner)
        for inner in (*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")):
            if isinstance(inner, dict):
                yield from schema(name, inner)

    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            name = f"openapi {method} {path}"
            yield from (f"{name} {each['in']} {each['name']}" for each in operation["parameters"])
            bodies = {**operation["responses"], "body": operation.get("requestBody", {})}
            del bodies["default"]
            if path.startswith("/workers") and (method, path) != ("get", "/workers"):
                bodies = {"body": bodies["body"]}  # they answer with a worker, as that list has it
            for part, body in bodies.items():
                for content in body.get("content", {}).values():
                    yield from schema(f"{name} {part}", content["schema"])
