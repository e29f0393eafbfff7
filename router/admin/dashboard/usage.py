"""The table of tokens used, by key and model. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from messages.config import Config
from messages.processes import MetricFamily
from router.admin.dashboard.tables import Json
from router.process.token_counts import FAMILIES, KINDS, counts_usage

_ROWS_SHOWN = 50


def usage_summary(config: Config, families: Iterable[MetricFamily]) -> Json | None:
    """The heaviest keys first, with a total for each that uses several models.

    None if usage is not counted.
    """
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
    keys = defaultdict[str, Counter[str]](Counter)
    for (key, _), row in rows.items():
        keys[key].update(row)
    models = Counter(key for key, _ in rows)
    every: list[tuple[str, str | None, Counter[str]]] = [(*name, row) for name, row in rows.items()]
    every += ((key, None, total) for key, total in keys.items() if models[key] > 1)
    every.sort(key=lambda row: (-_weight(keys[row[0]]), row[0], bool(row[1]), -_weight(row[2])))
    shown = [
        {"key": key, "model": model} | {name: row[name] for name in (*KINDS, "estimated")}
        for key, model, row in every[:_ROWS_SHOWN]
    ]
    return {"rows": shown, "total": len(every)}


def _weight(tokens: Counter[str]) -> int:
    return tokens["prompt"] + tokens["completion"]
