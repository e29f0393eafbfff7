"""Keeps the configured tokenizers loaded, through reloads and failed downloads."""

from typing import TYPE_CHECKING, NamedTuple

import structlog
import trio

from actors.runtime.snapshots import Published
from messages.config import Config
from router.grpc.tokenizers import WorkerTokenizers, failed
from router.http.client import HttpClient

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

_LOAD_TIMEOUT_SECS = 120.0
_RETRY_SECS = 300.0
_AWAIT_SECS = 30.0

log = structlog.get_logger()


class _Source(NamedTuple):
    tokenizer: str
    chat_template: str | None


class Tokenizers:
    def __init__(self, config: Published[Config], client: HttpClient) -> None:
        self.of_workers = WorkerTokenizers(config, client)
        self._config = config
        self._loaded: dict[_Source, LocalTokenizer] = {}
        self._in_use: dict[str, LocalTokenizer] = {}  # by model, until its successor has loaded
        self._failed: dict[_Source, str] = {}
        self._limiter = trio.CapacityLimiter(4)

    def get(self, model: str) -> "LocalTokenizer | None":
        configured = self._in_use.get(model) if self._source(model) else None
        return configured or self.of_workers.get(model)

    def status(self) -> dict[str, str]:
        configured = {name: self._state(name, source) for name, source in self._sources().items()}
        return self.of_workers.status() | configured

    async def awaited(self, model: str, patient: bool) -> "LocalTokenizer | str":
        """For a request that cannot go on without it. Text says why there is none."""
        deadline = trio.current_time() + _AWAIT_SECS
        while not (local := self.get(model)):
            state = self.status().get(model, "loading")
            if state != "loading" or not patient or trio.current_time() > deadline:
                return state
            await trio.sleep(0.05)
        return local

    async def run(self) -> None:
        with self._config.changes() as reloads:
            reloaded = True
            while True:
                sources = self._sources()
                wanted = set(sources.values())
                self._in_use = {m: self._in_use[m] for m in sources.keys() & self._in_use.keys()}
                self._loaded = {s: self._loaded[s] for s in wanted & self._loaded.keys()}
                self._failed = {s: self._failed[s] for s in wanted & self._failed.keys()}
                async with trio.open_nursery() as nursery:
                    for source in wanted if reloaded else self._failed:
                        models = [model for model in sources if sources[model] == source]
                        nursery.start_soon(self._load, source, models)
                with trio.move_on_after(_RETRY_SECS) as waiting:
                    await reloads.receive()
                reloaded = not waiting.cancelled_caught

    async def _load(self, source: _Source, models: list[str]) -> None:
        old = self._loaded.get(source)
        try:
            with trio.fail_after(_LOAD_TIMEOUT_SECS):
                local = await trio.to_thread.run_sync(
                    _open, source, old, abandon_on_cancel=True, limiter=self._limiter
                )
            for model in models:
                local.check_can_replace(self.get(model))
        except Exception as error:  # the libraries raise all kinds, bare Exception among them
            reason = "timed out" if isinstance(error, trio.TooSlowError) else str(error)
            self._failed[source] = " ".join(reason.split())[:300] or type(error).__name__
            log.error("tokenizer failed", tokenizer=source.tokenizer, error=self._failed[source])
        else:
            self._loaded[source] = local
            self._in_use |= dict.fromkeys(models, local)
            self._failed.pop(source, None)
            if local is not old:
                log.info("tokenizer loaded", tokenizer=source.tokenizer)

    def _state(self, model: str, source: _Source) -> str:
        if source in self._failed:
            return failed(self._failed[source], self.get(model))
        return "loaded" if self.get(model) else "loading"

    def _source(self, model: str) -> _Source | None:
        settings = self._config.value.models.get(model)
        if settings is None or settings.tokenizer is None:
            return None
        return _Source(settings.tokenizer, settings.chat_template)

    def _sources(self) -> dict[str, _Source]:
        models = self._config.value.models
        return {model: source for model in models if (source := self._source(model))}


def _open(source: _Source, old: "LocalTokenizer | None") -> "LocalTokenizer":
    from router.prompts.exact.local import LocalTokenizer  # slow to import, and often not needed

    return old if old and not old.is_outdated() else LocalTokenizer(*source)
