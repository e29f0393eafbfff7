"""Lets only a few of the workers' actors work in each turn of the event loop.

trio runs every ready task before it looks at its sockets again. So thousands of feeds that send,
connect or drop at once would stop every stream until the last of them was served. Nothing here is
held, as a lock is: an actor that stalls or crashes delays no other.
"""

import math
import select
from contextlib import suppress

import trio
from trio.lowlevel import ParkingLot, RunVar

USE_EPOLL = hasattr(select, "epoll")
STEPS_A_TURN = 16  # each takes up to about a millisecond
# Waking costs more than a heartbeat does, so many feeds that bring nothing else are read in rounds.
MANY_READERS = 300
ROUND_SECS = 0.2
_ATTENTIVE_SECS = 10.0


async def take_turn() -> None:
    """Call before a step of work. It returns at once, unless many others have just done so."""
    await _Pacer.current().admit()


async def wait_readable(fd: int) -> None:
    """As trio's, which wakes the tasks of all ready descriptors together. Keep `fd` open."""
    if USE_EPOLL:
        await _Pacer.current().wait_readable(fd)
    else:
        await trio.lowlevel.wait_readable(fd)
        await take_turn()


def stay_attentive() -> None:
    """Something that matters was read, so for a while nothing waits for a round."""
    _Pacer.current().attentive_until = trio.current_time() + _ATTENTIVE_SECS


_current: RunVar["_Pacer"] = RunVar("pacer")


class _Pacer:
    def __init__(self) -> None:
        self.attentive_until = -math.inf
        self._steps_left = STEPS_A_TURN
        self._line = ParkingLot()
        self._readers: dict[int, ParkingLot] = {}
        self._epolls: tuple[select.epoll, select.epoll] | None = None
        self._releasing = False

    @classmethod
    def current(cls) -> "_Pacer":
        with suppress(LookupError):
            return _current.get()
        _current.set(pacer := cls())
        return pacer

    async def admit(self) -> None:
        if self._steps_left:
            self._steps_left -= 1
            return
        if not self._releasing:
            self._releasing = True
            trio.lowlevel.spawn_system_task(self._release)
        await self._line.park()

    async def _release(self) -> None:
        while self._line.unpark(count=STEPS_A_TURN):
            await trio.lowlevel.cancel_shielded_checkpoint()
        self._steps_left, self._releasing = STEPS_A_TURN, False

    async def wait_readable(self, fd: int) -> None:
        if self._epolls is None:
            self._epolls = select.epoll(), select.epoll()
            trio.lowlevel.spawn_system_task(self._wake_readers, *self._epolls)
        readable, hung_up = self._epolls
        readable.register(fd, select.EPOLLIN | select.EPOLLONESHOT)
        hung_up.register(fd, select.EPOLLRDHUP)
        self._readers[fd] = reader = ParkingLot()
        try:
            await reader.park()
        finally:
            del self._readers[fd]
            if not readable.closed:
                readable.unregister(fd)
                hung_up.unregister(fd)

    async def _wake_readers(self, readable: "select.epoll", hung_up: "select.epoll") -> None:
        with readable, hung_up:
            while True:
                await trio.lowlevel.wait_readable(readable.fileno())
                ready = readable.poll(0, STEPS_A_TURN)
                for fd, _ in ready:
                    self._readers[fd].unpark()
                quiet = len(ready) < STEPS_A_TURN and trio.current_time() > self.attentive_until
                if quiet and len(self._readers) >= MANY_READERS:
                    with trio.move_on_after(ROUND_SECS):
                        await trio.lowlevel.wait_readable(hung_up.fileno())
