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
        self._last: tuple[str, list[WorkerSpec] | SourceError] | None = None

    async def look(self) -> None:
        with trio.move_on_after(ANSWER_SECS):
            read = await trio.to_thread.run_sync(
                self._read, abandon_on_cancel=True, limiter=self._one_thread
            )
            if isinstance(read, SourceError):
                raise SourceError(read.cause, str(read))
            self.found(read)
            return
        raise SourceError(Cause.source_file, f"reading it took over {ANSWER_SECS:g} s")

    def _read(self) -> list[WorkerSpec] | SourceError:
        path = Path(self.place)
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise ValueError("it is not a regular file")
            document = read_text(path)
        except OSError as error:
            return SourceError(Cause.source_file, f"it cannot be read: {error.strerror}")
        except ValueError as error:
            return SourceError(Cause.source_file, str(error))
        if self._last is None or self._last[0] != document:
            try:
                self._last = (document, self._parse(document))
            except SourceError as error:
                self._last = (document, error)
            except RecursionError:
                self._last = (document, SourceError(Cause.source_file, "it is nested too deeply"))
            except ValueError as error:
                self._last = (document, SourceError(Cause.source_file, str(error)))
        return self._last[1]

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
