"""Keeps each model's tokenizers loaded: the configured one, or else those of its gRPC workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import TYPE_CHECKING, NamedTuple

import structlog
import trio

from actors.runtime.snapshots import Published
from messages.config import Config, ModelSettings
from messages.fleet import Fleet, Worker
from router.grpc.services.tokenizer_files import by_tokenizer, checksum, fetch_archive, unpacked
from router.http.client import HttpClient
from router.process.threads import in_thread
from router.prompts.exact.samples import reason

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

_LOAD_SECS = 120.0
_LOADS_AT_ONCE = 4
_MOST_OF_A_MODEL = 4  # each of its requests is tokenized with every one
_WORKERS_ASKED = 3  # before it counts as a failure
_LONGEST_PAUSE_SECS = 60.0
_REST_SECS = 0.05  # between two looks at a fleet that keeps changing

log = structlog.get_logger()


class _Files(NamedTuple):
    """Models with the same files share a tokenizer."""

    tokenizer: str  # its name, or its checksum if workers hand it out
    chat_template: str | None
    handed_out: bool = False


_Use = tuple[str, str | None]  # a model, and a checksum unless its tokenizer is configured


@dataclass
class _Loading:
    loaded: "LocalTokenizer | None" = None
    failure: str | None = None
    workers: Sequence[Worker] = ()
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Tokenizers:
    def __init__(self, config: Published[Config], client: HttpClient) -> None:
        self._config, self._client = config, client
        self._wanted: dict[_Use, _Files] = {}
        self._loadings: dict[_Files, _Loading] = {}
        self._in_use: dict[_Use, LocalTokenizer] = {}  # until its files have been loaded again
        self._checksums: dict[str, list[str]] = {}  # by model, the commonest first
        self._threads = trio.CapacityLimiter(_LOADS_AT_ONCE)  # a hung load keeps its place
        self._fetches = trio.CapacityLimiter(_LOADS_AT_ONCE)

    def get(self, model: str) -> "LocalTokenizer | None":
        """The configured one, or else the commonest."""
        if model in self._checksums:
            return next(iter(self.loaded(model).values()), None)
        return self._in_use.get((model, None))

    def loaded(self, model: str) -> "dict[str | None, LocalTokenizer]":
        """By checksum, the commonest first. None stands for the configured one, which all get."""
        if configured := self._in_use.get((model, None)):
            return {None: configured}
        checksums = self._checksums.get(model, ())
        return {each: local for each in checksums if (local := self._in_use.get((model, each)))}

    def have_failed(self, model: str) -> bool:
        """All of its tokenizers, so that none is worth waiting for."""
        wanted = [files for (name, _), files in self._wanted.items() if name == model]
        return bool(wanted) and all(self._loadings[files].failure for files in wanted)

    def status(self) -> dict[str, str]:
        """The workers' ones are left out while they load, so that the router stays ready."""
        states, failures = {}, {}
        handed_out = {use: files for use, files in self._wanted.items() if files.handed_out}
        for use, files in (handed_out | self._configured()).items():
            model = use[0]
            if (loading := self._loadings.get(files)) and loading.failure:
                before = "The one loaded before stays in use. " if self._before(use) else ""
                failures[model] = f"failed: {before}{loading.failure}"
            elif self.get(model) or not files.handed_out:
                states[model] = "loaded" if self.get(model) else "loading"
        crowded = f"failed: its gRPC workers have over {_MOST_OF_A_MODEL}, so some get no requests"
        many = (model for model, each in self._checksums.items() if len(each) > _MOST_OF_A_MODEL)
        return states | dict.fromkeys(many, crowded) | failures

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
        wanted, handed_out, self._checksums = self._configured(), self._checksums, {}
        workers: dict[_Files, list[Worker]] = {}
        for model, pools in fleet.models.items():
            # The workers' ones stay until one that a reload has configured takes their place.
            stay = model in handed_out and (model, None) not in self._in_use
            if pools.has_grpc and (stay or (model, None) not in wanted):
                template = self._config.value.models.get(model, ModelSettings()).chat_template
                self._checksums[model] = list(having := by_tokenizer(pools))
                for each in islice(having, _MOST_OF_A_MODEL):
                    # Workers that give none have nothing in common with another model's.
                    files = wanted[model, each] = _Files(each or model, template, handed_out=True)
                    workers.setdefault(files, []).extend(having[each])
        former, self._loadings, self._wanted = self._loadings, {}, wanted
        self._in_use = {use: local for use, local in self._in_use.items() if use in wanted}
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
        for use in wanted.keys() - self._in_use.keys():  # it may share one that has loaded
            if local := self._loadings[wanted[use]].loaded:
                self._in_use[use] = local

    def _configured(self) -> dict[_Use, _Files]:
        return {
            (model, None): _Files(settings.tokenizer, settings.chat_template)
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
            workers = loading.workers
            worker = workers[next(turns) % len(workers)] if files.handed_out else None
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
            archive = await fetch_archive(self._client, worker.spec, worker.facts.framework)
            local = await unpack_tokenizer(archive, files.chat_template)
        if checksum(archive) != files.tokenizer:
            raise ValueError("its files have changed since it was discovered")
        return local

    def _before(self, use: _Use) -> "LocalTokenizer | None":
        """What serves until it has loaded. One worker's never stands in for another's."""
        return self.get(use[0]) if use[1] is None else self._in_use.get(use)

    def _adopt(self, files: _Files, loading: _Loading, local: "LocalTokenizer") -> None:
        uses = [use for use, wanted in self._wanted.items() if wanted == files]
        for use in uses:
            local.check_can_replace(self._before(use))
        if local is not loading.loaded:
            log.info("tokenizer loaded", tokenizer=files.tokenizer)
        loading.loaded = local
        self._in_use |= dict.fromkeys(uses, local)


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


async def unpack_tokenizer(archive: bytes, chat_template: str | None) -> "LocalTokenizer":
    def load() -> "LocalTokenizer":
        with unpacked(archive) as folder:
            return _open(folder, chat_template)

    return await in_thread(load, abandon_on_cancel=True)


def _open(name: str, chat_template: str | None) -> "LocalTokenizer":
    from router.prompts.exact.local import LocalTokenizer  # slow to import, and often not needed

    return LocalTokenizer(name, chat_template)
