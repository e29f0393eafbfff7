"""What is made of a body without any tokenizer."""

import gc
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trio import run

from actors.blockkeys import root_key
from tests.router.prompts.builders import (
    CHAT,
    COMPLETIONS,
    chat,
    keys,
    pools,
    reader,
    shared,
    until,
    worker,
)

TEXT = "A bicycle has two wheels and a chain. " * 40
IDS = list(range(300))
TOOLS = [{"type": "function", "function": {"name": "stock"}}]


async def read(body, path=CHAT, pool=None, **options):
    return await reader().read(path, body, pool or pools(), **options)


async def test_without_an_index_there_are_only_sizes_and_a_head():
    pool = pools(block_sizes=(16,), indexed=False)
    prompt = await read({"prompt": TEXT}, COMPLETIONS, pool)
    assert (prompt.tokens, prompt.characters, prompt.counted) == (380, 1520, False)
    assert (prompt.rough, prompt.chains) == ([], {})
    assert (await read({"prompt": TEXT + "more"}, COMPLETIONS, pool)).head == prompt.head
    assert (await read({"prompt": "Oh. " + TEXT}, COMPLETIONS, pool)).head != prompt.head
    assert (await read({"prompt": ""}, COMPLETIONS, pool)).head is None


@pytest.mark.parametrize("repeats", [1, 400])  # the longer is hashed in a thread
async def test_a_conversation_keeps_its_blocks_as_it_grows(repeats):
    first = await read(chat(TEXT * repeats, tools=TOOLS))
    second = await read(chat(TEXT * repeats, "Yes.", TEXT, tools=TOOLS))
    assert len(second.rough) > shared(first, second) == len(first.rough) > 0


async def test_what_separates_caches_separates_blocks():
    system = {"messages": [{"role": "system", "content": TEXT}]}
    bodies = [chat(TEXT), system, chat(TEXT, tools=TOOLS), chat(TEXT, lora_path="b")]
    bodies += [chat(TEXT, cache_salt="a"), chat(TEXT, cache_salt="b"), chat(TEXT, extra_key="a")]
    prompts = [await read(body) for body in bodies]
    prompts.append(await read(chat(TEXT), adapter="a"))
    prompts.append(await reader(seed=5).read(CHAT, chat(TEXT), pools()))
    assert len({prompt.rough[0] for prompt in prompts}) == len(prompts)
    assert prompts[-1].head != prompts[-2].head


async def test_one_conversation_has_the_same_blocks_in_every_api():
    part = {"type": "text", "text": TEXT, "cache_control": {"type": "ephemeral"}}
    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1"}
    plain = chat(TEXT)
    plain["messages"].insert(0, {"role": "system", "content": "Be brief."})
    system = [billing, {"type": "text", "text": "Be brief."}]
    responses = await read({"instructions": "Be brief.", "input": TEXT}, "/v1/responses")
    messages = await read(chat([part], system=system), "/v1/messages", pools(worker()))
    assert responses.rough == messages.rough == (await read(plain)).rough != []


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (COMPLETIONS, "prompt"),
        ("/v1/embeddings", "input"),
        ("/generate", "input_ids"),
        ("/inference/v1/generate", "token_ids"),
    ],
)
async def test_ids_are_used_as_given(path, field):
    body = {field: IDS, "cache_salt": "s"}
    prompt = await read(body, path, pools(block_sizes=(16, 64)), adapter="a", stated_tokens=9)
    root = root_key("a", "s")
    assert prompt.chains == {16: keys(IDS, 16, root), 64: keys(IDS, 64, root)}
    assert (prompt.rough, prompt.tokens_per_rough_block) == (keys(IDS, 64, root), 64)
    assert (prompt.tokens, prompt.counted, prompt.characters) == (300, True, 0)


async def test_a_million_ids():
    ids = list(range(1_000_000))
    prompt = await read({"prompt": ids}, COMPLETIONS, pools(block_sizes=(16,)))
    assert (prompt.tokens, prompt.chains) == (1_000_000, {16: keys(ids, 16)})


async def test_a_batch_is_placed_by_its_first_prompt_and_sized_by_all():
    ids = await read({"prompt": [IDS, [1, 2]]}, COMPLETIONS, pools(block_sizes=(16,)))
    assert (ids.tokens, ids.chains) == (302, {16: keys(IDS, 16)})
    one = await read({"text": TEXT}, "/generate")
    two = await read({"text": [TEXT, TEXT]}, "/generate")
    assert (two.rough, two.tokens_per_rough_block) == (one.rough, one.tokens_per_rough_block)
    assert (two.tokens, two.characters) == (2 * one.tokens, 2 * one.characters)


