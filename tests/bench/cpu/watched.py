"""`warmroute`, with a stopwatch on its event loop.

SIGUSR1 writes the longest turn since the last such signal to the file $PAUSE_FILE. SIGUSR2 runs
a full garbage collection.
"""

import gc
import os
import runpy
import signal
from functools import partial
from pathlib import Path

import trio

from tests.bench.index_scale import Pauses

pauses = Pauses()


def report(*_):
    path = Path(os.environ["PAUSE_FILE"])
    path.with_suffix(".part").write_text(str(pauses.longest))
    path.with_suffix(".part").rename(path)
    pauses.longest = 0.0


def collect(*_):
    pauses.after_io_wait(0)
    gc.collect()
    pauses.before_io_wait(0)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, report)
    signal.signal(signal.SIGUSR2, collect)
    trio.run = partial(trio.run, instruments=[pauses])
    runpy.run_module("router", run_name="__main__")
