"""The rules for `[cluster]`. No message repeats the URL, which may hold a password."""

from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from messages.config import ClusterSettings
from router.config.convert import ConfigError

_TLS_BY_SCHEME = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}


@dataclass(frozen=True)
class StoreAddress:
    """Its text has no credentials."""

    host: str
    port: int
    database: int
    tls: bool
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'rediss' if self.tls else 'redis'}://{host}:{self.port}/{self.database}"


def store_address(settings: ClusterSettings) -> StoreAddress:
    scheme = settings.url.partition("://")[0].lower()
    if scheme not in _TLS_BY_SCHEME:
        raise ConfigError("cluster.url", "must start with redis://, or rediss:// for TLS")
    try:
        parts = urlsplit(settings.url)
        host, port = parts.hostname or "", 6379 if parts.port is None else parts.port
        database = int(parts.path.strip("/") or 0)
        if not (host.encode("idna") and port) or database < 0 or parts.query or parts.fragment:
            raise ValueError
    except ValueError:
        raise ConfigError(
            "cluster.url",
            "must be redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE]; "
            "a password with / ? or # goes in cluster.password",
        ) from None
    password = settings.password or unquote(parts.password or "")
    username = unquote(parts.username or "")
    return StoreAddress(
        host, port, database, _TLS_BY_SCHEME[scheme], username or None, password or None
    )
