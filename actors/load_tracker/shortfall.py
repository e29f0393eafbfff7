"""Notices a worker that lacks a large part of its predicted hits, even if most are there."""

from collections import deque

_REPLIES, _FEWEST_SHORT = 64, 4
_RAISED_AT, _CLEARED_AT = 0.15, 0.07
_ROUGHNESS = 0.1  # of a prediction that rests on an estimate of the tokens


class Shortfall:
    def __init__(self) -> None:
        self.share: float | None = None  # of the predicted tokens, while it is large
        self._replies = deque[tuple[int, int]](maxlen=_REPLIES)  # tokens: predicted, and missing

    def note(self, predicted: int, reported: int, slack: int) -> None:
        missing = predicted - max(0, reported)
        is_short = missing > max(slack, _ROUGHNESS * predicted)
        self._replies.append((predicted, missing * is_short))
        if is_short or self.share:
            shorts = [tokens for _, tokens in self._replies if tokens]
            share = sum(shorts) / max(1, sum(tokens for tokens, _ in self._replies))
            is_proven = len(shorts) >= _FEWEST_SHORT and len(self._replies) >= _REPLIES // 4
            is_large = share > _CLEARED_AT if self.share else is_proven and share >= _RAISED_AT
            self.share = round(share, 2) if is_large else None
