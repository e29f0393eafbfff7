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


class Stopwatch(Pauses):
    def __init__(self):
        super().__init__()
        self.signals = []  # a handler may interrupt these methods, so it only leaves a note

    def after_io_wait(self, timeout):
        super().after_io_wait(timeout)
        while self.signals:
            if self.signals.pop(0) == signal.SIGUSR2:
                gc.collect()
                self.before_io_wait(0)
            else:
                path = Path(os.environ["PAUSE_FILE"])
                path.with_suffix(".part").write_text(str(self.longest))
                path.with_suffix(".part").rename(path)
                self.longest = 0.0


if __name__ == "__main__":
    stopwatch = Stopwatch()
    for each in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(each, lambda number, _: stopwatch.signals.append(number))
    trio.run = partial(trio.run, instruments=[stopwatch])
    runpy.run_module("router", run_name="__main__")
