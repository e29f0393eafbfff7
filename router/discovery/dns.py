"""A name whose every address is a worker, such as a headless service's."""

import socket
from urllib.parse import urlsplit

import trio

from actors.findings import Cause
from messages.config import DiscoverySettings, WorkerSpec
from router.config.convert import ConfigError
from router.config.discovery import found_worker, url_at
from router.discovery.source import ANSWER_SECS, Source, SourceError, require_at_most


class DnsSource(Source):
    origin = "dns"
    pause_secs = 2.0

    def __init__(self, settings: DiscoverySettings) -> None:
        super().__init__(settings)
        parts = urlsplit(self.place)
        self._name = parts.hostname or ""
        port = f":{parts.port}" if parts.port else ""
        self._url = f"{parts.scheme}://{{host}}{port}{parts.path}"
        self._workers: dict[str, WorkerSpec] = {}  # by address

    async def look(self) -> None:
        addresses = await self._resolve()
        require_at_most(len(addresses))
        if addresses != self._workers.keys():
            self._workers = await trio.to_thread.run_sync(self._workers_at, addresses)
        self.found(self._workers.values())

    async def _resolve(self) -> set[str]:
        try:
            with trio.fail_after(ANSWER_SECS):
                answers = await trio.socket.getaddrinfo(self._name, None, type=socket.SOCK_STREAM)
        except trio.TooSlowError:
            raise SourceError(Cause.source_dns, "the resolver did not answer") from None
        except (OSError, UnicodeError) as error:
            raise SourceError(Cause.source_dns, f"the name does not resolve: {error}") from None
        # An engine with an address of each family is still one worker.
        ipv4 = [answer for answer in answers if answer[0] == socket.AF_INET]
        return {str(answer[4][0]) for answer in ipv4 or answers}

    def _workers_at(self, addresses: set[str]) -> dict[str, WorkerSpec]:
        try:
            return {
                address: self._workers.get(address)
                or found_worker(self.settings, {"url": url_at(self._url, address, None)})
                for address in sorted(addresses)
            }
        except ConfigError as error:
            raise SourceError(Cause.source_dns, str(error)) from None
