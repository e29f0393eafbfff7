"""The table in flags.toml: what becomes of each flag of the other routers."""

import re
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import msgspec
from msgspec import Struct

# The last two are for a flag that no row explains.
FlagVerdict = Literal[
    "taken", "equivalent", "not_needed", "not_supported", "other_default", "invalid", "unknown"
]


class FlagRule(Struct, frozen=True, forbid_unknown_fields=True):
    verdict: FlagVerdict
    flags: tuple[str, ...]
    values: tuple[str, ...] = ()
    program: str = ""
    write: str = ""
    note: str = ""

    def template(self, flag: str) -> list[str]:
        """What to write for the flag, with placeholders. A row for values names only the value."""
        return [flag, self.write] if self.values and self.write else self.write.split()

    def rewritten(self, flag: str, values: Sequence[str]) -> list[str]:
        words: list[str] = []
        for word in self.template(flag):
            words += values if word.isupper() and word != "TOKEN" else [word]
        return words


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("flags.toml").read_text("utf-8"))


def program_in(words: Sequence[str]) -> str:
    """The router that these words start; empty if they are anything else."""
    for program, pattern in _table()["programs"].items():
        if re.fullmatch(rf"(\S*python[\d.]* -m )?(\S*/)?({pattern})", " ".join(words)):
            return str(program)
    return ""


@cache
def rules() -> list[FlagRule]:
    return [
        msgspec.convert(row | {"verdict": verdict, "flags": row["flags"].split()}, FlagRule)
        for verdict, rows in _table().items()
        if verdict != "programs"
        for row in rows
    ]


@cache
def listed_flags() -> frozenset[str]:
    return frozenset(flag for rule in rules() for flag in rule.flags)


def rule_for(flag: str, value: str | None, program: str) -> FlagRule | None:
    """The narrowest that holds. With None for the value, only a row for every value does."""
    holding = (
        rule
        for rule in rules()
        if flag in rule.flags
        and rule.verdict != "other_default"
        and (not rule.values or value in rule.values)
        and rule.program in ("", program)
    )
    return max(holding, key=lambda rule: bool(rule.values or rule.program), default=None)
