"""Log lines for a console, a collector or the journal. A thread writes them, so none blocks."""

import atexit
import json
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

import structlog
from structlog.typing import EventDict

_STDERR = 2
_WAITING_LINES = 10_000
_VALUE_CHARACTERS = 8000
FLUSH_SECS = 2.0
_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}
_BARE = re.compile(r"[\w.:/@+\[\]-]+", re.ASCII)

_flushes: list[Callable[[], None]] = []


class LineWriter:
    """Drops and counts lines once too many wait, as when nobody reads the pipe."""

    pause_secs = 0.0  # between two writes

    def __init__(self, descriptor: int, capacity: int = _WAITING_LINES) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._capacity = capacity
        self._lines: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._write_lines, name="log writer", daemon=True).start()
        flush_at_exit(self.flush)

    def write(self, line: str) -> None:
        if self._lines.qsize() < self._capacity:
            self._lines.put(line)
        else:
            self.dropped += 1

    debug = info = warning = error = critical = write  # what structlog calls

    def flush(self) -> None:
        self._lines.put(written := threading.Event())
        written.wait(FLUSH_SECS)

    def _write_lines(self) -> None:
        while True:
            # All that waits goes in one write: each write costs a wait for the interpreter.
            items = [self._lines.get()]
            items += [self._lines.get() for _ in range(self._lines.qsize())]
            if text := "".join(f"{item}\n" for item in items if isinstance(item, str)):
                self._put_out(text.encode(errors="replace"))
            for item in items:
                if isinstance(item, threading.Event):
                    item.set()
            if text and self.pause_secs:
                time.sleep(self.pause_secs)

    def _put_out(self, lines: bytes) -> None:
        data = memoryview(lines)
        with suppress(OSError):
            while data:
                data = data[os.write(self._descriptor, data) :]


@cache
def writer() -> LineWriter:
    return LineWriter(_STDERR)


def flush_at_exit(flush: Callable[[], None]) -> None:
    _flushes.append(flush)


@atexit.register
def flush_all() -> None:
    for flush in reversed(_flushes):  # the others may yet log to the first
        flush()


def configure_logs(level: str = "info", form: str = "console") -> None:
    """May be called again, to change either."""
    number = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            partial(render, form=form, journal=_writes_to_journal()),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(number),
        logger_factory=lambda *_: writer(),
    )
    # Below warnings, libraries log requests and frames, which may hold keys.
    logging.basicConfig(level=max(number, logging.WARNING), handlers=[_Libraries()], force=True)
    logging.captureWarnings(True)


def render(_logger: object, _method: str, event: EventDict, *, form: str, journal: bool) -> str:
    level, message = event.pop("level"), str(event.pop("event", ""))
    fields = {key: _plain(value) for key, value in event.items() if value is not None}
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    priority = f"<{_PRIORITIES[level]}>" if journal else ""
    if form == "json":
        return priority + json.dumps({"time": now, "level": level, "event": message} | fields)
    traceback = str(fields.pop("exception", "")).splitlines()
    words = [_escaped(message), *(f"{key}={_quoted(value)}" for key, value in fields.items())]
    head = (priority or f"{now} {level:<7} ") + " ".join(words)
    return "\n".join([head, *(f"{priority}  | {_escaped(line)}" for line in traceback)])


def _plain(value: Any) -> str | int | float:
    if isinstance(value, int) or (isinstance(value, float) and abs(value) < float("inf")):
        return value
    text, half = str(value), _VALUE_CHARACTERS // 2
    # The middle goes, since a traceback ends in its error.
    return text if len(text) <= _VALUE_CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _quoted(value: str | int | float) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else json.dumps(value)


def _escaped(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]


def _writes_to_journal() -> bool:
    with suppress(OSError):
        stream = os.fstat(_STDERR)
        return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    return False


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        structlog.get_logger().log(
            level,
            "library message",
            logger=record.name,
            text=record.getMessage(),
            exc_info=record.exc_info,
        )
