"""From the bodies that a real vLLM received to its tokens and its `cached_tokens`."""

import json
from base64 import b64decode

import pytest

from actors.blockkeys import root_key
from actors.indexer.index import Index
from actors.subscriber.normaliser import Normaliser
from tests.router.engines.canned import CAPTURES
from tests.router.prompts.builders import configured, keys, loaded, pools, worker

EVENTS = CAPTURES.parent / "vllm-events"
BLOCK = 32
RUNS = {
    "requests": (None, "int-hashes"),
    "requests-tools-template": (CAPTURES / "vllm" / "tools-template.jinja", "byte-hashes"),
}
# The events mislead here: a clear that is published late, and stores repeated without removals.
UNPREDICTABLE = {"requests": {"chat-after-reset", "chat-after-evictions"}}


def rows(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


@pytest.mark.parametrize("run", RUNS)
async def test_tokens_equal_the_engines(nursery, folder, run):
    prompts = await loaded(nursery, configured(folder, RUNS[run][0]))
    requests = rows(CAPTURES / "vllm" / f"{run}.jsonl")
    for row in requests:
        body = row["request"]
        untouched = json.dumps(body)
        prompt = await prompts.read(row["path"], body, pools(worker(), block_sizes=(1, BLOCK)))
        # The responses and messages rows restate the first chat, and report only a count.
        ids = row["token_ids"] or requests[0]["token_ids"]
        root = root_key(salt=body.get("cache_salt"))
        assert prompt.chains == {size: keys(ids, size, root) for size in (1, BLOCK)}, row["name"]
        assert (prompt.tokens, prompt.counted) == (len(ids), True)
        assert json.dumps(body) == untouched


@pytest.mark.parametrize("run", RUNS)
async def test_predictions_equal_cached_tokens(nursery, folder, run):
    template, events = RUNS[run]
    prompts = await loaded(nursery, configured(folder, template))
    pool = pools(worker(), block_sizes=(BLOCK,))
    index, normaliser = Index(2**30), Normaliser(0)
    index.follow(pool.targets)
    batches = [b64decode(row["frames"][-1]) for row in rows(EVENTS / events / "kv-frames.jsonl")]
    applied, wrong = 0, set()
    for row in rows(CAPTURES / "vllm" / f"{run}.jsonl"):
        while row["last_seq_before"] is not None and applied <= row["last_seq_before"]:
            for event in normaliser.apply(batches[applied]):
                index.apply(1, 0, event)
            applied += 1
        prompt = await prompts.read(row["path"], row["request"], pool)
        held = index.match(prompt).device
        predicted = min(0 if held is None else held[0], (prompt.tokens - 1) // BLOCK * BLOCK)
        if row["cached_tokens"] not in (None, predicted):
            wrong.add(row["name"])
    assert wrong == UNPREDICTABLE.get(run, set())
