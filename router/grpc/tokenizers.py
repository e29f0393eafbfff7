"""The tokenizers that gRPC workers hand out, for models that have none configured."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from io import BytesIO
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import structlog
import trio

from actors.runtime.snapshots import Published
from messages.config import Config, WorkerSpec
from messages.fleet import Fleet, ModelPools, Worker
from router.grpc.services import service_for
from router.http.client import HttpClient
from router.process.threads import in_thread

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_MAX_FILE_BYTES = 128 * 2**20
_FETCH_SECS = 60.0
_WORKERS_ASKED = 3  # before it counts as a failure
_LONGEST_PAUSE_SECS = 60.0
_REST_SECS = 0.05  # between two looks at a fleet that keeps changing

log = structlog.get_logger()


class _Source(NamedTuple):
    name: str  # as the workers call it
    chat_template: str | None
    # The id and the restarts of the oldest worker. Once all have new files, it has them too.
    process: tuple[int, int] = (0, 0)


_NOT_FETCHING = _Source("", None)


@dataclass
class _Fetch:
    source: _Source
    workers: list[Worker]
    loaded: "LocalTokenizer | None" = None
    failure: str | None = None
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class WorkerTokenizers:
    def __init__(self, config: Published[Config], client: HttpClient) -> None:
        self._config = config
        self._client = client
        self._fetches: dict[str, _Fetch] = {}  # by model
        self._limiter = trio.CapacityLimiter(2)

    def get(self, model: str) -> "LocalTokenizer | None":
        return self._fetches[model].loaded if model in self._fetches else None

    def status(self) -> dict[str, str]:
        """One that is loading is left out: its requests wait, and the router stays ready."""
        return {
            model: failed(each.failure, each.loaded) if each.failure else "loaded"
            for model, each in self._fetches.items()
            if each.loaded or each.failure
        }

    async def run(self, fleet: Published[Fleet]) -> None:
        async with trio.open_nursery() as nursery:
            with fleet.changes() as changes:
                self._config.watch(changes)
                try:
                    config = self._config.value
                    while True:
                        reloaded, config = config is not self._config.value, self._config.value
                        self._follow(fleet.value, reloaded, nursery)
                        await trio.sleep(_REST_SECS if self._fetches else 0)
                        await changes.receive()
                finally:
                    self._config.unwatch(changes)

    def _follow(self, fleet: Fleet, reloaded: bool, nursery: trio.Nursery) -> None:
        former, self._fetches = self._fetches, {}
        for model, pools in fleet.models.items():
            settings = self._config.value.models.get(model) if pools.has_grpc else None
            old = former.get(model)
            if settings and settings.tokenizer:
                if old and old.loaded:  # it serves until the configured one has loaded
                    self._fetches[model] = _Fetch(_NOT_FETCHING, [], old.loaded)
                continue
            if not (pools.has_grpc and (by_name := _by_tokenizer(pools))):
                continue
            # That of most workers, and not a canary's because it answered first.
            in_use = old and old.source.name
            _, _, name = max((len(having), n == in_use, n) for n, having in by_name.items())
            oldest = by_name[name][0]
            process = oldest.id, oldest.facts.tokens.restarts if oldest.facts.tokens else 0
            source = _Source(name, settings.chat_template if settings else None, process)
            if old and old.source == source and not reloaded:
                old.workers = by_name[name]
                self._fetches[model] = former.pop(model)
            else:  # the old one serves until this has loaded
                self._fetches[model] = _Fetch(source, by_name[name], old.loaded if old else None)
                nursery.start_soon(self._keep_trying, model, self._fetches[model])
        for fetch in former.values():
            fetch.scope.cancel()

    async def _keep_trying(self, model: str, fetch: _Fetch) -> None:
        turns: Iterator[int] = count()
        pause = 1.0
        with fetch.scope:
            while failure := await self._ask_some(fetch, turns):
                if failure != fetch.failure:
                    log.error("tokenizer failed", model=model, error=failure)
                fetch.failure = failure
                await trio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECS)
            fetch.failure = None
            log.info("tokenizer loaded", model=model, tokenizer=fetch.source.name)

    async def _ask_some(self, fetch: _Fetch, turns: Iterator[int]) -> str | None:
        failure = None
        for _ in fetch.workers[:_WORKERS_ASKED]:
            worker = fetch.workers[next(turns) % len(fetch.workers)]
            try:
                async with self._limiter:
                    local = await fetch_tokenizer(
                        self._client,
                        worker.spec,
                        worker.facts.framework,
                        fetch.source.chat_template,
                    )
                local.check_can_replace(fetch.loaded)
                fetch.loaded = local
                return None
            except Exception as error:  # the libraries raise all kinds
                cause = " ".join(str(error).split())[:300] or type(error).__name__
                failure = f"none is configured, and {worker.url} gave none that loads: {cause}"
        return failure


def failed(reason: str, in_use: "LocalTokenizer | None") -> str:
    return f"failed: {'The one loaded before stays in use. ' if in_use else ''}{reason}"


def _by_tokenizer(pools: ModelPools) -> dict[str, list[Worker]]:
    found: dict[str, list[Worker]] = {}
    for target in sorted(pools.targets, key=lambda each: each.worker.id):
        if not target.rank and (tokens := target.worker.facts.tokens):
            found.setdefault(tokens.tokenizer, []).append(target.worker)
    return found


async def fetch_tokenizer(
    client: HttpClient, spec: WorkerSpec, framework: str, chat_template: str | None
) -> "LocalTokenizer":
    from router.grpc.services.questions import GrpcClient

    with closing(GrpcClient(client, spec, _FETCH_SECS)) as asking:
        archive = await asking.tokenizer_archive(service_for(framework))
    return await in_thread(unpacked, archive, chat_template, abandon_on_cancel=True)


def unpacked(archive: bytes, chat_template: str | None) -> "LocalTokenizer":
    """No path in the archive is followed: a few files are read by name, within a bound."""
    from router.prompts.exact.local import LocalTokenizer

    with ZipFile(BytesIO(archive)) as files, TemporaryDirectory() as folder:
        names = set(files.namelist()).intersection(_FILES)
        if "tokenizer.json" not in names:
            raise ValueError("its archive has no tokenizer.json")
        for name in names:
            if files.getinfo(name).compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                raise ValueError(f"{name} is not deflated")  # others are read without a bound
            with files.open(name) as file:
                content = file.read(_MAX_FILE_BYTES + 1)
            if len(content) > _MAX_FILE_BYTES:
                raise ValueError(f"{name} is over {_MAX_FILE_BYTES} bytes")
            Path(folder, name).write_bytes(content)
        return LocalTokenizer(folder, chat_template)
