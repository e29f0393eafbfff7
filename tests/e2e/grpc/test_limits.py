"""One client against the others, and an operator's mistakes, on a model with gRPC workers."""

import json
from io import BytesIO
from zipfile import ZipFile

import pytest
import trio
from msgspec.structs import replace

from messages.config import ClientKey, ModelSettings
from router.grpc.client import channel, connection
from router.process import threads
from router.prompts.exact import render_limits
from router.prompts.exact.local import LocalTokenizer
from tests.support.grpc import last_request, route, start_grpc_worker
from tests.support.sim.grpc_tokenizer import archive
from tests.support.waiting import eventually

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PLAIN = "{% for m in messages %}<|start|>{{ m.content }}{{ eos_token }}{% endfor %}"
QUADRATIC = (
    "{% for m in messages %}{% for other in messages %}{% if other.role == 'nobody' %}!{% endif %}"
    "{% endfor %}<|start|>{{ m.content }}{% endfor %}"
)
MANY = [{"role": "user", "content": "a"}] * 30_000
KEYS = tuple(ClientKey(name=name, key=name, isolate_cache=False) for name in "ab")
A, B = ({"authorization": f"Bearer {name}"} for name in "ab")


def with_template(folder, source, name="chat.jinja", **settings):
    (folder / name).write_text(source)
    return {"sim": ModelSettings(chat_template=str(folder / name), **settings)}


def tokenizer_in(folder):
    ZipFile(BytesIO(archive())).extractall(folder / "tokenizer")
    return str(folder / "tokenizer")


async def test_slow_chats_hold_up_no_other_key_and_stop_when_their_clients_leave(
    nursery, tmp_path, monkeypatch
):
    monkeypatch.setattr(threads, "MAX_CPU_SECS", 120)
    rendering, encode_chat = [], LocalTokenizer.encode_chat

    def watched(*arguments):
        rendering.append(None)
        try:
            return encode_chat(*arguments)
        finally:
            rendering.pop()

    monkeypatch.setattr(LocalTokenizer, "encode_chat", watched)
    models = with_template(tmp_path, QUADRATIC)
    cluster = await route(
        nursery, await start_grpc_worker(nursery), models=models, client_keys=KEYS
    )
    client = cluster.client
    async with trio.open_nursery() as slow:
        for _ in range(6):
            slow.start_soon(client.post, CHAT, client.chat_body(MANY), A)
        await eventually(lambda: len(rendering) == 4)
        await client.chat("Hi", B)
        assert len(rendering) == 4
        slow.cancel_scope.cancel()
    await eventually(lambda: not rendering)
    await client.chat("Hi", A)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("source", "messages", "limit"),
    [(QUADRATIC, MANY, "over 0.2 s"), (PLAIN, MANY[:200], "over 100000 characters")],
    ids=["time", "length"],
)
async def test_a_render_has_bounds(nursery, tmp_path, monkeypatch, source, messages, limit, whole):
    monkeypatch.setattr(threads, "MAX_CPU_SECS", 0.2)
    monkeypatch.setattr(render_limits, "MAX_CHARACTERS", 100_000)
    models = with_template(tmp_path, source)
    client = (await route(nursery, await start_grpc_worker(nursery), models=models)).client
    fields = {"add_special_tokens": whole, "chat_template_kwargs": {"eos_token": "x" * 1000}}
    reply = await client.post(CHAT, client.chat_body(messages, **fields))
    assert (reply.status, reply.json["error"]["code"]) == (400, "prompt_too_long")
    assert limit in reply.json["error"]["message"]
    await client.chat("Hi", **fields)


