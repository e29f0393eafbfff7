"""The admin application: its blueprints, its guard and its errors."""

from typing import Any, cast

import msgspec
import structlog
from quart import Response, request, websocket
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException

from actors.runtime.replies import NoAnswer
from router.admin import (
    explanations,
    index,
    metrics,
    openapi,
    requests,
    selection,
    status,
    workers,
)
from router.admin.api import Admin, invalid
from router.admin.dashboard.routes import install_dashboard
from router.admin.dashboard.sampler import Sampler
from router.admin.guard import bearer, guard, token_matches
from router.config.convert import ConfigError
from router.http.wire import RefusalError, internal_error

log = structlog.get_logger()

API_MODULES = (workers, status, requests, explanations, metrics, selection, index, openapi)
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error"}


class _App(QuartTrio):
    async def asgi_app(self, scope: Any, receive: Any, send: Any) -> None:
        config = self.extensions["warmroute"].core.config.value  # a reload may have changed it
        self.config["MAX_CONTENT_LENGTH"] = config.max_payload_size
        self.config["BODY_TIMEOUT"] = config.client_body_timeout_secs
        await super().asgi_app(scope, receive, send)


def create_app(admin: Admin, sampler: Sampler) -> QuartTrio:
    app = _App(__name__, static_folder=None)
    app.extensions["warmroute"] = admin
    app.config["RESPONSE_TIMEOUT"] = None  # it would cut a long response without a word
    for module in API_MODULES:
        app.register_blueprint(module.api)
    install_dashboard(app, sampler)

    @app.before_request
    async def guard_request() -> None:
        guard(request)
        if token_matches(bearer(request)):  # the guard also passes those who ask for a public page
            cast(Any, request.scope)["state"]["connection"].trusted = True

    @app.before_websocket
    async def guard_websocket() -> None:
        guard(websocket)

    app.after_request(_add_protective_headers)
    app.register_error_handler(Exception, _error_response)
    return app


async def _add_protective_headers(response: Response) -> Response:
    response.headers.setdefault("Cache-Control", "no-store")
    response.headers.setdefault("X-Content-Type-Options", "nosniff")
    response.headers.setdefault("X-Frame-Options", "DENY")
    return response


async def _error_response(error: Exception) -> Response:
    refusal = _as_refusal(error)
    status, headers = refusal.status, refusal.headers
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return Response(msgspec.json.encode({"error": refusal.error | {"type": kind}}), status, headers)


def _as_refusal(error: Exception) -> RefusalError:
    match error:
        case RefusalError():
            return error
        case ConfigError():
            return invalid(str(error))
        case NoAnswer():
            return RefusalError(503, "router_unavailable", f"{error}; try again")
        case HTTPException():
            code = error.name.lower().replace(" ", "_")
            allowed = {name: value for name, value in error.get_headers() if name == "Allow"}
            return RefusalError(error.code or 500, code, error.description or code, allowed)
    log.error("admin request failed", exc_info=error)
    return internal_error()
