"""Keeps each model's tokenizer loaded: the configured one, or else one that workers hand out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import structlog
import trio

from actors.runtime.snapshots import Published
from messages.config import Config, ModelSettings, WorkerSpec
from messages.fleet import Fleet, Worker
from router.grpc.services.tokenizer_files import commonest_tokenizer, fetch_archive, unpacked
from router.http.client import HttpClient
from router.process.threads import in_thread
from router.prompts.exact.samples import reason

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

_LOAD_SECS = 120.0
_LOADS_AT_ONCE = 4
_WORKERS_ASKED = 3  # before it counts as a failure
_LONGEST_PAUSE_SECS = 60.0
_REST_SECS = 0.05  # between two looks at a fleet that keeps changing

log = structlog.get_logger()


class _Files(NamedTuple):
    """Models with the same files share a tokenizer."""

    tokenizer: str
    chat_template: str | None
    # If workers hand it out: the oldest one's id and restarts. It is the last to get new files.
    process: tuple[int, int] | None = None


@dataclass
class _Loading:
    loaded: "LocalTokenizer | None" = None
    failure: str | None = None
    workers: Sequence[Worker] = ()
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Tokenizers:
    def __init__(self, config: Published[Config], client: HttpClient) -> None:
        self._config, self._client = config, client
        self._wanted: dict[str, _Files] = {}  # by model
        self._loadings: dict[_Files, _Loading] = {}
        self._in_use: dict[str, LocalTokenizer] = {}  # by model, until its successor has loaded
        self._threads = trio.CapacityLimiter(_LOADS_AT_ONCE)  # a hung load keeps its place
        self._fetches = trio.CapacityLimiter(_LOADS_AT_ONCE)

    def get(self, model: str) -> "LocalTokenizer | None":
        return self._in_use.get(model)

    def status(self) -> dict[str, str]:
        """The workers' one is left out while it loads, so that the router stays ready."""
        states = {}
        handed_out = {model: files for model, files in self._wanted.items() if files.process}
        for model, files in (handed_out | self._configured()).items():
            if (loading := self._loadings.get(files)) and loading.failure:
                before = "The one loaded before stays in use. " if self.get(model) else ""
                states[model] = f"failed: {before}{loading.failure}"
            elif self.get(model) or not files.process:
                states[model] = "loaded" if self.get(model) else "loading"
        return states

    async def run(self, fleet: Published[Fleet]) -> None:
        async with trio.open_nursery() as nursery:
            with fleet.changes() as changes:
                self._config.watch(changes)
                try:
                    config = None
                    while True:
                        reloaded, config = config is not self._config.value, self._config.value
                        self._follow(fleet.value, reloaded, nursery)
                        await trio.sleep(_REST_SECS if self._wanted else 0)
                        await changes.receive()
                finally:
                    self._config.unwatch(changes)

    def _follow(self, fleet: Fleet, reloaded: bool, nursery: trio.Nursery) -> None:
        wanted, workers = self._configured(), {}
        for model, pools in fleet.models.items():
            if pools.has_grpc and model not in wanted:
                in_use = self._wanted[model].tokenizer if model in self._wanted else None
                name, having = commonest_tokenizer(pools, in_use)
                if having and (facts := having[0].facts.tokens):
                    template = self._config.value.models.get(model, ModelSettings()).chat_template
                    wanted[model] = _Files(name, template, (having[0].id, facts.restarts))
                    workers[wanted[model]] = having
        former, self._loadings, self._wanted = self._loadings, {}, wanted
        self._in_use = {model: local for model, local in self._in_use.items() if model in wanted}
        for files in set(wanted.values()):
            if files in former and not reloaded:
                loading = former.pop(files)
            else:
                old = former.get(files, _Loading())
                loading = _Loading(old.loaded, old.failure)
                nursery.start_soon(self._keep_trying, files, loading)
            loading.workers, self._loadings[files] = workers.get(files, ()), loading
        for loading in former.values():
            loading.scope.cancel()
        for model in wanted.keys() - self._in_use.keys():  # it may share one that has loaded
            if local := self._loadings[wanted[model]].loaded:
                self._in_use[model] = local

    def _configured(self) -> dict[str, _Files]:
        return {
            model: _Files(settings.tokenizer, settings.chat_template)
            for model, settings in self._config.value.models.items()
            if settings.tokenizer
        }

    async def _keep_trying(self, files: _Files, loading: _Loading) -> None:
        turns, pause = count(), 1.0
        with loading.scope:
            while failure := await self._try(files, loading, turns):
                if failure != loading.failure:
                    log.error("tokenizer failed", tokenizer=files.tokenizer, error=failure)
                loading.failure = failure
                await trio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECS)
            loading.failure = None

    async def _try(self, files: _Files, loading: _Loading, turns: Iterator[int]) -> str | None:
        """Says why it failed."""
        for _ in range(min(len(loading.workers), _WORKERS_ASKED) or 1):
            worker = loading.workers[next(turns) % len(loading.workers)] if files.process else None
            try:
                self._adopt(files, loading, await self._load(files, worker, loading.loaded))
                return None
            except Exception as error:  # the libraries raise all kinds, bare Exception among them
                failure = reason(error)
        whose = f"none is configured, and {worker.url} gave none that loads: " if worker else ""
        return whose + failure

    async def _load(
        self, files: _Files, worker: Worker | None, old: "LocalTokenizer | None"
    ) -> "LocalTokenizer":
        if not worker:
            return await load_tokenizer(files.tokenizer, files.chat_template, old, self._threads)
        async with self._fetches:
            framework = worker.facts.framework
            return await fetch_tokenizer(self._client, worker.spec, framework, files.chat_template)

    def _adopt(self, files: _Files, loading: _Loading, local: "LocalTokenizer") -> None:
        models = [model for model, wanted in self._wanted.items() if wanted == files]
        for model in models:
            local.check_can_replace(self.get(model))
        if local is not loading.loaded:
            log.info("tokenizer loaded", tokenizer=files.tokenizer)
        loading.loaded = local
        self._in_use |= dict.fromkeys(models, local)


async def load_tokenizer(
    name: str,
    chat_template: str | None,
    old: "LocalTokenizer | None" = None,
    threads: trio.CapacityLimiter | None = None,
) -> "LocalTokenizer":
    """`old` is kept if its files have not changed."""

    def load() -> "LocalTokenizer":
        return old if old and not old.is_outdated() else _open(name, chat_template)

    with trio.move_on_after(_LOAD_SECS):
        return await in_thread(load, abandon_on_cancel=True, limiter=threads)
    raise TimeoutError("timed out")


async def fetch_tokenizer(
    client: HttpClient, spec: WorkerSpec, framework: str, chat_template: str | None
) -> "LocalTokenizer":
    def load(archive: bytes) -> "LocalTokenizer":
        with unpacked(archive) as folder:
            return _open(folder, chat_template)

    archive = await fetch_archive(client, spec, framework)
    return await in_thread(load, archive, abandon_on_cancel=True)


def _open(name: str, chat_template: str | None) -> "LocalTokenizer":
    from router.prompts.exact.local import LocalTokenizer  # slow to import, and often not needed

    return LocalTokenizer(name, chat_template)
