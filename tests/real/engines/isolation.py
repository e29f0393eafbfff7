"""A router with several keys before one engine, and what a key can tell of another's prompt."""

import json
import random
import re
from contextlib import contextmanager
from typing import NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

from tests.real.engines.servers import MODEL, Router

BODIES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/completion": lambda text: {"prompt": text},
    "/v1/embeddings": lambda text: {"input": text},
}
_KEYS = {"a": 'cache_group = "g"', "a2": 'cache_group = "g"', "b": "", "c": "isolate_cache = false"}
_CACHED = re.compile(r'"(?:cached_tokens|cache_read_input_tokens|cache_n)": ?(\d+)')
_chance = random.Random(1)


class Reply(NamedTuple):
    cached: int
    predicted: int
    text: str


def new_prompt():
    return " ".join(str(_chance.randrange(100)) for _ in range(40))


@contextmanager
def with_keys(folder, *engines, settings=""):
    """The keys a and a2 form a group, b is isolated by default, and c uses the common cache."""
    config = f"{settings}\nworker_urls = {json.dumps([each.url for each in engines])}\n"
    for name, setting in _KEYS.items():
        config += f'[[client_keys]]\nname = "{name}"\nkey = "{name}"\n{setting}\n'
    with Router(folder, config) as router:
        router.wait_ready("/readiness")
        router.wait_for(available=True)
        yield router


def ask(router, key, path, text, **fields):
    body = {"model": MODEL, "max_tokens": 1} | BODIES[path](text) | fields
    headers = {"content-type": "application/json", "x-api-key": key}
    request = Request(router.url + path, json.dumps(body).encode(), headers)
    with build_opener(ProxyHandler({})).open(request, timeout=300) as reply:
        text, predicted = reply.read().decode(), reply.headers["x-warmroute-cached-tokens"]
    return Reply(max(map(int, _CACHED.findall(text)), default=0), int(predicted), text)
