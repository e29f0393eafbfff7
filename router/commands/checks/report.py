"""Collects the findings of a check."""

from dataclasses import dataclass, field
from functools import partialmethod

from msgspec.structs import replace

from messages.findings import Finding, Level


@dataclass
class CheckReport:
    subject: str  # "configuration", "cluster", "remote index", "model NAME" or a worker's URL
    all: list[Finding] = field(default_factory=list)

    def add(self, level: Level, topic: str, what: Finding | str, flag: str | None = None) -> None:
        """Plain text is a finding without a known cause."""
        what = Finding("", what, "") if isinstance(what, str) else what
        self.all.append(
            replace(what, subject=self.subject, level=level, title=topic, engine_flag=flag)
        )

    ok = partialmethod(add, "ok")
    warning = partialmethod(add, "warning")
    error = partialmethod(add, "error")
