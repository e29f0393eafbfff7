"""Who may use the admin port."""

import hmac
import re
from collections.abc import Callable
from typing import TypeVar

from quart import current_app
from quart.wrappers.base import BaseRequestWebsocket

from router.admin.api import current_admin, reading_views
from router.http.wire import RefusalError
from router.process.listeners import is_loopback

View = TypeVar("View", bound=Callable[..., object])

_public_views: set[Callable[..., object]] = set()


def public(view: View) -> View:
    """Serve it without the token: a static page, or a socket that asks for the token itself."""
    _public_views.add(view)
    return view


def token_matches(presented: str) -> bool:
    """Whether it may read."""
    config = current_admin().core.config.value
    tokens = (config.admin_token, config.admin_read_token)
    return not config.admin_token or any(_is(presented, token) for token in tokens)


def may_change(presented: str) -> bool:
    admin_token = current_admin().core.config.value.admin_token
    return not admin_token or _is(presented, admin_token)


def _is(presented: str, token: str | None) -> bool:
    if not token:
        return False
    return hmac.compare_digest(presented.encode(errors="replace"), token.encode())


def guard(caller: BaseRequestWebsocket) -> None:
    headers = caller.headers
    host = headers.get("Host", "").lower()
    # Without a token, a page whose name resolves to loopback would count as the same site.
    admin_token = current_admin().core.config.value.admin_token
    if current_admin().lifecycle.admin_token.made and caller.path == "/metrics":
        admin_token = None  # a scraper cannot read the state folder
    if not admin_token and not is_loopback(re.sub(r":\d+$", "", host)):
        raise RefusalError(
            403, "foreign_host", "without an admin_token, Host must be a loopback name"
        )

    origin = headers.get("Origin")
    site = headers.get("Sec-Fetch-Site")
    follows_link = caller.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
    # A browser's word that it is the same origin holds behind a proxy that rewrites Host.
    foreign_origin = origin is not None and origin.lower().partition("://")[2] != host
    if (foreign_origin and site != "same-origin") or (
        site in ("cross-site", "same-site") and not follows_link
    ):
        raise RefusalError(403, "cross_site_request", "the admin port refuses cross-site requests")

    view = current_app.view_functions.get(caller.endpoint or "")
    if view in _public_views or not admin_token:
        return
    if not token_matches(bearer(caller)):
        message = "send the admin token as a bearer token"
        raise RefusalError(401, "invalid_admin_token", message, {"www-authenticate": "Bearer"})
    if not (caller.method in ("GET", "HEAD") or view in reading_views):
        refuse_read_token(caller, "this token may only read")


def refuse_read_token(caller: BaseRequestWebsocket, reason: str) -> None:
    if not may_change(bearer(caller)):
        raise RefusalError(403, "read_only_token", f"{reason}; send the admin token")


def bearer(caller: BaseRequestWebsocket) -> str:
    scheme, _, presented = caller.headers.get("Authorization", "").partition(" ")
    return presented.strip() if scheme.lower() == "bearer" else ""
