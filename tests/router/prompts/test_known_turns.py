"""A chat that is read with the turn cache gives just what reading all of it gives."""

import json
import random

import pytest

from router.apis import find_endpoint
from router.gateway.accept import decode
from router.http.wire import RefusalError
from router.process.threads import working_for
from router.prompts import Prompts
from router.prompts.exact.local import LocalTokenizer
from router.prompts.media.blobs import abridged
from router.prompts.turn_cache import TurnCache
from tests.router.prompts.builders import CHAT, configured, loaded, pools, reader, worker
from tests.support.paths import FIXTURES

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
TEMPLATE = FIXTURES / "captures/vllm/tools-template.jinja"
WORDS = [
    "wheel ",
    "chain\n",
    '"}],[{',
    "\\",
    "é世🚲",
    "<|im_start|>",
    "<|im_",
    "\t",
    '"messages":[',
]
MARK = {"cache_control": {"type": "ephemeral"}}
ROOMY = 2_000_000


def words(chance, most=1500):
    return "".join(chance.choices(WORDS, k=chance.randrange(1, most)))


def step(chance, path):
    """An answer with a call, and its result; or an answer and a question."""
    said, result, call_id = words(chance, 50), words(chance), f"c{chance.random()}"
    given = {"n": chance.choice([1, 1.0, True, "1"])}
    if chance.random() < 0.3:
        return [{"role": "assistant", "content": said}, {"role": "user", "content": result}]
    if path == MESSAGES:
        use = {"type": "tool_use", "id": call_id, "name": "f", "input": given}
        output = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        thought = {"type": "thinking", "thinking": said}
        return [
            {"role": "assistant", "content": [thought, use]},
            {"role": "user", "content": [output]},
        ]
    function = {"name": "f", "arguments": json.dumps(given)}
    if path == RESPONSES:
        output = {"type": "function_call_output", "call_id": call_id, "output": result}
        return [{"type": "function_call", "call_id": call_id, **function}, output]
    calls = [{"id": call_id, "type": "function", "function": function}]
    answer = {"role": "assistant", "content": said, "tool_calls": calls}
    return [answer, {"role": "tool", "tool_call_id": call_id, "content": result}]


def tool(chance, path):
    named, schema = {"name": "f", "description": words(chance, 60)}, {"type": "object"}
    if path == MESSAGES:
        return named | {"input_schema": schema}
    named |= {"parameters": schema}
    return {"type": "function"} | (named if path == RESPONSES else {"function": named})


def edit(chance, path, body, turns):
    at = chance.randrange(len(turns))
    match chance.randrange(16):
        case 0:
            del turns[at]
        case 1:
            turns[at] = {"role": chance.choice(["user", "system"]), "content": words(chance)}
        case 2:
            body["tools"] = [tool(chance, path) for _ in range(chance.randrange(3))]
        case 3:
            body["instructions" if path == RESPONSES else "system"] = words(chance)
        case 4:
            body["cache_salt"] = chance.choice([None, "a", "b"])
        case 5:
            turns.append({"role": "assistant", "content": "So"})
        case 6:
            billing = {"type": "text", "text": f"x-anthropic-billing-header: {at}\nkept"}
            turns[at] = {"role": "user", "content": [billing]}
        case 7 | 8 if len(turns) > 52:  # late, since no later turn can be tokenized
            image = {"type": "image", "source": {"data": "A" * chance.choice([9, 70_000])}}
            turns[at] = chance.choice([7, [], {"role": "user", "content": [image]}])


def with_moving_mark(turns):
    """Claude Code marks the last block of its last message."""
    *earlier, last = turns
    if isinstance(last, dict) and isinstance(last.get("content"), list):
        last = last | {"content": [*last["content"][:-1], last["content"][-1] | MARK]}
    return [*earlier, last]


def conversation(seed, path):
    """The bodies of one client's turns."""
    chance, field = random.Random(seed), "input" if path == RESPONSES else "messages"
    style = {"ensure_ascii": chance.random() < 0.5}
    style |= chance.choice([{}, {"separators": (",", ":")}, {"indent": "\t \r"}])
    name = chance.choice([field, f"\\u{ord(field[0]):04x}{field[1:]}"])
    decoy = chance.choice(["", f'"{field}":[1,2],', f'"x":{{"{field}":[1,2]}},'])
    body = {"model": "m", "tools": [tool(chance, path)]}
    turns = [{"role": "user", "content": words(chance)}]
    for number in range(30):
        turns += step(chance, path)
        if number >= 18:
            edit(chance, path, body, turns)
            rest = json.dumps(body, **style)[1:-1]
            listed = f'"{name}" : {json.dumps(with_moving_mark(turns), **style)}'
            yield f" {{{decoy}{','.join(chance.sample([rest, listed], 2))}}}\n".encode()


