"""Measures what warmroute costs beside its peers. Needs Linux and wrk.

A figure is the median of its repeats, and ± is half of their range. A missed target does not fail
the run; a row that cannot be measured does.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import time
from dataclasses import asdict
from pathlib import Path

from router.commands import raise_descriptor_limit
from tests.bench import peers
from tests.bench.cpu import rig
from tests.bench.cpu.agent_turns import agent
from tests.bench.cpu.flood import flood
from tests.bench.cpu.gateway import chunk, fleet, grpc, idle, processes, request, scaling, streams
from tests.bench.cpu.index import feed, index
from tests.bench.cpu.interfaces import interfaces
from tests.bench.cpu.selection import select
from tests.bench.cpu.tokenizing import turn

ROWS = {
    row.__name__: row
    for row in (
        request,
        chunk,
        grpc,
        processes,
        fleet,
        select,
        feed,
        index,
        flood,
        streams,
        idle,
        turn,
        agent,
        scaling,
        interfaces,
    )
}


def _busy_secs():
    """The CPU time of the whole machine, and of this program with its ended children."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return (sum(ticks) - ticks[3] - ticks[4]) / os.sysconf("SC_CLK_TCK"), sum(os.times()[:4])


def measure(name, repeats):
    print(f"\n{name}: {ROWS[name].__doc__}", flush=True)
    result, began, (machine, own) = {"figures": []}, time.monotonic(), _busy_secs()
    try:
        for figure in ROWS[name](repeats):
            print(figure.line(), flush=True)
            result["figures"].append(asdict(figure) | {"value": figure.value, "met": figure.met})
    except (rig.Invalid, RuntimeError, OSError) as error:
        result["error"] = str(error)
        print(f"  NOT MEASURED: {error!r}")
    secs, (machine_after, own_after) = time.monotonic() - began, _busy_secs()
    others = max(0.0, (machine_after - machine) - (own_after - own)) / secs
    print(f"  ({secs:.0f} s; other programs used {others:.2f} cores)", flush=True)
    return result | {"secs": secs, "other_programs_cores": others}


def main():
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all if none")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, default=peers.BENCH / "cpu.json")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not shutil.which("wrk"):
        parser.error("wrk is not installed")
    raise_descriptor_limit()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children are ended
    rig.OUTPUT.mkdir(parents=True, exist_ok=True)
    rows = {name: measure(name, options.repeats) for name in options.rows or ROWS}
    setting = {
        "version": 1,
        "cores": os.cpu_count(),
        "python": sys.version,
        "peers": peers.VERSIONS,
    }
    options.json.write_text(json.dumps(setting | {"rows": rows}, indent=1))
    verdicts = [figure["met"] for row in rows.values() for figure in row["figures"]]
    print(f"\n{verdicts.count(True)} met, {verdicts.count(False)} missed; see {options.json}")
    if not (failed := any("error" in row for row in rows.values())):
        shutil.rmtree(rig.OUTPUT)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
