"""The results of a check."""

from dataclasses import dataclass, field
from functools import partialmethod
from typing import Literal

from msgspec import Struct

Level = Literal["ok", "warning", "error"]


class Finding(Struct, frozen=True):
    subject: str  # "configuration", "cluster", "model NAME" or a worker's URL
    level: Level
    topic: str
    detail: str
    remedy: str | None = None
    engine_flag: str | None = None  # to add to the engine's command line


@dataclass
class Findings:
    """Collects those of one subject."""

    subject: str
    all: list[Finding] = field(default_factory=list)

    def add(
        self,
        level: Level,
        topic: str,
        detail: str,
        remedy: str | None = None,
        engine_flag: str | None = None,
    ) -> None:
        self.all.append(Finding(self.subject, level, topic, detail, remedy, engine_flag))

    ok = partialmethod(add, "ok")
    warning = partialmethod(add, "warning")
    error = partialmethod(add, "error")
