"""Compares the version that an engine tells with the release that a feature needs."""

import re

Release = tuple[int, int, int]

_RELEASE = re.compile(r"(\d{1,6})\.(\d{1,6})\.(\d{1,6})")


def release_before(needed: Release, version: str | None) -> str | None:
    """The release, if it is older. A build from source without tags calls itself 0.0.0."""
    found = _RELEASE.match(version or "")
    return found[0] if found and (0, 0, 0) < tuple(map(int, found.groups())) < needed else None
