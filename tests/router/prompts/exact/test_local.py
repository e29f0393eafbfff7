"""The configured tokenizer: loading, reuse of earlier turns, and failure."""

import shutil
import threading

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from actors.blockkeys import chain, pack_tokens
from actors.runtime.snapshots import Published
from messages.config import Config
from router.prompts import chains
from router.prompts.chains import chain_of_pieces
from router.prompts.exact.local import LocalTokenizer
from router.prompts.exact.markers import choose_marker
from router.prompts.exact.samples import SAMPLES
from router.prompts.exact.template import ChatTemplate
from router.prompts.turn_cache import TurnCache
from tests.router.engines.canned import MODEL, Canned, captured, reply
from tests.router.prompts.builders import (
    CHAT,
    COMPLETIONS,
    chat,
    configured,
    keep_up,
    loaded,
    pools,
    reader,
    until,
    worker,
)

POOL = pools(worker(), block_sizes=(16,))
TEXT = "A bicycle has two wheels and a chain. " * 40
FRAGMENTS = [
    TEXT * 4,
    " ",
    "\n",
    "  \n",
    "'s",
    "12",
    "世界🚲",
    "<|im_",
    "<|im_start|>",
    "<|im_end|>",
    "|>",
]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), min_size=1, max_size=8),
    st.sampled_from([3000, 2**20]),
)
def test_tokens_in_pieces_equal_tokens_of_the_whole(local, turns, cache_bytes):
    cache = TurnCache(cache_bytes)
    for length in range(1, len(turns) + 1):
        body = chat(*turns[:length])
        with cache.memo() as memo:
            tokens = b"".join(local.encode_chat(local.template_for(body), body, "vllm", memo, 0))
        assert tokens == local.encode(local.render(body, "vllm"), False)
        assert cache.bytes <= cache_bytes


def test_known_pieces_give_the_same_keys_and_are_not_hashed_again(monkeypatch):
    cache, hashed = TurnCache(2**24), []
    monkeypatch.setattr(chains, "chain", lambda *args: hashed.append(args[0]) or chain(*args))
    for size, root in ((1, 0), (16, 0), (16, 7)):
        for length in (0, 127, 128, 2048, 20_000, 20_100):
            tokens = pack_tokens(n % 128 for n in range(length))
            hashed.clear()
            with cache.memo() as memo:
                pieces = [tokens[at : at + 4 * 333] for at in range(0, len(tokens), 4 * 333)]
                keys = chain_of_pieces(pieces, size, root, memo)
            assert keys == chain(tokens, 4 * size, root)
        assert sum(map(len, hashed)) < len(tokens) / 10


async def test_a_further_turn_tokenizes_only_the_end(nursery, folder, monkeypatch):
    prompts = await loaded(nursery, configured(folder))
    encoded, encode = [], LocalTokenizer.encode

    def counting(self, text, add_special_tokens):
        encoded.append(len(text))
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(LocalTokenizer, "encode", counting)
    turns = [f"{n} {TEXT}" for n in range(91)]
    first = await prompts.read(CHAT, chat(*turns[:-2]), POOL)
    whole = sum(encoded)
    encoded.clear()
    second = await prompts.read(CHAT, chat(*turns), POOL)
    assert first.tokens > 32000 and sum(encoded) < whole / 10
    assert second.chains[16][: len(first.chains[16])] == first.chains[16]
    encoded.clear()
    await prompts.read(CHAT, chat(*turns[:-2], cache_salt="another client"), POOL)
    assert sum(encoded) == whole


@pytest.mark.parametrize(
    ("tokens", "marker"),
    [
        ([("<a>", {}), ("<b>", {})], "<a>"),
        ([("<a>", {"lstrip": True}), ("<b>", {})], "<b>"),
        ([("<a>", {"single_word": True})], None),
        ([("<a>", {}), ("x<a>", {})], None),
        ([("<a>", {}), ("x<", {})], None),
    ],
)
def test_text_is_cut_only_where_that_is_safe(tokens, marker):
    added = [AddedToken(text, normalized=False, **flags) for text, flags in tokens]
    assert choose_marker(added, "<a>one<a>two<b>") == marker


async def test_a_hung_tokenizer_falls_back_and_holds_up_nothing_else(nursery, folder, monkeypatch):
    prompts = await loaded(nursery, configured(folder, timeout=0.1))
    release, entered, results = threading.Event(), [], []
    monkeypatch.setattr(ChatTemplate, "render", lambda *_: (entered.append(1), release.wait(60)))

    async def ask():
        results.append(await prompts.read(CHAT, chat(TEXT), POOL))

    try:
        async with trio.open_nursery() as askers:
            for _ in range(20):
                askers.start_soon(ask)
        assert (await prompts.read(COMPLETIONS, {"prompt": [7] * 200_000}, POOL)).chains
        assert len(entered) <= 4
    finally:
        release.set()
    assert [(bool(each.rough), each.chains) for each in results] == [(True, {})] * 20


