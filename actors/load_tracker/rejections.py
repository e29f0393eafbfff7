"""Notices a worker that passes its probes, but answers every request with an error."""

from messages.config import WorkerSpec
from messages.load import UNAUTHORISED, Ended

_IN_A_ROW, _UNAUTHORISED_IN_A_ROW = 10, 3
_REMEMBERED_SECS = 60.0


class Rejections:
    def __init__(self) -> None:
        self._in_a_row = 0
        self._last: tuple[str, float, WorkerSpec] | None = None

    def ended(self, ended: Ended, spec: WorkerSpec) -> None:
        status = ended.reply or ""
        if ended.outcome == "ok":
            self._in_a_row, self._last = 0, None
        elif status.isdigit() and int(status) >= 400:
            repeats = self._last is not None and self._last[0] == status
            self._in_a_row = self._in_a_row + 1 if repeats else 1
            self._last = status, ended.at, spec

    def status(self, spec: WorkerSpec, now: float) -> str | None:
        """A wrong key stays wrong until it is changed, but other errors may pass by themselves."""
        if self._last is None:
            return None
        status, at, spec_then = self._last
        if status in UNAUTHORISED:
            holds = self._in_a_row >= _UNAUTHORISED_IN_A_ROW and spec.api_key == spec_then.api_key
        else:
            holds = self._in_a_row >= _IN_A_ROW and now - at < _REMEMBERED_SECS
        return status if holds else None
