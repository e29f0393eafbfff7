"""The row that times everything that users call, on a small input and on a large one."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from functools import partial
from itertools import count
from statistics import median

from tests.bench.cpu import rig
from tests.bench.cpu.agent_turns import new_chats, tokenizing_router, turns
from tests.bench.cpu.bodies import HEADERS, bodies
from tests.bench.cpu.figures import Figure, interleaved
from tests.bench.cpu.gateway import load, stream
from tests.bench.cpu.rig import FEW, OURS, Invalid

_SMG = "smg"
_MOST_TIMES = 1.5
_SIZES = {"1.5 kB": 1300, "250 kB": 240_000}
_FLEETS = (FEW, 256)
_CHAT = "/v1/chat/completions"

# Each part gives (interface, input, the microseconds of CPU in each round by router).


def _compare(repeats, routers, run, *args, **options):
    runs = {router.name: partial(run, router, *args, **options) for router in routers}
    samples = interleaved(runs, repeats)
    return {name: samples[name, "cpu"] for name in runs}


def _requests(repeats, routers, names):
    """`names` has the interface's name for each route."""
    for label, size in _SIZES.items():
        for number, (route, name) in enumerate(names.items()):
            request = {"body": bodies(size)[route], "route": route, "headers": HEADERS}
            if not number:
                _compare(1, routers, load, 1, **request)  # to warm up
            yield name, label, _compare(repeats, routers, load, 1, **request)


def _tokens(repeats, routers, name):
    for streams in (20, 200):
        yield name, f"{streams} streams", _compare(repeats, routers, stream, streams, 50, 1)


def apis(repeats):
    with rig.router(OURS, FEW) as ours, rig.router(_SMG, FEW) as smg:
        yield from _requests(repeats, (ours, smg), {route: f"`{route}`" for route in bodies(0)})
        yield from _tokens(repeats, (ours, smg), "A streamed token")


def tls(repeats):
    flags = rig.tls_flags()
    with rig.router(OURS, FEW, *flags) as ours, rig.router(_SMG, FEW, *flags) as smg:
        yield from _requests(repeats, (ours, smg), {_CHAT: "A chat over TLS"})
        yield from _tokens(repeats, (ours, smg), "A streamed token over TLS")


def keys(repeats):
    with rig.router(OURS, FEW, keys=True) as ours, rig.router(_SMG, FEW, keys=True) as smg:
        yield from _requests(repeats, (ours, smg), {_CHAT: "A chat with keys and usage"})
        if not ours.metric("tokens_total"):
            raise Invalid("no usage was counted")


def agents(repeats):
    with rig.router(OURS, FEW) as ours, rig.router(_SMG, FEW) as smg, tokenizing_router() as exact:
        routers = {OURS: ours, _SMG: smg, "exact": exact}
        for start, lengths in enumerate((range(6, 27, 2), range(300, 321, 2))):
            runs = {
                name: partial(new_chats, router, count(start * 10**6), lengths)
                for name, router in routers.items()
            }
            interleaved(runs, 1)  # to warm up
            samples = interleaved(runs, repeats)
            label = f"{len(turns(0, lengths)[5]) / 1e3:.0f} kB"
            for name, own, measure in (
                ("An agent's chat, seen for the first time", OURS, "first"),
                ("Its further turn", OURS, "further"),
                ("Its further turn, tokenized (SMG does not tokenize)", "exact", "further"),
            ):
                times = {OURS: samples[own, measure], _SMG: samples[_SMG, measure]}
                yield name, label, {who: [ms * 1e3 for ms in times[who]] for who in times}


def _admin_calls(router, make, number, at_once=1):
    """`make` gives the calls that count as one."""
    clients = [[call for _ in range(number) for call in make()] for _ in range(at_once)]
    began = rig.cpu_secs(router.pid)
    rig.converse(router.admin_url, clients)
    return {"cpu": (rig.cpu_secs(router.pid) - began) / (number * at_once) * 1e6}


def _reservation(numbers, tokens):
    number = next(numbers)
    body = {"selection_id": f"r{number}", "token_ids": list(range(number, number + tokens))}
    return [
        ("POST", "/select_and_reserve", json.dumps(body).encode()),
        ("POST", f"/reservations/r{number}/prefill_complete", None),
        ("DELETE", f"/reservations/r{number}", None),
    ]


