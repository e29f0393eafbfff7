"""Lets only a few of the workers' actors work in each turn of the event loop.

trio runs every ready task before it looks at its sockets again. So thousands of feeds that send,
connect or drop at once would stop every stream until the last of them was served. Nothing here is
held, as a lock is: an actor that stalls or crashes delays no other.
"""

import select
from contextlib import suppress

import trio
from trio.lowlevel import ParkingLot, RunVar

USE_EPOLL = hasattr(select, "epoll")
STEPS_A_TURN = 16  # each takes up to about a millisecond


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


_current: RunVar["_Pacer"] = RunVar("pacer")


class _Pacer:
    def __init__(self) -> None:
        self._steps_left = STEPS_A_TURN
        self._line = ParkingLot()
        self._readers: dict[int, ParkingLot] = {}
        self._epoll: select.epoll | None = None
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
        if self._epoll is None:
            self._epoll = select.epoll()
            trio.lowlevel.spawn_system_task(self._wake_readers, self._epoll)
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLONESHOT)
        self._readers[fd] = reader = ParkingLot()
        try:
            await reader.park()
        finally:
            del self._readers[fd]
            if not self._epoll.closed:
                self._epoll.unregister(fd)

    async def _wake_readers(self, epoll: "select.epoll") -> None:
        with epoll:
            while True:
                await trio.lowlevel.wait_readable(epoll.fileno())
                for fd, _ in epoll.poll(0, STEPS_A_TURN):
                    self._readers[fd].unpark()
