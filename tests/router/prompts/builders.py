"""Pools, readers and bodies for the prompt tests."""

import json
from contextlib import suppress

import trio

from actors.blockkeys import chain, pack_tokens
from actors.runtime.mailbox import Mailbox
from actors.runtime.snapshots import Published
from messages.config import Config, ModelSettings, WorkerSpec
from messages.fleet import Fleet, IndexerAddress, ModelPools, Target, Worker, WorkerFacts
from router.apis import find_endpoint
from router.apis.body import decoded_body
from router.http.client import HttpClient
from router.process.threads import working_for
from router.prompts import Prompts
from tests.router.engines.canned import MODEL

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
_UNUSED = Mailbox(1)


def worker(id=1, url="http://unused.invalid", framework="vllm", **spec):
    return Worker(
        id=id,
        incarnation=0,
        spec=WorkerSpec(url=url, **spec),
        origin="config",
        facts=WorkerFacts(framework=framework),
        tracker=_UNUSED,
        subscriber=_UNUSED,
    )


def pools(*workers, block_sizes=(), indexed=True):
    return ModelPools(
        name=MODEL,
        targets=tuple(Target(each, 0) for each in workers),
        pools={},
        block_sizes=block_sizes,
        indexer=IndexerAddress(_UNUSED, _UNUSED) if indexed else None,
    )


class Reader(Prompts):
    async def read(self, path, fields, pools, tenant="", **options):
        working_for.set(tenant)
        raw = b""
        with suppress(RecursionError):
            raw = json.dumps(fields).encode()
        body = decoded_body(find_endpoint("POST", path)[0], raw, fields)
        return await super().read(body, pools, **options)


def reader(config=None, seed=0, timeout=60):
    config = config or Published(Config(tokenize_timeout_secs=timeout))
    return Reader(config, HttpClient(config), seed)


def configured(tokenizer, template=None, timeout=60):
    settings = ModelSettings(tokenizer=str(tokenizer), chat_template=template and str(template))
    return Config(models={MODEL: settings}, tokenize_timeout_secs=timeout)


async def loaded(nursery, config):
    prompts = reader(Published(config))
    keep_up(nursery, prompts)
    await until(lambda: prompts.ready)
    assert prompts.status() == {MODEL: "loaded"}
    return prompts


async def until(condition):
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.005)


def chat(*contents, **fields):
    roles = ("user", "assistant")
    turns = [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]
    return {"model": MODEL, "messages": turns, **fields}


def keys(ids, size, root=0):
    return chain(pack_tokens(ids), 4 * size, root)


def shared(one, other):
    """How many leading rough blocks two prompts have in common."""
    return sum(a == b for a, b in zip(one.rough, other.rough, strict=False))


def keep_up(nursery, prompts):
    for run in prompts.upkeep(Published(Fleet())).values():
        nursery.start_soon(run)
