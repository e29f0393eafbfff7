"""The APIs that clients speak. A new one is a subclass of `Api`, and an entry in `_APIS`."""

import re

from router.apis.api import Api, Endpoint, is_on
from router.apis.chat import Chat
from router.apis.messages import Messages
from router.apis.native import Native
from router.apis.responses import Responses
from router.http.exchange import Exchange
from router.http.wire import RefusalError

__all__ = ["STORED_RESPONSE", "Api", "Endpoint", "api_for", "find_endpoint", "is_on", "require_get"]

_APIS = (Chat(), Responses(), Messages(), Native())

_ENDPOINTS = [endpoint for api in _APIS for endpoint in api.endpoints()]
_BY_PATH = {each.name: each for each in _ENDPOINTS if "{id}" not in each.name}
_BY_PATH |= {alias: each for each in _ENDPOINTS for alias in each.aliases}
_BY_PATTERN = {
    re.compile(each.name.replace("{id}", r"([\w-]{1,256})"), re.ASCII): each
    for each in _ENDPOINTS
    if "{id}" in each.name
}
STORED_RESPONSE = next(each for each in _ENDPOINTS if each.name == "/v1/responses/{id}")


def find_endpoint(method: str, path: str) -> tuple[Endpoint, str | None]:
    """The route, and the id of the stored response that the path names."""
    endpoint, stored = (_BY_PATH[path], None) if path in _BY_PATH else _with_id(path)
    if method not in endpoint.methods:
        raise _wrong_method(path, endpoint.methods)
    return endpoint, stored


def _with_id(path: str) -> tuple[Endpoint, str]:
    for pattern, endpoint in _BY_PATTERN.items():
        if found := pattern.fullmatch(path):
            return endpoint, found[1]
    raise RefusalError(404, "route_not_found", f"The router does not serve {path[:200]!r}.")


def api_for(path: str) -> Api:
    """The API in whose envelope an error on this path is sent, served or not."""
    if path in _BY_PATH:
        return _BY_PATH[path].api
    return next((api for api in _APIS if api.prefix and path.startswith(api.prefix)), _APIS[0])


def _wrong_method(path: str, allowed: tuple[str, ...]) -> RefusalError:
    message = f"{path[:200]} takes {' or '.join(allowed)}."
    return RefusalError(405, "method_not_allowed", message, {"allow": ", ".join(allowed)})


def require_get(exchange: Exchange) -> None:
    if exchange.method not in ("GET", "HEAD"):
        raise _wrong_method(exchange.path, ("GET", "HEAD"))
