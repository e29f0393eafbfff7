"""Something wrong, with its cause and its remedy. `actors/findings.py` lists the causes."""

from typing import Literal

from msgspec import Struct

Level = Literal["error", "warning", "info", "ok"]  # the gravest first


class Finding(Struct, frozen=True):
    cause: str
    detail: str
    remedy: str
    level: Level = "warning"
    title: str = ""  # a headline, or the topic of a check
    subject: str = ""  # a worker's URL, a model, or the search that finds the workers concerned
    engine_flag: str | None = None  # to add to the engine's command line
