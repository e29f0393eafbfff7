"""The row that routes without forwarding, beside Dynamo's SelectionService."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from select import select as readable
from statistics import median

from actors.blockkeys import TOKEN_BYTES, chain, pack_tokens
from tests.bench import peers
from tests.bench.cpu import rig
from tests.bench.cpu.figures import Figure, interleaved
from tests.bench.cpu.rig import MANY, OURS, Invalid
from tests.bench.cpu.workers import BLOCK_SIZE

_PREFIX = list(range(1000, 3048))  # half of each prompt
_KEYS = chain(pack_tokens(_PREFIX), BLOCK_SIZE * TOKEN_BYTES, 0)


def _answer(process, secs=300):
    if readable([process.stdout], [], [], secs)[0] and (line := process.stdout.readline()):
        return line
    raise Invalid(f"no answer from {process.args[:3]}; the logs are in {rig.OUTPUT}")


@contextmanager
def _selector(name, *command, **options):
    with (
        open(rig.OUTPUT / f"select-{name}.log", "wb") as log,
        rig.program(
            *command, json.dumps(_PREFIX), stdin=subprocess.PIPE, stderr=log, **options
        ) as process,
    ):
        yield process


@contextmanager
def ours():
    with rig.instant_workers(MANY) as workers:
        command = (sys.executable, "-m", "tests.bench.cpu.select_ours")
        with _selector(OURS, *command, workers.config_file(feeds=True)) as process:
            rig.wait_until(lambda: workers.counts()["feeds"] == MANY, "the feeds")
            time.sleep(1)  # for the last feeds' block size to reach the registry
            workers.publish(keys=_KEYS)
            yield process


@contextmanager
def dynamo():
    python = peers.install("ai-dynamo-runtime") / "python"
    script = Path(__file__).with_name("select_dynamo.py")
    settings = {"DYN_ROUTER_USE_KV_EVENTS": "false", "DYN_ROUTER_TTL_SECS": "3600"}
    environment = os.environ | settings | {"DYN_LOG": "error"}
    with _selector("dynamo", python, "-P", script, MANY, env=environment) as process:
        yield process


def run(process, secs=2):
    cpu, began = rig.cpu_secs(process.pid), time.monotonic()
    print(secs, file=process.stdin, flush=True)
    done = int(_answer(process))
    secs = time.monotonic() - began
    return {"cpu": done / (rig.cpu_secs(process.pid) - cpu), "clock": done / secs}


def select(repeats):
    """Hash, match, select, book and free: 4,096 tokens, half of them held by all 4,000 workers"""
    with dynamo() as theirs, ours() as own:
        for process in (theirs, own):
            _answer(process)
            run(process, 0.5)
        samples = interleaved({OURS: partial(run, own), "dynamo": partial(run, theirs)}, repeats)
    title, rival = "selections a second of CPU", median(samples["dynamo", "cpu"])
    yield Figure(f"{title}: {OURS}", samples[OURS, "cpu"], "/s", ">=", 3000)
    yield Figure(f"{title}: {OURS}", samples[OURS, "cpu"], "/s", ">", rival, "(dynamo)")
    yield Figure(f"{title}: dynamo", samples["dynamo", "cpu"], "/s")
    for name in (OURS, "dynamo"):
        yield Figure(f"selections a second by the clock: {name}", samples[name, "clock"], "/s")
