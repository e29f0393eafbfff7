"""A JSON file that lists workers. It is polled, which also follows renames and symbolic links."""

import json
import stat
from pathlib import Path

import trio

from actors.findings import Cause
from messages.config import DiscoverySettings, WorkerSpec
from router.config.convert import ConfigError
from router.config.discovery import found_worker
from router.config.text import read_text
from router.discovery.source import ANSWER_SECS, Source, SourceError, require_at_most


class FileSource(Source):
    origin = "file"
    pause_secs = 0.5

    def __init__(self, settings: DiscoverySettings) -> None:
        super().__init__(settings)
        self._one_thread = trio.CapacityLimiter(1)  # a hung mount keeps it

    async def run(self) -> None:
        self._document: str | None = None  # as last read; good or bad, it is parsed once
        await super().run()

    async def look(self) -> None:
        before, self._document = self._document, None
        try:
            with trio.fail_after(ANSWER_SECS):
                self._document = await trio.to_thread.run_sync(
                    self._read, abandon_on_cancel=True, limiter=self._one_thread
                )
            if self._document != before:
                self.found(await trio.to_thread.run_sync(self._parse, self._document))
        except trio.TooSlowError:
            raise SourceError(
                Cause.source_file, f"reading it took over {ANSWER_SECS:g} s"
            ) from None
        except OSError as error:
            raise SourceError(Cause.source_file, f"it cannot be read: {error.strerror}") from None
        except RecursionError:
            raise SourceError(Cause.source_file, "it is nested too deeply") from None
        except ValueError as error:
            raise SourceError(Cause.source_file, str(error)) from None

    def _read(self) -> str:
        path = Path(self.place)
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("it is not a regular file")
        return read_text(path)

    def _parse(self, document: str) -> list[WorkerSpec]:
        if not document.strip():
            raise ValueError("it is empty; for no workers, write []")
        try:
            entries = json.loads(document)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is half-written, or not JSON: {error}") from None
        if not isinstance(entries, list):
            raise ValueError('it must be a list, such as [{"url": "http://gpu1:8000"}]')
        require_at_most(len(entries))
        workers: dict[str, WorkerSpec] = {}
        for i, entry in enumerate(entries):
            settings = {"url": entry} if isinstance(entry, str) else entry
            spec = found_worker(self.settings, settings, f"[{i}]")
            if workers.setdefault(spec.url, spec) != spec:
                raise ConfigError(f"[{i}]", f"{spec.url} is listed twice, with different settings")
        return list(workers.values())
