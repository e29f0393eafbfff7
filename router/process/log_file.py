"""A file of lines that several processes append to, through rotations and a full disk."""

import errno
import fcntl
import os
import select
import stat
from contextlib import suppress

import structlog

from router.process.logs import LineWriter

STANDARD_OUTPUT = "-"

_STDOUT = 1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_log = structlog.get_logger()


def why_unwritable(path: str) -> str | None:
    """A fault that waiting would not mend. It creates the file."""
    try:
        os.close(_open(path))
    except OSError as error:
        return None if error.errno in _NO_ROOM else error.strerror
    except ValueError as error:
        return str(error)
    return None


class LogFile(LineWriter):
    """Each line is written whole, or is dropped and counted."""

    # Writing wakes a thread, which the event loop then has to take turns with.
    pause_secs = 0.05

    def __init__(self, name: str, path: str) -> None:
        self.path = path  # may be changed
        self.problem: str | None = None  # why the last lines were lost
        self._name = name
        self._opened: str | None = None
        self._lost_lines = 0  # since the problem began
        super().__init__(-1)

    def _put_out(self, lines: bytes) -> None:
        path = self.path
        self._written = 0
        try:
            if stat.S_ISREG(self._follow(path).st_mode):
                self._append(lines)
            else:
                self._send(lines)
        except OSError as error:
            lost = lines.count(b"\n", self._written)
            self.dropped += lost
            self._lost_lines += lost
            if not self.problem:
                _log.error(f"{self._name} failing", path=path, error=error.strerror)
            self.problem = f"{path}: {error.strerror}"
        else:
            if self.problem:
                _log.info(f"{self._name} recovered", path=path, lost_lines=self._lost_lines)
            self.problem, self._lost_lines = None, 0

    def _follow(self, path: str) -> os.stat_result:
        """Open the file anew if the name has come to mean another one, or none."""
        if self._opened == path:
            held = os.fstat(self._descriptor)
            with suppress(FileNotFoundError):
                if path == STANDARD_OUTPUT or os.path.samestat(held, os.stat(path)):
                    return held
        if self._opened:
            self._opened = None
            os.close(self._descriptor)
        self._descriptor, self._opened = _open(path), path
        return os.fstat(self._descriptor)

    def _append(self, lines: bytes) -> None:
        descriptor = self._descriptor
        fcntl.lockf(descriptor, fcntl.LOCK_EX)  # so that nobody appends to half a line
        try:
            self._write_up_to(lines, len(lines))
        except OSError:
            if torn := self._written - lines.rfind(b"\n", 0, self._written) - 1:
                os.ftruncate(descriptor, os.lseek(descriptor, -torn, os.SEEK_END))
            raise
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)

    def _send(self, lines: bytes) -> None:
        """A pipe keeps a write in one piece only up to PIPE_BUF bytes."""
        while (start := self._written) < len(lines):
            end = max(lines.rfind(b"\n", start, start + select.PIPE_BUF), lines.find(b"\n", start))
            self._write_up_to(lines, end + 1)

    def _write_up_to(self, lines: bytes, end: int) -> None:
        while self._written < end:
            self._written += os.write(self._descriptor, memoryview(lines)[self._written : end])


def _open(path: str) -> int:
    if path == STANDARD_OUTPUT:
        return os.dup(_STDOUT)
    # Without O_NONBLOCK, a named pipe that nobody reads would hold up the start for ever.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)
    os.set_blocking(descriptor, True)
    return descriptor
