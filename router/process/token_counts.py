"""The tokens that each key has used of each model."""

from collections.abc import Iterator

from messages.config import Config
from messages.requests import FinishedRequest

KINDS = ("prompt", "cached", "completion")
FAMILIES = ("warmroute_tokens", "warmroute_estimated_tokens")
MAX_ROWS = 1024  # pairs of a key and a model; then as many again, for keys alone

_Rows = dict[tuple[str, str], list[int]]


def counts_usage(config: Config) -> bool:
    return bool(config.client_keys) if config.count_usage is None else config.count_usage


class TokenCounts:
    def __init__(self) -> None:
        self._all: _Rows = {}
        self._estimated: _Rows = {}

    def add(self, request: FinishedRequest) -> None:
        if request.prompt_tokens is None:
            return
        labels = request.key or "", request.model or ""
        if labels not in self._all and len(self._all) >= MAX_ROWS:
            labels = labels[0], "other"
            if labels not in self._all and len(self._all) >= 2 * MAX_ROWS:
                labels = "other", "other"
        for rows in (self._all, self._estimated) if request.estimated else (self._all,):
            row = rows.setdefault(labels, [0, 0, 0])
            row[0] += request.prompt_tokens
            row[1] += request.cached_tokens or 0
            row[2] += request.completion_tokens or 0

    def series(self) -> Iterator[tuple[str, str, dict[tuple[str, str, str], int]]]:
        """Each metric's name and meaning, and its tokens by key, model and kind."""
        for name, meaning, rows in (
            ("tokens", "Tokens used. The kind 'cached' is a part of 'prompt'.", self._all),
            ("estimated_tokens", "The part of those that the router estimated.", self._estimated),
        ):
            cells = (
                (pair, cell) for pair, row in rows.items() for cell in zip(KINDS, row, strict=True)
            )
            yield name, meaning, {(*pair, kind): tokens for pair, (kind, tokens) in cells}