def selection(repeats):
    with rig.router(OURS, FEW, feeds=True) as ours:
        numbers = count()
        for tokens in (400, 60_000):
            make = partial(_reservation, numbers, tokens)
            times = _compare(repeats, [ours], _admin_calls, make, 12, FEW)
            yield "The selection API's three calls", f"{tokens:,} tokens", times


def _command(*words):
    with open(log := rig.OUTPUT / "command.log", "wb") as output:
        command, began = [sys.executable, "-m", "router", *map(str, words)], sum(os.times()[2:4])
        if subprocess.run(command, stdout=output, stderr=output, timeout=300).returncode:
            raise Invalid(f"warmroute {words[0]} failed; see {log}")
    return (sum(os.times()[2:4]) - began) * 1e6


def _started(name, size):
    with rig.router(name, size) as router:
        return {"cpu": rig.cpu_secs(router.pid) * 1e6}


def operating(repeats):
    for size in _FLEETS:
        label = f"{size} workers"
        samples = interleaved({n: partial(_started, n, size) for n in (OURS, _SMG)}, repeats)
        yield "Start-up", label, {name: times for (name, _), times in samples.items()}
        with rig.router(OURS, size) as ours, rig.router(_SMG, size) as smg:
            _compare(1, (ours, smg), load, 1)  # so that they have something to report
            scrape = [("GET", "/metrics", None)].copy
            yield "`/metrics`", label, _compare(repeats, (ours, smg), _admin_calls, scrape, 20)
            for words in (
                ("status", "--url", ours.admin_url),
                ("check", "--config", ours.workers.config_file()),
            ):
                yield f"`{words[0]}`", label, {OURS: [_command(*words) for _ in range(repeats)]}


def _sessions():
    """A trace of 64 agents' sessions, whose contexts grow from 8,000 tokens to 48,000."""
    with open(path := rig.OUTPUT / "sessions.jsonl", "w") as file:
        for session in range(64):
            for blocks in range(16, 96, 2):
                row = {"session_id": str(session), "delay": 2000 + 97 * session}
                row |= {"input_length": 512 * blocks, "output_length": 200 + 3 * blocks}
                row["hash_ids"] = [session * 100 + block for block in range(blocks)]
                print(json.dumps(row), file=file)
    return path


def replay(repeats):
    command = ("replay", "--policies", "fastest", "--workers", 4, "--report", rig.OUTPUT / "r.html")
    for label, flags in {
        "200 requests": ("--requests", 200),
        "1,200 s of 32 agents": ("--trace", _sessions(), "--agents", 32, "--run-secs", 1200),
    }.items():
        yield "`replay`", label, {OURS: [_command(*command, *flags) for _ in range(repeats)]}


PARTS = (apis, tls, keys, agents, selection, operating, replay)


def _shown(microseconds):
    scale, unit = next(u for u in ((1e6, "s"), (1e3, "ms"), (1, "µs")) if microseconds >= u[0])
    return f"{float(f'{microseconds / scale:.3g}'):g} {unit}"


def interfaces(repeats, parts=PARTS):
    """CPU for each interface, on a small and a large input, and then all of it in Markdown"""
    cells = defaultdict(list)
    for name, label, times in (each for part in parts for each in part(repeats)):
        cells[name] += [label, _shown(median(times[OURS])), ""]
        yield Figure(f"{name[:36]}, {label}", times[OURS], "µs")
        if _SMG in times:
            ratios = [own / smg for own, smg in zip(times[OURS], times[_SMG], strict=True)]
            cells[name][-1] = f"{median(ratios):.1f}"
            yield Figure(
                f"  over smg's {_shown(median(times[_SMG]))}", ratios, "", "<=", _MOST_TIMES
            )
    print(
        "\n| Interface | Small | CPU | Times SMG's | Large | CPU | Times SMG's |\n"
        + "|---" * 7
        + "|"
    )
    for name, row in cells.items():
        print("|", " | ".join([name, *row]), "|")
