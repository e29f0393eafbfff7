"""systemd's notification, watchdog and socket activation protocols. Each is inert elsewhere."""

import os
import select
import socket
import time
from array import array
from collections.abc import Awaitable, Callable, Sequence

import structlog
import trio

log = structlog.get_logger()

_FIRST_PASSED_DESCRIPTOR = 3


def is_listening() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


def notify(*assignments: str, descriptors: Sequence[int] = ()) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    message = "\n".join(assignment.replace("\n", " ") for assignment in assignments)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.setblocking(False)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))]
            data = message.encode(errors="replace")
            sock.sendmsg([data], rights if descriptors else [], 0, address)
    except OSError as error:
        log.warning("cannot notify systemd", error=str(error))


def name_successor(pid: int) -> None:
    """systemd follows that process from now on, and this one says no more."""
    notify(f"MAINPID={pid}")
    os.environ.pop("NOTIFY_SOCKET", None)


def wait_until_heard(timeout: float) -> None:
    """Blocks. systemd closes the descriptor once it has read all the messages before it."""
    ours, theirs = os.pipe()
    notify("BARRIER=1", descriptors=[theirs])
    os.close(theirs)
    select.select([ours], [], [], timeout)
    os.close(ours)


def notify_reloading() -> None:
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")


async def feed_watchdog(is_alive: Callable[[float], Awaitable[bool]] | None = None) -> None:
    """Feed it while the event loop turns and `is_alive(timeout)` agrees."""
    period = os.environ.get("WATCHDOG_USEC", "")
    pid = str(os.getpid())
    if not period.isdecimal() or not int(period) or os.environ.get("WATCHDOG_PID", pid) != pid:
        await trio.sleep_forever()
    interval = int(period) / 1e6 / 4
    while True:
        next_check = trio.current_time() + interval
        if is_alive is None or await is_alive(interval):
            notify("WATCHDOG=1")
        await trio.sleep_until(next_check)


def inherited_sockets() -> dict[str, list[socket.socket]]:
    """The sockets of socket activation by `FileDescriptorName`, taken once."""
    pid, count, names = (os.environ.pop(f"LISTEN_{key}", "") for key in ("PID", "FDS", "FDNAMES"))
    if pid != str(os.getpid()) or not count.isdecimal():
        return {}
    sockets: dict[str, list[socket.socket]] = {}
    named = dict(enumerate(names.split(":")))
    for position in range(int(count)):
        sock = socket.socket(fileno=_FIRST_PASSED_DESCRIPTOR + position)
        sock.set_inheritable(False)
        is_tcp = (
            sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM
        )
        if not is_tcp or not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            raise OSError("socket activation needs listening TCP sockets (Accept=no)")
        sockets.setdefault(named.get(position, ""), []).append(sock)
    return sockets
