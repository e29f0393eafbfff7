"""The rows that fill the real daemon's index through websocket feeds."""

import os
import signal
import time
from statistics import median

from tests.bench.cpu import rig
from tests.bench.cpu.figures import Figure, growth
from tests.bench.cpu.rig import FEW, MANY, OURS, Invalid, Window
from tests.bench.cpu.workers import MODEL

_BLOCKS = 5_000_000
_PAUSE_FILE = rig.OUTPUT / "pause"


def _fill(router, blocks, feeds, **order):
    """Publishes new blocks, and keeps routing requests until the index has taken them all."""
    due = router.metric("index_applied_blocks_total") + blocks
    router.workers.publish(blocks=blocks // feeds, feeds=feeds, **order)
    waits = []

    def route_and_look():
        for _ in range(5):
            began = time.monotonic()
            rig.call(f"{router.url}/v1/completions", {"model": MODEL, "prompt": [1] * 1024})
            waits.append(time.monotonic() - began)
            time.sleep(0.01)
        return router.metric("index_applied_blocks_total") >= due

    began = time.monotonic()
    rig.wait_until(route_and_look, "the index to fill", every=0)
    return time.monotonic() - began, waits


def _check_holds(router, blocks):
    if (held := router.metric("index_blocks")) < blocks:
        raise Invalid(f"the index holds {held:,.0f} of {blocks:,} blocks")


def feed(repeats):
    """8 websocket feeds into the index, while requests are routed"""
    rates, clock_rates, waits, cpu_growth, memory_growth = [], [], [], [], []
    for _ in range(repeats):
        with rig.router(OURS, FEW, feeds=True) as router:
            empty, window = rig.resident_bytes(router.pid), Window(router)
            _fill(router, _BLOCKS // 10, FEW)
            tenth, tenth_memory = window.close()["cpu"], rig.resident_bytes(router.pid) - empty
            secs, waited = _fill(router, _BLOCKS * 9 // 10, FEW)
            cpu, memory = window.close()["cpu"], rig.resident_bytes(router.pid) - empty
            _check_holds(router, _BLOCKS)
        rates.append(_BLOCKS / cpu)
        clock_rates.append(_BLOCKS * 0.9 / secs)
        waits.append(max(waited) * 1e3)
        cpu_growth.append(cpu / tenth)
        memory_growth.append(memory / tenth_memory)
    yield Figure("blocks a second of CPU", rates, "/s", ">=", 500_000)
    yield Figure("blocks a second by the clock", clock_rates, "/s")
    yield Figure("the slowest request meanwhile; none failed", waits, "ms")
    for name, ratios in (("CPU", cpu_growth), ("memory", memory_growth)):
        yield growth(f"{name}, 5 million blocks against 500,000", 1, median(ratios))


def _ask_stopwatch(router, order):
    _PAUSE_FILE.unlink(missing_ok=True)
    os.kill(router.pid, order)
    rig.wait_until(_PAUSE_FILE.exists, "the stopwatch", 20, 0.02)
    return float(_PAUSE_FILE.read_text())


def _longest_pause_ms(router):
    return _ask_stopwatch(router, signal.SIGUSR1) * 1e3


def _settle(router):
    """Waits out the index's upkeep, which may start a second after a change."""

    def quiet():
        before = rig.cpu_secs(router.pid)
        time.sleep(0.3)
        return rig.cpu_secs(router.pid) - before < 0.06

    time.sleep(1.1)
    rig.wait_until(quiet, "the index's upkeep", 30, 0)


def _index_of(size):
    os.environ["PAUSE_FILE"] = str(_PAUSE_FILE)
    with rig.router(OURS, size, feeds=True, module="tests.bench.cpu.watched") as router:

        def pause(cause, *target):
            longest = [_longest_pause_ms(router)]
            return Figure(f"{size:,} workers: longest pause, {cause}", longest, "ms", *target)

        _longest_pause_ms(router)  # start-up does not count
        router.metric("index_blocks")
        yield pause("a scrape of /metrics")
        _fill(router, _BLOCKS, size)
        _check_holds(router, _BLOCKS)
        yield pause("filling, with scrapes", "<=", 50)
        os.kill(router.pid, signal.SIGALRM)
        time.sleep(0.5)
        yield pause("a full collection", "<=", 50)
        router.workers.publish(blocks=_BLOCKS // size, feeds=1, snapshot=True)
        _settle(router)
        yield pause("a feed's snapshot", "<=", 50)
        rig.call(f"{router.admin_url}/workers/{size}", method="DELETE")
        _settle(router)
        yield pause("removing a worker", "<=", 50)
        rig.call(f"{router.workers.urls[0]}/drop")
        rig.wait_until(lambda: router.workers.counts()["feeds"] == size - 1, "the feeds to return")
        _settle(router)
        yield pause("all feeds dropping and connecting", "<=", 50)
        garbage = [_ask_stopwatch(router, signal.SIGWINCH)]
        yield pause("a thaw")
        yield Figure(f"{size:,} workers: garbage that the thaw freed", garbage, "objects")
        peak = rig.resident_bytes(router.pid, "VmHWM") / 1e6
        yield Figure(f"{size:,} workers: the daemon's peak memory", [peak], "MB", "<", 1000)


def index(repeats):
    """An index of 5 million blocks; a pause is the CPU time of one turn of the event loop"""
    yield from _index_of(FEW)
    yield from _index_of(MANY)
