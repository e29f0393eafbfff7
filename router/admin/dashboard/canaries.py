"""The sides of the models with `shares`, compared over the last few minutes. No I/O."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from messages.tallies import FINE_BOUNDS, Side
from router.admin.dashboard.trends import SPAN_SECS, Counts, Window, percentile

_SIDES_SHOWN = 24
_BOUNDS = (*map(float, FINE_BOUNDS), math.inf)


class SideTrends:
    def __init__(self) -> None:
        self._sides: Sequence[Side] = ()
        self._windows: dict[tuple[str, str], tuple[Window, Window]] = {}

    def add(self, now: float, sides: Sequence[Side]) -> None:
        self._sides = sides[:_SIDES_SHOWN]
        known, self._windows = self._windows, {}
        for side in self._sides:
            key, tally = (side.model, side.name), side.tally
            attempts, first_tokens = self._windows[key] = known.get(key) or (Window(), Window())
            counts: dict[str | float, float] = {"secs": tally.duration.total_secs}
            counts.update(tally.attempts.items())
            attempts.add(now, counts)
            first_tokens.add(
                now, dict(zip(_BOUNDS, accumulate(tally.first_token.counts), strict=True))
            )

    def rows(self) -> list[dict[str, Any]]:
        return [
            _row(
                side, *(each.growth(SPAN_SECS)[0] for each in self._windows[side.model, side.name])
            )
            for side in self._sides
        ]


def _row(side: Side, attempts: Counts, first_tokens: Counts) -> dict[str, Any]:
    succeeded, errors = attempts["ok"], attempts["failed"] + attempts["declined"]
    ended = succeeded + errors + attempts["cancelled"]
    # A stream that still waits will have its first token no sooner than now.
    waits = sorted(side.unanswered_secs)
    first_tokens = {bound: first_tokens[bound] + bisect_right(waits, bound) for bound in _BOUNDS}
    return {
        "model": side.model,
        "side": side.name,
        "share": side.share,
        "available_workers": side.available_workers,
        "attempts": ended,
        "errors": errors / (succeeded + errors) if succeeded + errors else None,
        "abandoned": attempts["cancelled"] / ended if ended else None,
        "ttft_p50": percentile(first_tokens, 0.5),
        "ttft_p90": percentile(first_tokens, 0.9),
        "mean_secs": attempts["secs"] / succeeded if succeeded else None,
    }
