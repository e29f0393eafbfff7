"""One module for each subcommand, and what the long-running ones share."""

import resource
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from router.process import systemd
from router.process.garbage_collection import keep_collections_short

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_MOST_DESCRIPTORS = 2**20


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def announce_ready(status: str) -> None:
    keep_collections_short()
    systemd.notify("READY=1", f"STATUS={status}")


async def until_stopped(run: Callable[[], Awaitable[object]]) -> None:
    """Run until it returns, or until SIGTERM or Ctrl-C cancels it."""
    with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
        async with trio.open_nursery() as nursery:

            async def stop_on_signal() -> None:
                await anext(signals)
                systemd.notify("STOPPING=1")
                nursery.cancel_scope.cancel()

            nursery.start_soon(stop_on_signal)
            await run()
            nursery.cancel_scope.cancel()
