"""Tokens from a worker: for models without a tokenizer of their own here, and for media."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import structlog
import trio

from actors.probe import NotAsked, ProbeFailed
from messages.fleet import Worker
from router.engines import engine_tokens
from router.engines.client import Declined, EngineClient, NotOffered
from router.http.client import HttpClient
from router.prompts.cooldowns import Cooldowns
from router.prompts.exact.token_sources import TokenSources

T = TypeVar("T")

_ATTEMPTS = 2
_REST_SECS = 10.0
_REST_NOT_OFFERED_SECS = 600.0
_MAX_LOOKED_AT = 64  # keeps a request cheap when thousands of workers rest

log = structlog.get_logger()


class RemoteTokenizer:
    def __init__(self, client: HttpClient, job: str = "tokenize") -> None:
        self._client = client
        self._job = job
        self._resting = Cooldowns(_REST_SECS)  # by worker and incarnation

    async def tokenize(
        self, sources: TokenSources, deadline: float, request: dict[str, Any]
    ) -> bytes | None:
        """Packed tokens from the next worker in turn, or None if there are none in time."""
        question = partial(engine_tokens, framework=sources.framework, request=request)
        return await self.ask(sources, deadline, question)

    def may_ask(self, workers: Sequence[Worker]) -> bool:
        return not all(self._resting.is_on((each.id, each.incarnation)) for each in workers)

    async def ask(
        self,
        sources: TokenSources,
        deadline: float,
        question: Callable[[EngineClient], Awaitable[T]],
        blames: bool = True,
    ) -> T | None:
        """Unless it `blames`, a failure rests nobody."""
        for attempt in range(min(_ATTEMPTS, len(sources.workers))):
            remaining = deadline - trio.current_time()
            if remaining <= 0 or (worker := self._next(sources)) is None:
                break
            client = EngineClient(self._client, worker.spec, remaining)
            key = (worker.id, worker.incarnation)
            try:
                with trio.fail_at(deadline):
                    answer = await question(client)
                self._resting.end(key)
                return answer
            except Declined:
                self._resting.end(key)
                break  # every worker would say the same
            except NotAsked:
                break
            except (ProbeFailed, trio.TooSlowError) as error:
                had_time = attempt == 0 or trio.current_time() < deadline
                if had_time and (blames or isinstance(error, NotOffered)):
                    self._rest(worker, error)
        return None

    def _next(self, sources: TokenSources) -> Worker | None:
        for _ in range(min(len(sources.workers), _MAX_LOOKED_AT)):
            worker = sources.workers[next(sources.turn) % len(sources.workers)]
            if self._resting.allows((worker.id, worker.incarnation)):
                return worker
        return None

    def _rest(self, worker: Worker, error: Exception) -> None:
        if (key := (worker.id, worker.incarnation)) not in self._resting:
            log.warning(f"{self._job} failed", worker=worker.url, error=str(error) or "timed out")
            self._resting.begin(key, 0)  # a first failure may be the body's fault
        if isinstance(error, NotOffered):
            self._resting.begin(key, _REST_NOT_OFFERED_SECS)
