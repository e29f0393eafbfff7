"""Keeps the client of a stream connected while its request waits, or is being moved."""

import trio

from actors.runtime.deadlines import Waiter
from router.http.exchange import Exchange
from router.http.link import LinkError

AFTER_SECS = 30.0  # proxies commonly give up after a minute of silence
EVERY_SECS = 10.0

_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class KeepAlive(Waiter):
    """Sends `event` until it is stopped. It begins the response at once, unless that has begun."""

    def __init__(self, exchange: Exchange, request_id: str, event: bytes) -> None:
        self._stopped = False
        self._ended = trio.Event()
        self.deadline = trio.current_time() + EVERY_SECS * bool(exchange.status)
        if not exchange.status:
            exchange.start(200, _HEADERS | {"x-request-id": request_id})
        trio.lowlevel.spawn_system_task(self._send, exchange, event)

    def cancel(self) -> None:
        self._stopped = True
        self.wake()

    async def finish(self) -> None:
        """Afterwards the caller may write to the client."""
        self.cancel()
        await self._ended.wait()

    async def _send(self, exchange: Exchange, event: bytes) -> None:
        try:
            if not self._stopped and trio.current_time() < self.deadline:
                await self.wait()
            while not self._stopped:
                await exchange.send(event)
                self.deadline = trio.current_time() + EVERY_SECS
                if not self._stopped:
                    await self.wait()
        except LinkError:
            exchange.interrupt()
        finally:
            self._ended.set()
