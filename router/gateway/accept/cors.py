"""Which web pages may call the gateway, and the headers that tell their browsers so."""

import re

from messages.config import Config
from router.http.exchange import Exchange
from router.http.wire import Headers, RefusalError

_LOOPBACK = re.compile(r"https?://(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d{1,5})?", re.ASCII)


def allow_origin(exchange: Exchange, config: Config) -> None:
    """Let the page read whatever response this request gets, if its origin may."""
    origin = exchange.headers.get("origin", "")
    listed = {each.lower().rstrip("/") for each in config.cors_origins}
    if origin and (_LOOPBACK.fullmatch(origin) or origin in listed or "*" in listed):
        exchange.added_headers = {
            "access-control-allow-origin": origin,
            "access-control-expose-headers": "*",
            "vary": "origin",
        }


def is_preflight(exchange: Exchange) -> bool:
    return exchange.method == "OPTIONS" and "origin" in exchange.headers


async def answer_preflight(exchange: Exchange) -> None:
    if not exchange.added_headers:
        origin = exchange.headers["origin"][:200]
        message = f"Pages on {origin!r} may not call this router (cors_origins)."
        raise RefusalError(403, "origin_not_allowed", message)
    allowed = {
        "access-control-allow-methods": "GET, POST, DELETE",
        "access-control-allow-headers": exchange.headers.get("access-control-request-headers", ""),
        "access-control-max-age": "600",
    }
    await exchange.respond(204, allowed)


def without_cors(headers: Headers) -> Headers:
    """Engines let every origin in. That is for the router to decide."""
    return {name: text for name, text in headers.items() if not name.startswith("access-control-")}
