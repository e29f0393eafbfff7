"""Turns the ZeroMQ endpoints that an engine names into ones that this host can connect to."""

from urllib.parse import urlsplit

from router.engines.client import MAX_PORT, as_count, as_name
from router.process.listeners import is_loopback

_WILDCARDS = frozenset({"*", "0.0.0.0", "::"})


def reachable(endpoint: object, worker_url: str) -> str | None:
    """None if it cannot be reached. An engine can never point the router at another host."""
    scheme, _, address = (as_name(endpoint) or "").partition("://")
    worker_host = urlsplit(worker_url).hostname or ""
    local = is_loopback(worker_host)
    if scheme == "ipc":
        # A relative path starts from the engine's working directory, which is unknown.
        return f"ipc://{address}" if local and address.startswith(("/", "@")) else None
    host, _, port = address.rpartition(":")
    host = host.strip("[]").lower()
    if scheme != "tcp" or not as_count(port, MAX_PORT):
        return None
    if host in _WILDCARDS:
        # ZeroMQ's wildcard is IPv4, whatever "localhost" resolves to first.
        host = "127.0.0.1" if worker_host == "localhost" else worker_host
    elif host != worker_host and not (local and is_loopback(host)):
        return None
    return f"tcp://[{host}]:{int(port)}" if ":" in host else f"tcp://{host}:{int(port)}"
