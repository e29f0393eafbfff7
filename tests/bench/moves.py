"""The pause that a client sees when its stream moves: `python -m tests.bench.moves`.

The router and two simulated engines are processes of their own. The pause is the longest between
two events. The prefill is the time to the first token of as many prompts, as long and as new, that
go straight to the second engine.
"""

import argparse
import json
import secrets
import sys
import tempfile
from contextlib import ExitStack, suppress
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean, median

import trio

from router.http.client import HttpError
from router.sim.tokenizer import OUTPUT_TEXT
from tests.bench.soak.programs import Process, hold_a_port
from tests.support.client import Client, document
from tests.support.command import warmroute
from tests.support.streams import CHAT, MESSAGES, RESPONSES, body_for, heard
from tests.support.waiting import eventually

LOADS = ((CHAT, 200, 1), (CHAT, 8000, 1), (CHAT, 100_000, 1), (CHAT, 2000, 32))
LOADS += ((MESSAGES, 8000, 1), (RESPONSES, 8000, 1))  # each with its tokens and its streams
PROMPTS = {tokens: document("story", tokens) for _, tokens, _ in LOADS}
ANSWER_TOKENS = 150


class Fleet:
    def __init__(self, folder, held, nursery):
        port, admin_port, *ports = (hold_a_port(held).getsockname()[1] for _ in range(4))
        self.first, self.second = urls = [f"http://127.0.0.1:{each}" for each in ports]
        simulator = [sys.executable, "-m", "router.sim", "--engines", "1", "--feed", "none"]
        self.programs = [
            Process([*simulator, "--settings", json.dumps({"port": each})], folder / "engines.log")
            for each in ports
        ]
        flags = ("--port", port, "--admin-port", admin_port, "--health-check-interval-secs", 1)
        serve = warmroute("serve", *flags, "--state-dir", "off", "--worker-urls", *urls)
        self.programs.append(Process(serve, folder / "router.log"))
        self.client, self.admin = (
            Client(nursery, f"http://127.0.0.1:{each}", timeout=120) for each in (port, admin_port)
        )
        self.direct = Client(nursery, self.second, timeout=120)

    async def patch(self, url, **fields):
        assert (await self.admin.request("PATCH", f"/workers?url={url}", fields)).status == 200

    async def are_ready(self):
        await trio.sleep(0.2)
        with suppress(HttpError):
            workers = (await self.admin.get("/workers")).json["workers"]
            return len(workers) == 2 and all(each["status"] == "ready" for each in workers)

    async def pause(self, cause, path, tokens, streams):
        await eventually(self.are_ready, 120)
        await self.patch(self.second, draining=True)
        times = [[] for _ in range(streams)]
        async with trio.open_nursery() as clients:
            for each in times:
                clients.start_soon(listen, self.client, path, tokens, ANSWER_TOKENS, each)
            await self.all_flow(times)
            marks = [len(each) - 1 for each in times]
            if cause == "kill":
                await self.programs[0].kill()
            else:
                await self.patch(self.first, moving=True)
        await (
            self.programs[0].start() if cause == "kill" else self.patch(self.first, draining=False)
        )
        since = (each[mark:] for each, mark in zip(times, marks, strict=True))
        return fmean(max(later - earlier for earlier, later in pairwise(each)) for each in since)

    async def all_flow(self, times):
        await eventually(lambda: all(len(each) > 5 for each in times), 120)
        await self.patch(self.second, draining=False)
        await trio.sleep(0.1)

    async def prefill(self, path, tokens, streams):
        times, began = [[] for _ in range(streams)], trio.current_time()
        async with trio.open_nursery() as clients:
            for each in times:
                clients.start_soon(listen, self.direct, path, tokens, 1, each)
        return fmean(each[0] - began for each in times)


async def listen(client, path, tokens, limit, times):
    """Notes when each token comes."""
    body = body_for(path, limit, secrets.token_hex(8) + PROMPTS[tokens])
    async with client.open("POST", path, body) as reply:
        while not (reply.body and reply.is_complete):
            size = len(reply.body)
            await reply.read_more()
            if OUTPUT_TEXT.encode() in reply.body[size:]:
                times.append(trio.current_time())
    assert heard(path, reply.events).text == OUTPUT_TEXT * limit


async def measure(folder, repeats):
    with ExitStack() as held:
        async with trio.open_nursery() as nursery:
            fleet = Fleet(folder, held, nursery)
            try:
                for program in fleet.programs:
                    await program.start()
                for load, cause in product(LOADS, ("kill", "drain")):
                    pause = median([await fleet.pause(cause, *load) for _ in range(repeats)])
                    await eventually(fleet.are_ready, 120)
                    prefill = median([await fleet.prefill(*load) for _ in range(repeats)])
                    print(
                        "{:22}{:>7} tokens {:>3} streams".format(*load),
                        f"{cause:6} pause {pause * 1e3:6.0f} ms, prefill {prefill * 1e3:6.0f} ms,",
                        f"beyond it {(pause - prefill) * 1e3:4.0f} ms",
                        flush=True,
                    )
            finally:
                for program in fleet.programs:
                    await program.kill()
                nursery.cancel_scope.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        trio.run(measure, Path(folder), parser.parse_args().repeats)


if __name__ == "__main__":
    main()