async def decoded(path, body, cache):
    return await decode.decode_body(find_endpoint("POST", path)[0], {}, body, ROOMY, cache)


def whole(self, template, chat, framework, memo, root):
    text, appended = template.render(chat, framework)
    return [self.encode(text, False) + self.encode(appended, False)]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize("seed", range(4))
async def test_every_turn_is_read_as_it_is_whole(nursery, folder, monkeypatch, path, seed):
    prompts = await loaded(nursery, configured(folder, TEMPLATE))
    cache = prompts.turn_cache = TurnCache(2**24 if seed else 100_000)
    vllm, sglang = (pools(worker(framework=f), block_sizes=(16,)) for f in ("vllm", "sglang"))
    split = exact = 0
    for body in conversation(f"{seed}{path}", path):
        plain = json.loads(abridged(body))
        for pool in (vllm, sglang, pools(indexed=False)):
            fields = await decoded(path, body, prompts.turn_cache)
            prompt = await Prompts.read(prompts, fields, pool)
            assert json.dumps(fields.whole()) == json.dumps(plain)
            with monkeypatch.context() as unaided:
                unaided.setattr(prompts, "turn_cache", TurnCache())
                unaided.setattr(LocalTokenizer, "encode_chat", whole)
                assert prompt == await prompts.read(path, plain, pool)
            split += len(fields.turns) > 1
            exact += prompt.counted
    assert split > 20 and exact and cache.bytes <= (2**24 if seed else 100_000)


def long_chat(*more, turns=60, **fields):
    messages = [{"role": "user", "content": f"{n} {'wheel ' * 600}"} for n in range(turns)]
    text = json.dumps(fields | {"messages": messages}).encode()
    return b",".join([text[:-2], *more]) + b"]}"


async def test_only_the_end_is_decoded_and_only_for_the_same_tenant_and_salt(monkeypatch):
    prompts, sizes, real = reader(), [], decode._decoded
    monkeypatch.setattr(decode, "_decoded", lambda t: sizes.append(len(t)) or real(t))

    async def share_decoded(body, tenant):
        sizes.clear()
        working_for.set(tenant)
        fields = await decoded(CHAT, body, prompts.turn_cache)
        assert (await Prompts.read(prompts, fields, pools())).rough
        return sum(sizes) / len(body)

    assert await share_decoded(long_chat(), "a") > 0.99
    assert await share_decoded(long_chat(turns=62), "a") < 0.15
    assert await share_decoded(long_chat(), "b") > 0.99
    assert await share_decoded(long_chat(cache_salt="s"), "a") > 0.99


@pytest.mark.parametrize(
    "odd",
    [
        *(b'"\xff"', b'"\\ud800"', b"NaN", b"1e999", b"", b'"\n"', b"{]", b"1]} {[1"),
        *(b"[" * depth + b"]" * depth for depth in (126, 127, 5000)),
        *(b"[]," * 50_000 + b"1", b"[%b1]" % (b"[]," * 50_000), b'1],"messages":[2,3'),
        *(b'1],"tools":' + b"[" * depth + b"]" * (depth - 1) for depth in (127, 128)),
    ],
    ids=lambda odd: f"{odd[:9]}{len(odd)}",
)
async def test_an_odd_end_of_a_known_chat_is_judged_as_in_a_new_one(odd, monkeypatch):
    async def outcome():
        try:
            return json.dumps((await decoded(CHAT, long_chat(odd), cache)).whole())
        except RefusalError as refusal:
            return refusal.body

    await decoded(CHAT, long_chat(), cache := TurnCache())
    outcomes = [await outcome(), await outcome()]
    monkeypatch.setattr(decode, "LARGE_BYTES", 0)
    assert outcomes == [await outcome()] * 2


def test_a_tenant_that_floods_the_cache_loses_only_its_own_entries():
    cache = TurnCache(100_000)

    def memo_of(tenant):
        token = working_for.set(tenant)
        memo = cache.memo()
        working_for.reset(token)
        return memo

    with memo_of("quiet") as memo:
        memo.get("key", bytes, 30_000)
    for number in range(100):
        with memo_of("flood") as memo:
            memo.get(number, bytes, number * 2000)
        assert cache.bytes <= 100_000
    assert (memo_of("quiet").peek("key"), memo_of("flood").peek("key")) == (bytes(30_000), None)
