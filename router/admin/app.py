"""The admin application: its blueprints, its guard and its errors."""

from typing import Any, cast

import structlog
from quart import Response, request, websocket
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from actors.runtime.replies import NoAnswer
from router.admin import (
    dashboard,
    explanations,
    index,
    metrics,
    openapi,
    selection,
    status,
    workers,
)
from router.admin.api import Admin, ApiError
from router.admin.dashboard.sampler import Sampler
from router.admin.guard import guard, token_matches
from router.config.convert import ConfigError
from router.http.wire import RefusalError

log = structlog.get_logger()

API_MODULES = (workers, status, explanations, metrics, selection, index, openapi)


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
    dashboard.install(app, sampler)

    @app.before_request
    async def guard_request() -> None:
        guard(request)
        # The guard also passes those who ask for a public page.
        if token_matches(request.headers.get("Authorization", "").partition(" ")[2].strip()):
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
    match error:
        case RefusalError():  # a dry run raises the gateway's own
            return ApiError(error.status, error.code, str(error)).response()
        case ConfigError():
            return ApiError(400, "invalid_request", str(error)).response()
        case NoAnswer():
            return ApiError(503, "router_unavailable", f"{error}; try again").response()
        case HTTPException():
            code = error.name.lower().replace(" ", "_")
            response = ApiError(error.code or 500, code, error.description or code).response()
            if isinstance(error, MethodNotAllowed):
                response.headers["Allow"] = ", ".join(sorted(error.valid_methods or ()))
            return response
    log.error("admin request failed", exc_info=error)
    return ApiError(500, "internal_error", "the request failed; see the router's log").response()
