"""The limits on request bodies: each one's size, and the room that the large ones share."""

from collections import Counter

from messages.config import Config
from router.http.exchange import Exchange
from router.http.wire import RefusalError

_SMALL_BYTES = 65536  # always welcome: max_connections bounds these
_NOTHING = (None, 0)


class HeldBodies:
    """The sizes of the large request bodies that one server holds."""

    def __init__(self) -> None:
        self.total = 0
        self._held: dict[Exchange, tuple[str | None, int]] = {}
        self._by_tenant = Counter[str | None]()

    def check(self, exchange: Exchange, size: int, config: Config) -> None:
        """Refuse a body that may not grow to `size`."""
        if size > (limit := config.max_payload_size):
            message = f"The request's body is over {limit} bytes (max_payload_size)."
            raise RefusalError(413, "payload_too_large", message)
        if size <= _SMALL_BYTES:
            return
        tenant, limit = exchange.tenant, config.max_total_payload_size
        counted_for, counted = self._held.get(exchange, _NOTHING)
        others = self.total - counted
        own = self._by_tenant[tenant] - (counted if counted_for == tenant else 0)
        if others and others + size > limit:
            raise _no_room(f"Bodies fill the router's {limit} bytes")
        # A tenant leaves as much free as it holds, so there is room for the next.
        if tenant and own and own + size > limit - others - size:
            raise _no_room(f"This key's bodies fill its share of the router's {limit} bytes")

    def hold(self, exchange: Exchange, size: int, config: Config) -> None:
        self.check(exchange, size, config)
        if size > _SMALL_BYTES:
            self.release(exchange)
            self._held[exchange] = exchange.tenant, size
            self._by_tenant[exchange.tenant] += size
            self.total += size

    def release(self, exchange: Exchange) -> None:
        tenant, size = self._held.pop(exchange, _NOTHING)
        if size:
            self.total -= size
            self._by_tenant[tenant] -= size
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]


def _no_room(cause: str) -> RefusalError:
    message = f"{cause} (max_total_payload_size)."
    return RefusalError(503, "too_many_large_requests", message, {"retry-after": "1"})
