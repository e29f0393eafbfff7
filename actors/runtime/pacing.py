"""Lets only a few of the workers' actors work in each turn of the event loop.

trio runs every ready task before it looks at its sockets again. So thousands of feeds that send,
connect or drop at once would stop every stream until the last of them was served. Nothing here is
held, as a lock is: an actor that stalls or crashes delays no other.
"""

from collections.abc import Callable

import trio
from trio.lowlevel import ParkingLot, RunVar

STEPS_A_TURN = 16  # each takes up to about a millisecond
_RECHECK_SECS = 0.002


class Line:
    """First come, first served. It lets a few go in each turn, and none while it `is_blocked`."""

    def __init__(self, is_blocked: Callable[[], bool] = lambda: False) -> None:
        self._is_blocked = is_blocked
        self._steps_left = STEPS_A_TURN
        self._waiting = ParkingLot()
        self._releasing = False

    async def join(self) -> None:
        if self._steps_left and not self._releasing and not self._is_blocked():
            self._steps_left -= 1
            return
        if not self._releasing:
            self._releasing = True
            trio.lowlevel.spawn_system_task(self._release)
        await self._waiting.park()

    async def _release(self) -> None:
        while self._waiting:
            if self._is_blocked():
                await trio.sleep(_RECHECK_SECS)
            else:
                self._waiting.unpark(count=STEPS_A_TURN)
                await trio.lowlevel.cancel_shielded_checkpoint()
        self._steps_left, self._releasing = STEPS_A_TURN, False


_line: RunVar[Line | None] = RunVar("line")


async def take_turn() -> None:
    """Call before a step of work. It returns at once, unless many others have just done so."""
    if (line := _line.get(None)) is None:
        _line.set(line := Line())
    await line.join()
