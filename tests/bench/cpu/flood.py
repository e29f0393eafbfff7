"""The row whose feeds never stop storing new blocks. Run as a module, it is their workers."""

import json
import select
import sys
from contextlib import contextmanager

import msgspec

from messages.cache import MAX_KEYS_PER_EVENT, Stored
from messages.feed import MAX_FEED_MESSAGE_BYTES, PublisherStatus, Update
from tests.bench import peers
from tests.bench.cpu import rig
from tests.bench.cpu.figures import Figure
from tests.bench.cpu.rig import FEW, OURS
from tests.bench.cpu.workers import BLOCK_SIZE, MODEL, Workers

_LIVE = PublisherStatus(state="live", block_size=BLOCK_SIZE, heard_ranks=(0,))
_MOST_EVENTS = MAX_FEED_MESSAGE_BYTES // (9 * MAX_KEYS_PER_EVENT + 64)  # that fit in one update
_TURNOVERS = 4


class FloodingWorkers(Workers):
    """From /publish on, each feed sends an update of so many full events whenever it can."""

    events = 0

    def publish(self, events):
        self.events = events
        for connection in self.feeds:
            self.poller.modify(connection.sock, select.EPOLLIN | select.EPOLLOUT)

    def flush(self, connection):
        super().flush(connection)
        if self.events and connection in self.feeds and not connection.unsent:
            keys = self.random.random_raw((self.events, MAX_KEYS_PER_EVENT)).tolist()
            events = [Stored(0, "device", each) for each in keys]
            update = Update(epoch=0, seq=next(connection.seq), status=_LIVE, events=events)
            data = msgspec.msgpack.encode(update)
            size = (
                b"\x7e" + len(data).to_bytes(2)
                if len(data) < 2**16
                else b"\x7f" + len(data).to_bytes(8)
            )
            connection.unsent.append(b"\x82" + size + data)
            self.poller.modify(connection.sock, select.EPOLLIN | select.EPOLLOUT)


@contextmanager
def _router(budget_mb):
    port, admin_port = peers.free_port(), peers.free_port()
    command = [sys.executable, "-m", "router", "serve", "--index-memory-mb", budget_mb]
    command += ["--port", port, "--admin-port", admin_port, "--state-dir", "off", "--config"]
    with rig.program(sys.executable, "-m", __name__) as flooding:
        workers = rig.Workers(json.loads(flooding.stdout.readline()), flooding.pid)
        command.append(workers.config_file(feeds=True))
        with peers.serving(command, port, rig.OUTPUT / "flood.log") as (url, process):
            router = rig.Router(OURS, url, process.pid, f"http://127.0.0.1:{admin_port}", workers)
            live = 'kv_event_feeds{state="live"}'
            rig.wait_until(lambda: router.ready_workers() == router.metric(live) == FEW, "feeds")
            yield router


def peak(budget_mb, events):
    """Peak memory above the idle daemon's, in budgets, once the index has turned over."""
    with _router(budget_mb) as router:
        idle = rig.resident_bytes(router.pid)
        router.workers.publish(events=events)

        def turned_over():
            rig.call(f"{router.url}/v1/completions", {"model": MODEL, "prompt": [1] * 1024})
            shed = router.metric("index_shed_blocks_total")
            return shed > _TURNOVERS * router.metric("index_blocks")

        rig.wait_until(turned_over, "the index to turn over")
        return (rig.resident_bytes(router.pid, "VmHWM") - idle) / 2**20 / budget_mb


def flood(repeats):
    """Peak memory above idle, over index_memory_mb, while 8 feeds never stop storing new blocks"""
    for budget_mb, events, name in (
        (64, 1, "updates as a bridge sends them"),
        (256, 1, "updates as a bridge sends them"),
        (256, _MOST_EVENTS, "the largest updates allowed"),
    ):
        peaks = [peak(budget_mb, events) for _ in range(repeats)]
        yield Figure(f"{budget_mb} MB, {name}", peaks, "times", "<=", 1.2)


if __name__ == "__main__":
    flooding = FloodingWorkers(FEW)
    print(json.dumps(flooding.urls), flush=True)
    flooding.run()