@pytest.mark.parametrize("other", [A, B])
async def test_a_batch_leaves_room_for_other_prompts_and_batches(nursery, monkeypatch, other):
    monkeypatch.setattr(channel, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(connection, "MAX_CALLS", 4)
    worker = await start_grpc_worker(nursery, speed=1)
    client = (await route(nursery, worker, client_keys=KEYS)).client
    batch = {"model": "sim", "prompt": ["a"] * 20, "max_tokens": 10_000, "ignore_eos": True}
    async with trio.open_nursery() as batches:
        batches.start_soon(client.post, COMPLETIONS, batch, A)
        await eventually(lambda: worker.engine.in_flight >= 8)
        with trio.fail_after(10):
            for prompt in ("a", ["a"] * 12):
                small = batch | {"prompt": prompt, "max_tokens": 1}
                assert (await client.post(COMPLETIONS, small, other)).status == 200
        await eventually(lambda: worker.engine.in_flight == 8)
        batches.cancel_scope.cancel()
    reply = await client.post(COMPLETIONS, batch | {"max_tokens": 1}, A)
    assert len(reply.json["choices"]) == 20


@pytest.mark.parametrize("adds_a_token", [False, True])
async def test_empty_prompts_are_served_if_they_have_a_token_and_else_refused(
    nursery, tmp_path, adds_a_token
):
    tokenizer = tokenizer_in(tmp_path)
    if adds_a_token:
        definition = json.loads((file := tmp_path / "tokenizer" / "tokenizer.json").read_text())
        start = {"id": "<|start|>", "ids": [257], "tokens": ["<|start|>"]}
        parts = [{"SpecialToken": {"id": start["id"], "type_id": 0}}]
        parts += [{"Sequence": {"id": "A", "type_id": 0}}]
        definition["post_processor"] = {
            "type": "TemplateProcessing",
            "single": parts,
            "pair": [*parts, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {start["id"]: start},
        }
        file.write_text(json.dumps(definition))
    models = {"sim": ModelSettings(tokenizer=tokenizer)}
    client = (await route(nursery, await start_grpc_worker(nursery), models=models)).client
    for prompt in ("", [""], ["", "some text"], ["some text", ""]):
        reply = await client.post(COMPLETIONS, {"model": "sim", "prompt": prompt})
        assert reply.status == (200 if adds_a_token else 400), (prompt, reply)
    for prompt in (None, [], [[]], [[], [1]], [[1], []], {}):
        reply = await client.post(COMPLETIONS, {"model": "sim", "prompt": prompt})
        assert reply.status == 400, (prompt, reply)
    for messages in (None, [], [{}], [[]], ""):
        reply = await client.post(CHAT, {"model": "sim", "messages": messages})
        assert reply.status == 400, (messages, reply)
    for message in ({"role": ""}, {"role": "user", "content": ""}, {"role": "", "content": []}):
        await client.chat([message])


@pytest.mark.parametrize("bad", ["{% broken", "", "{{ 1 // 0 }}"])
@pytest.mark.parametrize("new_file", [False, True])
@pytest.mark.parametrize("configured", ["never", "always", "from then on"])
async def test_a_bad_template_on_reload_leaves_the_working_one(
    nursery, tmp_path, configured, new_file, bad
):
    later = {} if configured == "never" else {"tokenizer": tokenizer_in(tmp_path)}
    models = with_template(tmp_path, PLAIN, **later if configured == "always" else {})
    cluster = await route(nursery, worker := await start_grpc_worker(nursery), models=models)

    async def tokens():
        await cluster.client.chat("Hi")
        return last_request(worker)["tokenized"]

    async def told():
        findings = (await cluster.admin.get("/status")).json["findings"]
        return [each["detail"] for each in findings if each["cause"] == "tokenizer"]

    def reload(source):
        models = with_template(tmp_path, source, "new" if new_file else "chat.jinja", **later)
        cluster.core.config.publish(replace(cluster.core.config.value, models=models))

    before = await tokens()
    reload(bad)
    await eventually(told)
    assert "stays in use" in (await told())[0]
    assert await tokens() == before
    assert (await cluster.client.get("/readiness")).status == 200

    async def mended():
        return not await told() and await tokens() != before

    reload("New. " + PLAIN)
    await eventually(mended)


async def test_an_engine_that_restarts_with_a_new_template_gets_that_ones_tokens(nursery):
    cluster = await route(nursery, worker := await start_grpc_worker(nursery))

    async def tokens():
        reply = await cluster.client.post(CHAT, cluster.client.chat_body("Hi"))
        return reply.status == 200 and last_request(worker)["tokenized"]

    async def has_changed():
        return await tokens() not in (False, before)

    before = await eventually(tokens)
    await worker.server.stop()
    with ZipFile(BytesIO(archive())) as old, ZipFile(buffer := BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, "New. " + PLAIN if name.endswith(".jinja") else old.read(name))
    worker.engine.archive = buffer.getvalue()
    assert not await tokens()
    await worker.server.start()
    await eventually(has_changed)