@pytest.mark.parametrize(("stated", "believed"), [(1, 256), (128, 128), (999_999_999, 2**20)])
async def test_stated_tokens_are_believed_within_reason(stated, believed):
    prompt = await read({"prompt": "x" * 1024}, COMPLETIONS, stated_tokens=stated)
    assert (prompt.tokens, prompt.stated_tokens) == (believed, stated)


async def test_stated_tokens_scale_the_blocks():
    prompt = await read({"prompt": "x" * 1024}, COMPLETIONS, stated_tokens=1000)
    assert (prompt.tokens, prompt.counted, prompt.tokens_per_rough_block) == (1000, False, 250)


async def test_rerank_counts_each_document_with_the_query():
    body = {"query": TEXT, "documents": [TEXT, {"text": TEXT}]}
    assert (await read(body, "/v1/rerank")).characters == 4 * len(TEXT)


@pytest.mark.parametrize(
    "part",
    [
        lambda name: {"type": "image_url", "image_url": {"url": "data:," + "A" * 9999 + name}},
        lambda name: {"image_url": name},
        lambda name: {"type": "input_audio", "input_audio": {"data": name}},
        lambda name: {"type": "hologram", "text": "same", "source": name},
        lambda name: {"type": "tool_result", "content": [{"type": "image", "source": name}]},
    ],
)
async def test_media_earn_credit_only_for_the_same_media(part):
    text = {"type": "text", "text": TEXT}
    cat, again, dog = [
        await read(chat([text, part(name), text]), pool=pools(block_sizes=(16,)))
        for name in ("cat", "cat", "dog")
    ]
    assert cat == again and cat.chains == {}
    assert 0 < shared(cat, dog) * cat.tokens_per_rough_block <= len(TEXT) / 4


async def test_media_beside_ids_leave_nothing_in_common():
    cat, dog = [
        await read({"input_ids": IDS, "image_data": name}, "/generate", pools(block_sizes=(16,)))
        for name in ("cat", "dog")
    ]
    assert (shared(cat, dog), cat.chains) == (0, {})


@pytest.mark.parametrize("repeats", [1, 400])
async def test_the_body_is_let_go_without_a_collection(repeats):
    class Tracked(list):
        pass

    prompts, body = reader(), {"messages": Tracked(chat(TEXT * repeats)["messages"])}
    watcher = weakref.ref(body["messages"])
    gc.disable()
    try:
        prompt = await prompts.read(CHAT, body, pools(block_sizes=(16,)))
        del body
        await until(lambda: watcher() is None)
    finally:
        gc.enable()
    assert prompt.rough


def nested(depth):
    value = "x"
    for _ in range(depth):
        value = [{"role": "user", "content": value, "name": "n"}]
    return value


@pytest.mark.parametrize(
    "body",
    [
        {"messages": nested(5000)},
        {"messages": [[]] * 300_000},
        {"messages": [{}] * 5000},
        {"prompt": [1, -1]},
        {"prompt": [1, 2**40]},
        {"prompt": [1, "a"]},
        {"prompt": [[]]},
        {"prompt": ["", "a"]},
    ],
    ids=range(8),
)
async def test_hostile_bodies_are_still_routed(body):
    prompt = await read(body, pool=pools(block_sizes=(16,)))
    assert prompt.tokens >= 1 and prompt.chains == {}


WORDS = st.sampled_from(
    [
        *("messages", "prompt", "input", "text", "role", "content", "type", "tools", "system"),
        *("tool_calls", "query", "documents", "image_data", "cache_salt", "extra_key", "user", ""),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from([CHAT, COMPLETIONS, "/v1/responses", "/v1/messages"]),
    st.dictionaries(WORDS, VALUES, max_size=4),
)
def test_any_json_gives_a_prompt(path, body):
    prompt = run(read, body, path, pools(block_sizes=(1,)))
    assert prompt.tokens >= 1 and prompt.characters >= 0 and prompt.tokens_per_rough_block > 0


async def test_a_responses_input_may_be_one_object():
    message = {"role": "user", "content": TEXT}
    one, listed = [await read({"input": each}, "/v1/responses") for each in (message, [message])]
    assert one == listed and one.rough


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "url": "data:image/png;base64," + "QUJD" * 10**5},
        {"type": "image_generation_call", "result": "QUJD" * 10**5},
    ],
)
async def test_an_image_in_a_rare_form_is_not_sized_as_text(part):
    assert (await read(chat([part]))).tokens < 1000
