"""A file that a setting turns on, with a line of JSON for each request."""

import msgspec

from router.process.log_file import LogFile

_encode = msgspec.json.Encoder().encode


class JsonLines:
    def __init__(self, name: str) -> None:
        self._name = name
        self._file: LogFile | None = None  # it takes a thread
        self._is_on = False

    def write_to(self, path: str | None) -> None:
        self._is_on = bool(path)
        if path:
            self._file = self._file or LogFile(self._name, path)
            self._file.path = path

    def write(self, line: msgspec.Struct) -> None:
        assert self._file
        self._file.write(_encode(line).decode())

    @property
    def dropped(self) -> int:
        return self._file.dropped if self._file else 0

    @property
    def problem(self) -> str | None:
        return self._file.problem if self._file and self._is_on else None
