"""The access log: a line of JSON for each finished request."""

import msgspec

from messages.requests import FinishedRequest
from router.process.log_file import LogFile

_encode = msgspec.json.Encoder().encode


class AccessLog:
    def __init__(self) -> None:
        self._file: LogFile | None = None  # it takes a thread
        self._is_on = False

    def write_to(self, path: str | None) -> None:
        self._is_on = bool(path)
        if path:
            self._file = self._file or LogFile("access log", path)
            self._file.path = path

    def write(self, request: FinishedRequest) -> None:
        assert self._file
        self._file.write(_encode(request).decode())

    @property
    def dropped(self) -> int:
        return self._file.dropped if self._file else 0

    @property
    def problem(self) -> str | None:
        return self._file.problem if self._file and self._is_on else None
