"""Keeps a warning that comes and goes in view, so that the verdict does not flicker. No I/O."""

from typing import NamedTuple

from msgspec.structs import replace

from messages.findings import Finding

_QUIET_SECS = 300.0
# Causes of one kind give way to each other as a fault grows or fades, which is no relapse.
_KINDS = {
    **dict.fromkeys(("unanswered", "abandoned", "late", "queueing"), "waits"),
    **dict.fromkeys(("long_queue", "cache_pressure"), "waits"),
    **dict.fromkeys(("hits_lost", "hits_short"), "hits"),
    **{cause: cause for cause in ("errors", "indexer_late", "index_shedding")},
}


class _Sighting(NamedTuple):
    finding: Finding
    at: float
    has_gone: bool = False  # since then
    has_returned: bool = False


class Relapses:
    """A first bout ends with its evidence. One that follows soon ends after a long quiet."""

    def __init__(self) -> None:
        self._latest: dict[str, _Sighting] = {}  # by kind

    def lingering(self, found: list[Finding], now: float) -> list[Finding]:
        """Those to show beside what is `found` now."""
        recent = {kind: each for kind, each in self._latest.items() if now < each.at + _QUIET_SECS}
        self._latest = {kind: each._replace(has_gone=True) for kind, each in recent.items()}
        for finding in reversed(found):  # so the gravest of each kind is kept
            if kind := _KINDS.get(finding.cause):
                last = recent.get(kind)
                has_returned = bool(last and (last.has_gone or last.has_returned))
                self._latest[kind] = _Sighting(finding, now, has_returned=has_returned)
        gone = (each for each in self._latest.values() if each.has_gone and each.has_returned)
        return [_recalled(each.finding, now - each.at) for each in gone]


def _recalled(finding: Finding, secs_ago: float) -> Finding:
    detail = f"This comes and goes, and was last seen {secs_ago:.0f} s ago. {finding.detail}"
    return replace(finding, level="warning", detail=detail)
