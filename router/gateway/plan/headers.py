"""What a client's headers ask of routing, and which of them a worker sees."""

import re
from collections.abc import Callable
from typing import Any

from messages.config import Config
from messages.routing import Constraints
from router.http.wire import Headers, RefusalError, end_to_end

CREDENTIALS = ("authorization", "x-api-key")

# These would let a client overrule the router at the engine.
_WITHHELD_PREFIXES = ("x-override-", "x-warmroute-", "x-data-parallel-rank")


def forwardable(headers: Headers) -> Headers:
    kept = end_to_end(headers, _WITHHELD_PREFIXES)
    kept["accept-encoding"] = "identity"
    return kept


def _name(text: str) -> str:
    if len(text) > 512:
        raise ValueError("at most 512 characters")
    return text


def _integer(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise ValueError("a whole number of at most nine digits")
    return int(text)


def _count(text: str) -> int:
    if (number := _integer(text)) < 0:
        raise ValueError("0 or more")
    return number


def _number(text: str) -> float:
    if not re.fullmatch(r"-?([0-9]{1,9}(\.[0-9]*)?|\.[0-9]+)", text):
        raise ValueError("a decimal number")
    return float(text)


def _seconds(text: str) -> float:
    if (number := _number(text)) < 0:
        raise ValueError("0 or more")
    return number


def _items(text: str) -> tuple[str, ...]:
    items = tuple(_name(item.strip()) for item in text.split(","))
    if not all(items):
        raise ValueError("a comma-separated list with no empty item")
    return items


def _labels(text: str) -> tuple[str, ...]:
    if len(labels := _items(text.encode("latin-1").decode(errors="replace"))) > 64:
        raise ValueError("at most 64 labels")
    return labels


def _weighted_labels(text: str) -> dict[str, float]:
    """Reads `zone=a, fast;weight=2`."""
    weights = {}
    for item in _labels(text):
        label, weighted, weight = (part.strip() for part in item.partition(";"))
        if not label or (weighted and not weight.startswith("weight=")):
            raise ValueError("labels, each with an optional ';weight=NUMBER'")
        weights[label] = _number(weight.removeprefix("weight=")) if weighted else 1.0
    return weights


def _worker_ids(text: str) -> frozenset[int]:
    return frozenset(map(_count, _items(text)))


# Header to field, reader, and the setting without which the header is ignored.
_HINTS: dict[str, tuple[str, Callable[[str], object], str | None]] = {
    "x-session-id": ("session", _name, None),
    "x-routing-key": ("routing_key", _name, None),
    "x-prompt-tokens": ("stated_tokens", _count, None),
    "x-warmroute-max-wait-secs": ("max_wait_secs", _seconds, None),
    "x-warmroute-require-labels": ("required_labels", _labels, None),
    "x-warmroute-prefer-labels": ("preferred_labels", _weighted_labels, None),
    "x-warmroute-pin-worker": ("pinned_worker", _count, "allow_pin_headers"),
    "x-warmroute-pin-rank": ("pinned_rank", _count, "allow_pin_headers"),
    "x-warmroute-allow-workers": ("allowed_workers", _worker_ids, "allow_pin_headers"),
    "x-warmroute-priority": ("priority_jump", _number, "allow_priority_headers"),
    "x-warmroute-strict-priority": ("strict_priority", _integer, "allow_priority_headers"),
    "x-warmroute-class": ("queue_class", _name, "allow_priority_headers"),
}
_HINT_HEADERS = frozenset(_HINTS)


def routing_hints(headers: Headers, config: Config) -> dict[str, Any]:
    """Fields of `Request` by name, and `stated_tokens`."""
    hints: dict[str, Any] = {}
    for header in _HINT_HEADERS.intersection(headers):
        field, read, setting = _HINTS[header]
        if headers[header] and (setting is None or getattr(config, setting)):
            try:
                hints[field] = read(headers[header])
            except ValueError as error:
                message = f"The header {header} must be {error}."
                raise RefusalError(400, "invalid_header", message) from None
    if fields := hints.keys() & Constraints.__struct_fields__:
        hints["constraints"] = Constraints(**{field: hints.pop(field) for field in fields})
    return hints
