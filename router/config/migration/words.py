"""Splits a command line into flags and their values, without knowing every flag."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass

_FLAG = re.compile(r"--[A-Za-z0-9][A-Za-z0-9_-]{0,80}")
_TAKES_A_SECRET = re.compile(r"(key|password|token|secret)s?$")


@dataclass
class GivenFlag:
    name: str
    words: list[str]  # as typed, the flag's own included

    @property
    def values(self) -> list[str]:
        _, equals, attached = self.words[0].partition("=")
        return [attached] * bool(equals) + self.words[1:]

    @property
    def is_run_together(self) -> bool:
        """As when a flag and its value are quoted as one argument."""
        return self.words[0].partition("=")[0] != self.name


def split_flags(
    words: Sequence[str], known: Set[str], switches: Set[str]
) -> tuple[list[GivenFlag], list[str]]:
    """The flags, and the words that belong to none. `switches` take no value."""
    flags: list[GivenFlag] = []
    loose: list[str] = []
    for word in words:
        last = flags[-1] if flags else None
        name = match[0] if (match := _FLAG.match(word)) else word if word in known else None
        if last and name not in known and _TAKES_A_SECRET.search(last.name) and not last.values:
            name = None  # a secret may start with dashes
        if name:
            flags.append(GivenFlag(name, [word]))
        elif last and last.name not in switches:
            last.words.append(word)
        elif word != "--":
            loose.append(word)
    return flags, loose