async def test_what_the_template_cannot_take_is_routed_by_text(nursery, folder):
    prompts = await loaded(nursery, configured(folder))
    for body in (
        chat(TEXT, 5),
        chat(TEXT, chat_template="{{ 1 }}"),
        chat(TEXT, chat_template_kwargs=7),
        chat(TEXT, tools=[1]),
    ):
        prompt = await prompts.read(CHAT, body, POOL)
        assert prompt.rough and not prompt.chains and not prompt.counted


async def test_tokenizers_follow_reloads(nursery, folder, tmp_path):
    config = Published(configured(tmp_path / "absent"))
    prompts = reader(config)
    assert not prompts.ready
    keep_up(nursery, prompts)
    await until(lambda: prompts.ready)
    assert prompts.status() == {MODEL: f"failed: {tmp_path / 'absent'} is not a folder"}
    config.publish(configured(folder))
    await until(lambda: prompts.status() == {MODEL: "loaded"})
    assert (await prompts.read(CHAT, chat(TEXT), POOL)).counted
    config.publish(Config())
    assert prompts.ready and prompts.status() == {}


async def test_without_a_template_only_chats_go_to_a_worker(nursery, folder, tmp_path):
    shutil.copy(f"{folder}/tokenizer.json", tmp_path)
    prompts = await loaded(nursery, configured(tmp_path))
    server = await Canned({"/tokenize": captured("vllm", "tokenize-chat")}).start(nursery)
    pool = pools(worker(1, server.url), block_sizes=(16,))
    assert (await prompts.read(COMPLETIONS, {"prompt": TEXT}, pool)).counted
    assert (await prompts.read(CHAT, chat(TEXT), pool)).tokens == 131
    assert all(body.get("prompt") != TEXT for body in server.bodies)


def test_a_template_file_overrides_the_tokenizers_settings(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    assert LocalTokenizer(str(tmp_path)).render(chat("Hi"), "vllm") == "<|im_start|>Hi"


async def test_a_reload_reads_edited_files_again(nursery, folder, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("one")
    config = Published(configured(folder, template))
    prompts = reader(config)
    keep_up(nursery, prompts)
    await until(lambda: prompts.ready)

    async def tokens():
        return (await prompts.read(CHAT, chat("Hi"), POOL)).tokens

    assert await tokens() == 1
    template.write_text("one two three")
    config.publish(configured(folder, template))
    with trio.fail_after(60):
        while await tokens() != 3:
            assert prompts.ready
    template.write_text("{% broken")
    config.publish(configured(folder, template))
    await until(lambda: prompts.status()[MODEL].startswith("failed"))


def test_an_edited_tokenizer_is_outdated(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    local = LocalTokenizer(str(tmp_path))
    assert not local.is_outdated()
    (tmp_path / "tokenizer_config.json").write_text("{}")
    assert local.is_outdated()


@pytest.mark.parametrize("another_agrees", [False, True])
async def test_a_tokenizer_that_every_worker_contradicts_is_set_aside(
    nursery, folder, local, tmp_path, another_agrees
):
    ids = list(memoryview(local.encode(SAMPLES["plain text"]["prompt"], True)).cast("I"))
    with_bos = reply({"tokens": [1, *ids]})
    answers = (with_bos, reply({"tokens": ids}) if another_agrees else with_bos)
    servers = [await Canned({"/tokenize": answer}).start(nursery) for answer in answers]
    pool = pools(*(worker(n, each.url) for n, each in enumerate(servers)), block_sizes=(16,))
    shutil.copy(f"{folder}/tokenizer.json", tmp_path)
    prompts = await loaded(nursery, configured(tmp_path))
    assert (await prompts.read(COMPLETIONS, {"prompt": "Hi"}, pool)).tokens == 1
    await until(
        lambda: len(servers[1].paths) > 1 if another_agrees else prompts.status()[MODEL] != "loaded"
    )
    assert ("disagrees with the engine on plain text" in prompts.status()[MODEL]) != another_agrees
    tokens = (await prompts.read(COMPLETIONS, {"prompt": "Hi"}, pool)).tokens
    assert tokens == (1 if another_agrees else len(ids) + 1)


async def test_a_restart_of_the_upkeep_keeps_the_tokenizer_and_follows_reloads(folder, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("one")
    prompts = reader(config := Published(configured(folder)))
    async with trio.open_nursery() as nursery:
        keep_up(nursery, prompts)
        await until(lambda: prompts.ready)
        nursery.cancel_scope.cancel()
    config.publish(configured(folder, template))
    async with trio.open_nursery() as nursery:
        keep_up(nursery, prompts)
        with trio.fail_after(60):
            while (await prompts.read(CHAT, chat("Hi"), POOL)).tokens != 1:
                assert prompts.status() == {MODEL: "loaded"}
        nursery.cancel_scope.cancel()
