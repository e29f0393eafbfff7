"""The rows that load the gateway: requests, chunks, large fleets and open streams."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median
from urllib.parse import urlsplit

from tests.bench.cpu import rig
from tests.bench.cpu.figures import Figure, growth, interleaved
from tests.bench.cpu.rig import FEW, MANY, OURS, ROUTERS, Invalid, Window
from tests.bench.cpu.workers import EVENT

_CHAT_BYTES = 4096
_AT_ONCE = 32


def load(router, secs=2, size=_CHAT_BYTES, body=None, **options):
    window = Window(router)
    with rig.wrk(router.url, body or rig.chat(size), _AT_ONCE, secs, **options) as process:
        summary = rig.wrk_summary(process)
    used = window.close()
    if not summary["requests"] <= used["requests"] > 0:
        raise Invalid(f"{router.name} answered without its workers, or not at all: {summary}")
    return {
        "cpu": used["cpu"] / used["requests"] * 1e6,
        "core": used["core_cpu"] / used["requests"] * 1e6,
        "rate": summary["requests"] / summary["secs"],
        "p99": summary["p99_ms"],
        "workers": used["workers_cpu"] / used["secs"] * 100,
        "probes": used["probes"] / used["secs"],
        "prompt_tokens": used["prompt_tokens"] / used["requests"],
        "connects": used["connects"] / used["requests"],
    }


def _warm_loads(routers):
    for router in routers:
        with rig.wrk(router.url, rig.chat(_CHAT_BYTES), _AT_ONCE, 1) as process:
            process.wait()
    return {router.name: partial(load, router) for router in routers}


def _each(samples, measure, title, unit, *target):
    """A figure for each router, of which ours has the target."""
    for name in ROUTERS:
        own = target if name == OURS else ()
        yield Figure(f"{title}: {name}", samples[name, measure], unit, *own)


def request(repeats):
    """CPU a request: distinct 4 kB chats, 32 at a time, 8 workers"""
    with rig.routers(FEW) as routers:
        samples = interleaved(_warm_loads(routers), repeats)
    smg = median(samples["smg", "cpu"])
    yield from _each(samples, "cpu", "CPU a request", "µs", "<=", smg, "(smg)")
    yield from _each(samples, "rate", "requests a second", "/s")
    yield Figure("the workers' load under smg", samples["smg", "workers"], "% core")


def stream(router, streams, pace, secs=2):
    workers = router.workers
    whole = Window(router)
    with rig.wrk(router.url, rig.chat(_CHAT_BYTES, pace), streams, 60) as process:
        rig.wait_until(lambda: workers.counts()["streams"] >= streams, "open streams", 20)
        time.sleep(0.3)
        window = Window(router)
        time.sleep(secs)
        used, sent = window.close(), whole.close()["chunks"]
        process.send_signal(signal.SIGINT)
        summary = rig.wrk_summary(process)
    rig.wait_until(lambda: not workers.counts()["streams"], f"{router.name} to close streams", 20)
    if summary["bytes"] < sent * len(EVENT):
        raise Invalid(f"{router.name} fell behind its streams: {sent} chunks, {summary}")
    return {
        "cpu": used["cpu"] / used["chunks"] * 1e6,
        "core": used["core_cpu"] / used["secs"] * 100,
    }


def chunk(repeats):
    """CPU a streamed chunk: 200 streams, 50 chunks a second each"""
    with rig.routers(FEW) as routers:
        runs = {router.name: partial(stream, router, 200, 50) for router in routers}
        samples = interleaved(runs, repeats)
    smg = median(samples["smg", "cpu"])
    yield from _each(samples, "cpu", "CPU a chunk", "µs", "<=", smg, "(smg)")


def grpc(repeats):
    """The loads of `request` and `chunk` on gRPC workers, so with tokenizing and detokenizing"""
    with rig.router(OURS, FEW, grpc=True) as ours, rig.router("smg", FEW, grpc=True) as smg:
        for router in (ours, smg):
            rig.wait_until(partial(answers, router), f"{router.name}'s tokenizer", 60)
        requests = interleaved(_warm_loads((ours, smg)), repeats)
        runs = {router.name: partial(stream, router, 200, 50) for router in (ours, smg)}
        tokens = interleaved(runs, repeats)
    for work, samples in (("request", requests), ("token", tokens)):
        limit = "<=", 2 * median(samples["smg", "cpu"]), "(2 x smg)"
        yield Figure(f"CPU a {work}: {OURS}", samples[OURS, "cpu"], "µs", *limit)
        yield Figure(f"CPU a {work}: smg", samples["smg", "cpu"], "µs")
    for name in (OURS, "smg"):
        yield Figure(f"tokens in a prompt: {name}", requests[name, "prompt_tokens"], "")


def answers(router):
    try:
        return b" word" in rig.call(f"{router.url}/v1/chat/completions", json.loads(rig.chat(200)))
    except Invalid:
        return False


def processes(repeats):
    """The loads of `request` and `chunk`, on two gateway processes and on one process"""
    with rig.router(OURS, FEW) as one, rig.router(OURS, FEW, processes=2) as two:
        load(one, secs=1), load(two, secs=1)
        requests = interleaved({1: partial(load, one), 2: partial(load, two)}, repeats)
        runs = {1: partial(stream, one, 200, 50), 2: partial(stream, two, 200, 50)}
        chunks = interleaved(runs, repeats)
        window = Window(two)
        time.sleep(4)
        idle = window.close()
    for work, samples, times in (("request", requests, 1.4), ("chunk", chunks, 1.1)):
        limit = "<=", times * median(samples[1, "cpu"]), f"({times} x one process)"
        yield Figure(f"CPU a {work}: one process", samples[1, "cpu"], "µs")
        yield Figure(f"CPU a {work}: the core and two gateways", samples[2, "cpu"], "µs", *limit)
    yield Figure("CPU a request: the core alone", requests[2, "core"], "µs", "<", 200)
    # Those 10,000 chunks a second should leave the core as idle as it is without them.
    yield Figure("the core, under the chunks", chunks[2, "core"], "% core")
    yield Figure("the core, idle", [idle["core_cpu"] / idle["secs"] * 100], "% core")


def fleet(repeats):
    """Requests a second with 4,000 workers, each router probing on its own schedule"""
    with rig.routers(MANY) as routers, rig.router(OURS, FEW) as small:
        load(small, secs=1)
        runs = {"small": partial(load, small)} | _warm_loads(routers)
        samples = interleaved(runs, repeats)
    rate, cpu = median(samples["smg", "rate"]), median(samples["small", "cpu"])
    yield from _each(samples, "rate", "requests a second", "/s", ">=", 3 * rate, "(3 x smg)")
    yield from _each(samples, "cpu", "CPU a request", "µs", "<=", 2 * cpu, "(2 x with 8)")
    yield Figure("CPU a request with 8 workers: warmroute", samples["small", "cpu"], "µs")
    yield from _each(samples, "p99", "p99 latency", "ms")
    yield from _each(samples, "probes", "probes during the load", "/s")
    yield from _each(samples, "connects", "new connections to workers, a request", "")


def idle(repeats):
    """An idle fleet of 4,000, over one whole round of probes, which takes over a minute"""
    with ThreadPoolExecutor() as pool:
        ours = list(pool.map(_idle_round, (False, True)))
    for name, used in zip((OURS, f"{OURS} with 4,000 feeds"), ours, strict=True):
        yield Figure(f"CPU: {name}", [used["cpu"] / used["secs"] * 100], "% core", "<", 10)
        yield Figure(f"memory: {name}", [used["memory"] / 1e6], "MB")
    yield Figure("a round of probes: warmroute", [ours[0]["secs"]], "s")


def _idle_round(feeds):
    # Probes may come in bursts, which a shorter window would miss or overrate.
    with rig.router(OURS, MANY, feeds=feeds) as router:
        time.sleep(1)
        window, due = Window(router), router.workers.counts()["/health"] + MANY
        rig.wait_until(lambda: router.workers.counts()["/health"] >= due, "probes", 180, 0.5)
        return dict(window.close(), memory=rig.resident_bytes(router.pid))


def _open_streams(stack, router, numbers, size):
    """Each has had its first chunk by the time this returns."""
    place, body = urlsplit(router.url), rig.chat(size, 1).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: %s\r\n" % place.netloc.encode()
    head += b"content-type: application/json\r\ncontent-length: %d\r\n\r\n" % (len(body) + 7)
    for start in range(0, len(numbers), _AT_ONCE):
        batch = []
        for number in numbers[start : start + _AT_ONCE]:
            sock = stack.enter_context(socket.create_connection((place.hostname, place.port), 20))
            sock.sendall(head + body.replace(b"@", b"%08d" % number, 1))
            batch.append(sock)
        for sock in batch:
            received = b""
            while b"data:" not in received:
                received += (more := sock.recv(4096))
                if not more or not received.startswith(b"HTTP/1.1 200"):
                    raise Invalid(f"{router.name} refused a stream: {received[:400]}")


def _stream_memory(name, size):
    """How much the router has grown with 500 streams open, and with 5,000."""
    with rig.router(name, FEW) as router, ExitStack() as sockets:
        _open_streams(sockets, router, range(-_AT_ONCE, 0), _CHAT_BYTES)
        before, grown = rig.resident_bytes(router.pid), []
        for numbers in (range(500), range(500, 5000)):
            _open_streams(sockets, router, numbers, size)
            grown.append(rig.resident_bytes(router.pid) - before)
        if router.workers.counts()["streams"] != 5000 + _AT_ONCE:
            raise Invalid(f"{name} dropped streams")
    return grown


def streams(repeats):
    """Memory of 5,000 open streams, with what their prompts add to the index"""
    for name, kilobytes in ((OURS, 4), (OURS, 40), (OURS, 400), *((n, 40) for n in ROUTERS[1:])):
        few, many = _stream_memory(name, kilobytes * 1024)
        target = ("<", 100) if name == OURS else ()
        yield Figure(f"a stream, {kilobytes} kB prompts: {name}", [many / 5e6], "kB", *target)
        if kilobytes == 4:
            yield growth("memory, 5,000 streams against 500", few, many)


def scaling(repeats):
    """CPU for ten times the prompt, and for ten times the streams"""
    with rig.router(OURS, FEW) as router:
        load(router, secs=1)
        runs = {f"a {kb} kB chat": partial(load, router, 1, kb * 1024) for kb in (4, 40, 400)}
        # The same chunks a second in all, so that neither load fills the core.
        runs["a chunk, 200 streams"] = partial(stream, router, 200, 50, 1)
        runs["a chunk, 2,000 streams"] = partial(stream, router, 2000, 5, 1)
        samples = interleaved(runs, repeats)
    figures = [Figure(f"CPU for {name}", samples[name, "cpu"], "µs") for name in runs]
    yield from figures
    small, large, huge, few, many = (figure.value for figure in figures)
    yield growth("CPU, 40 kB against 4 kB", small, large)
    yield growth("CPU, 400 kB against 40 kB", large, huge)
    yield growth("CPU for a chunk on each, 2,000 streams against 200", few, 10 * many)
