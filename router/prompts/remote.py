"""Tokens from a worker's /tokenize, for models without a tokenizer of their own here."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import structlog
import trio

from actors.blockkeys import pack_tokens
from actors.probe import ProbeFailed
from messages.fleet import Worker
from router.engines import engine_for
from router.engines.api import Declined, EngineApi, NotOffered
from router.http.client import HttpClient

_ATTEMPTS = 2
_REST_SECS = 10.0
_REST_NOT_OFFERED_SECS = 600.0
_MAX_RESTING = 16384
_MAX_LOOKED_AT = 64  # keeps a request cheap when thousands of workers rest

log = structlog.get_logger()


class RemoteTokenizer:
    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._resting: dict[tuple[int, int], float] = {}  # worker and incarnation, until when

    async def tokenize(
        self,
        workers: Sequence[Worker],
        turn: "count[int]",
        request: dict[str, Any],
        deadline: float,
    ) -> bytes | None:
        """Packed tokens from the next worker in `turn`, or None if there are none in time."""
        for attempt in range(_ATTEMPTS):
            remaining = deadline - trio.current_time()
            if remaining <= 0 or (worker := self._next(workers, turn)) is None:
                break
            api = EngineApi(self._client, worker.spec, remaining)
            try:
                with trio.fail_at(deadline):
                    tokens = await engine_for(worker.facts.framework).tokenize(api, request)
                return _packed(tokens)
            except Declined:
                break  # every worker would say the same
            except (ProbeFailed, trio.TooSlowError) as error:
                if attempt == 0 or trio.current_time() < deadline:  # else it had too little time
                    self._rest(worker, error)
        return None

    def _next(self, workers: Sequence[Worker], turn: "count[int]") -> Worker | None:
        now = trio.current_time()
        for _ in range(min(len(workers), _MAX_LOOKED_AT)):
            worker = workers[next(turn) % len(workers)]
            if self._resting.get((worker.id, worker.incarnation), now) <= now:
                return worker
        return None

    def _rest(self, worker: Worker, error: Exception) -> None:
        key, now = (worker.id, worker.incarnation), trio.current_time()
        if self._resting.pop(key, now) <= now:
            log.warning("tokenize_failed", worker=worker.url, error=str(error) or "timed out")
        secs = _REST_NOT_OFFERED_SECS if isinstance(error, NotOffered) else _REST_SECS
        self._resting[key] = now + secs
        if len(self._resting) > _MAX_RESTING:
            del self._resting[next(iter(self._resting))]


def _packed(tokens: list[Any]) -> bytes:
    try:
        return pack_tokens(tokens)
    except (TypeError, OverflowError):
        raise ProbeFailed("/tokenize answered with something other than token ids") from None
