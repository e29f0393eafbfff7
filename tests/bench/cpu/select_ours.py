"""Selects through the actors of a whole daemon: `python -m ... CONFIG PREFIX_JSON`.

Prints "ready" once every worker's feed has shown the prefix. Then for each line of input, a
number of seconds, it selects that long and prints how often.
"""

import json
import sys
import tomllib
from itertools import count
from pathlib import Path

import msgspec
import trio

from actors.runtime.replies import ask
from messages.cache import InspectIndex
from messages.config import Config
from messages.routing import Booking, Request
from router.apis import find_endpoint
from router.apis.body import decoded_body
from router.daemon import serve
from router.http.client import HttpClient
from router.process.garbage_collection import keep_collections_short
from router.process.logs import configure_logs
from router.prompts import Prompts
from tests.bench.cpu.workers import BLOCK_SIZE, MODEL

_AT_ONCE = 32
_SETTLE_SECS = 3  # in the wake of 4,000 feeds' burst, the indexer may miss its deadline
_COMPLETION, _ = find_endpoint("POST", "/v1/completions")
_numbers = count()


async def select(core, prompts, prefix, until, done):
    while trio.current_time() < until:
        number = next(_numbers)
        body = decoded_body(_COMPLETION, b"", {"prompt": [*prefix, number, *prefix[1:]]})
        prompt = await prompts.read(body, core.fleet.value.models[MODEL])
        with core.attempt() as attempt:
            booking = await attempt.select(Request(id=str(number), model=MODEL, prompt=prompt))
            assert isinstance(booking, Booking), booking
            assert booking.cached_tokens == len(prefix), booking.cached_tokens
            attempt.finish("cancelled")  # as the selection API frees a reservation
        done.append(number)


async def all_hold(core, blocks):
    pools = core.fleet.value.models.get(MODEL)
    if not pools or len(pools.targets) < len(core.config.value.workers):
        return False
    status = await ask(pools.indexer.queries, InspectIndex, 30)
    return status.applied_blocks >= blocks * len(pools.targets)


async def main(config, prefix):
    async with trio.open_nursery() as nursery:
        core = (await nursery.start(serve, config)).core
        keep_collections_short()  # as `warmroute serve` does at this point
        prompts = Prompts(core.config, HttpClient(core.config))
        while not await all_hold(core, len(prefix) // BLOCK_SIZE):
            await trio.sleep(0.2)
        await trio.sleep(_SETTLE_SECS)
        print("ready", flush=True)
        while line := await trio.to_thread.run_sync(sys.stdin.readline):
            until, done = trio.current_time() + float(line), []
            async with trio.open_nursery() as callers:
                for _ in range(_AT_ONCE):
                    callers.start_soon(select, core, prompts, prefix, until, done)
            print(len(done), flush=True)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    configure_logs("warning")
    settings = tomllib.loads(Path(sys.argv[1]).read_text()) | {"port": 0, "admin_port": 0}
    trio.run(main, msgspec.convert(settings, Config), json.loads(sys.argv[2]))
