"""The protocols that reach workers. A new one is a `Transport`, listed under its URL scheme."""

from router.gateway.transports.http import HttpTransport
from router.gateway.transports.transport import Transport
from router.http.client import HttpClient


class Transports:
    """Implements `actors.gateway.Connections`."""

    def __init__(self, client: HttpClient) -> None:
        http = HttpTransport(client)
        self._by_scheme: dict[str, Transport] = {"http": http, "https": http}

    def to(self, worker_url: str) -> Transport:
        return self._by_scheme[worker_url.partition(":")[0].lower()]

    def abandon(self, worker: str, reason: str) -> None:
        self.to(worker).abandon(worker, reason)

    def silent_secs(self, worker: str) -> float | None:
        return self.to(worker).silent_secs(worker)
