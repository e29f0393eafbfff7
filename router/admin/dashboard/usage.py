"""The table of tokens used, by key and model. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from messages.config import Config
from messages.processes import MetricFamily
from router.admin.dashboard.tables import Json
from router.process.token_counts import FAMILIES, KINDS, counts_usage

_ROWS_SHOWN = 50


def usage_summary(config: Config, families: Iterable[MetricFamily]) -> Json | None:
    """The heaviest users first. None if usage is not counted."""
    if not counts_usage(config):
        return None
    rows = defaultdict[tuple[str, str], Counter[str]](Counter)
    for family in families:
        if family.name in FAMILIES:
            for _, labels, value in family.samples:
                row, kind = rows[labels["key"], labels["model"]], labels["kind"]
                if family.name == "warmroute_tokens":
                    row[kind] += int(value)
                elif kind != "cached":
                    row["estimated"] += int(value)
    heaviest = sorted(rows.items(), key=lambda each: -each[1]["prompt"] - each[1]["completion"])
    shown = [
        {"key": key, "model": model} | {name: row[name] for name in (*KINDS, "estimated")}
        for (key, model), row in heaviest[:_ROWS_SHOWN]
    ]
    return {"rows": shown, "total": len(rows)}
