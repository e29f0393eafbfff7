"""`warmroute`, with a stopwatch on its event loop.

SIGUSR1 writes the longest turn since the last such signal to the file $PAUSE_FILE. SIGALRM runs
a full garbage collection. SIGWINCH thaws what is frozen, as the daemon does when it has grown.
"""

import gc
import os
import runpy
import signal
import time
from functools import partial
from pathlib import Path

import trio


class Stopwatch(trio.abc.Instrument):
    """In CPU time, so that other programs do not count."""

    def __init__(self):
        self.longest, self._began = 0.0, time.thread_time()
        self.signals = []  # a handler may interrupt these methods, so it only leaves a note

    def before_io_wait(self, timeout):
        self.longest = max(self.longest, time.thread_time() - self._began)

    def after_io_wait(self, timeout):
        self._began = time.thread_time()
        while self.signals:
            if (order := self.signals.pop(0)) == signal.SIGALRM:
                gc.collect()
                self.before_io_wait(0)
            elif order == signal.SIGUSR1:
                _write(self.longest)
                self.longest = 0.0
            else:
                gc.unfreeze()
                _write(gc.collect())


def _write(figure):
    path = Path(os.environ["PAUSE_FILE"])
    path.with_suffix(".part").write_text(str(figure))
    path.with_suffix(".part").rename(path)


if __name__ == "__main__":
    stopwatch = Stopwatch()
    for each in (signal.SIGUSR1, signal.SIGALRM, signal.SIGWINCH):
        signal.signal(each, lambda number, _: stopwatch.signals.append(number))
    trio.run = partial(trio.run, instruments=[stopwatch])
    runpy.run_module("router", run_name="__main__")
