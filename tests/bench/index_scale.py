"""Measures the indexer actor at scale: memory, blocks a second, query time and the longest pause.

Run it from the checkout: python -m tests.bench.index_scale --blocks 5000000 --workers 4000
"""

import argparse
import gc
import resource
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import trio
from trio.testing import wait_all_tasks_blocked

from actors.indexer import run_indexer
from actors.mailbox import Mailbox, Published, ask
from messages.cache import CacheEvents, DumpIndex, InspectIndex, Removed, Stored
from messages.config import Config
from messages.routing import Prompt
from tests.actors.indexer.builders import fleet_of, index_of, routed, targets_of, worker

EVENT_KEYS = 250
EVENTS_PER_MESSAGE = 4


def fresh_keys(seed: int, count: int) -> list[int]:
    return np.random.PCG64(seed).random_raw(count).tolist()


class Pauses(trio.abc.Instrument):
    """The longest turn of the loop, in CPU time so that other programs do not count."""

    def __init__(self) -> None:
        self.longest = 0.0
        self._began = time.thread_time()

    def after_io_wait(self, timeout: float) -> None:
        self._began = time.thread_time()

    def before_io_wait(self, timeout: float) -> None:
        self.longest = max(self.longest, time.thread_time() - self._began)

    @contextmanager
    def phase(self, name: str, blocks: int = 0) -> Iterator[None]:
        self.longest, began = 0.0, time.thread_time()
        yield
        self.before_io_wait(0)
        spent = time.thread_time() - began
        rate = f"{blocks / spent:>10,.0f} blocks/s" if blocks else f"{spent:>10.2f} s       "
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{name:<22}{rate}  longest pause {self.longest * 1e3:5.1f} ms  peak {peak:,.0f} MiB")


async def measure_actor(blocks: int, worker_count: int, rounds: int, budget_mb: int) -> None:
    workers = [worker(id) for id in range(worker_count)]
    queries, events = Mailbox(1024), Mailbox(64)
    fleet, config = Published(fleet_of(workers)), Published(Config(index_memory_mb=budget_mb))
    pauses = Pauses()
    trio.lowlevel.add_instrument(pauses)
    size = EVENT_KEYS * EVENTS_PER_MESSAGE
    messages = blocks // size

    async def feed(kind: type[Stored | Removed], number: int) -> None:
        keys = fresh_keys(number, size)
        parts = [kind(0, "device", keys[at : at + EVENT_KEYS]) for at in range(0, size, EVENT_KEYS)]
        await events.send(CacheEvents(number % worker_count, 0, parts))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_indexer, "m", queries, events, fleet, config, Mailbox(1))
        with pauses.phase("collect when empty"):
            gc.collect()
        await trio.lowlevel.checkpoint()
        with pauses.phase("fill", blocks):
            for number in range(messages):
                await feed(Stored, number)
            await wait_all_tasks_blocked()
        for start in range(0, rounds * messages, messages):
            with pauses.phase("replace every block", 2 * blocks):
                for number in range(start, start + messages):
                    await feed(Removed, number)
                    await feed(Stored, number + messages)
                await wait_all_tasks_blocked()
        print(await ask(queries, InspectIndex))
        with pauses.phase("collect garbage"):
            gc.collect()
        await trio.lowlevel.checkpoint()
        with pauses.phase("dump 100,000 blocks"):
            await ask(queries, lambda reply: DumpIndex(reply, 100_000), timeout=60)
        with pauses.phase("remove a worker"):
            fleet.publish(fleet_of(workers[1:]))
            await ask(queries, InspectIndex)
            await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()


def measure_calls(worker_count: int) -> None:
    def report(name: str, calls: Iterator[object], count: int) -> None:
        began = time.thread_time()
        deque(calls, maxlen=0)
        print(f"{name:<46}{(time.thread_time() - began) / count * 1e6:8.1f} us")

    workers = [worker(id, capacity=100_000) for id in range(worker_count)]
    index, shared = index_of(workers), fresh_keys(0, 256)
    for each in workers:
        index.apply(each.id, 0, Stored(0, "device", shared))
        index.record(routed(each.id, shared[:64], 64.0), 0.0)
    for name, prompt in (
        ("match 256 keys that all hold", Prompt(tokens=4096, chains={16: shared})),
        ("and 64 rough keys too", Prompt(tokens=4096, chains={16: shared}, rough=shared[:64])),
    ):
        report(name, (index.match(prompt) for _ in range(2000)), 2000)
    for length in (16, 200, 2000):
        fresh = [routed(0, fresh_keys(length + seed, length), 64.0) for seed in range(500)]
        report(f"record {length} new keys, evicting", (index.record(r, 0.0) for r in fresh), 500)
    again = routed(0, fresh_keys(1, 1500), 64.0)
    report("record 1,500 known keys", (index.record(again, 0.0) for _ in range(2000)), 2000)
    rebuilt = [targets_of(workers) for _ in range(20)]
    report("follow a rebuilt tuple of targets", map(index.follow, rebuilt), 20)
    fewer = [targets_of(workers[gone:]) for gone in range(1, 5)]
    report("follow the loss of a worker", map(index.follow, fewer), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=5_000_000)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1, help="times that every block is replaced")
    parser.add_argument("--budget-mb", type=int, default=Config().index_memory_mb)
    options = parser.parse_args()
    trio.run(measure_actor, options.blocks, options.workers, options.rounds, options.budget_mb)
    measure_calls(options.workers)


if __name__ == "__main__":
    main()
