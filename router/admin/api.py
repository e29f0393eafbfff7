"""How admin routes are declared: typed handlers, from which the OpenAPI document follows."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_origin, get_type_hints

import msgspec
from msgspec import Struct
from quart import Blueprint, Response, current_app, request

from actors.runtime.replies import NoAnswer, ask
from messages.address import Address, Reply
from messages.selection import Body
from router.config.convert import convert
from router.gateway.accept.large_bodies import sized_for
from router.gateway.accept.large_json import LargeJson
from router.gateway.report.tallies import Reports
from router.http.wire import RefusalError
from router.prompts import Prompts
from router.storage.admin_token import AdminToken
from router.storage.state_file import StateFile
from router.tree import Core

T = TypeVar("T")
M = TypeVar("M")
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

ANSWER_SECS = 2.0

reading_views: set[Callable[..., object]] = set()


@dataclass
class Lifecycle:
    """What has become of the orders to reload, upgrade and stop. The daemon writes it."""

    reload_error: str | None = None
    upgrade_error: str | None = None
    awaiting_restart: tuple[str, ...] = ()  # settings that a reload could not change
    stopping: bool = False
    admin_token: AdminToken = field(default_factory=AdminToken)


@dataclass(frozen=True, eq=False)
class Admin:
    """What handlers work with."""

    core: Core
    prompts: Prompts
    reports: Reports
    state: StateFile | None
    lifecycle: Lifecycle
    unready_reason: Callable[[], Awaitable[str | None]]  # what /readiness itself asks


def current_admin() -> Admin:
    admin: Admin = current_app.extensions["warmroute"]
    return admin


class ApiError(RefusalError):
    """The admin port has its own values for `type`."""

    @property
    def kind(self) -> str:
        kinds = {401: "authentication_error", 403: "permission_error"}
        return kinds.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")

    def response(self) -> Response:
        response = Response(self.body, self.status, self.headers)
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    name: str
    description: str
    request: Any  # None without a body
    response: Any  # `Response` for plain text
    status: int


class AdminApi(Blueprint):
    """A blueprint whose operations are described by their handlers' annotations."""

    def __init__(self, name: str) -> None:
        super().__init__(name, __name__)
        self.operations: list[Operation] = []

    def operation(
        self,
        method: str,
        path: str,
        *,
        status: int = 200,
        documented_body: Any = None,
        only_reads: bool = False,
    ) -> Callable[[Handler], Handler]:
        """The handler takes the `Admin`, the path's parameters and, if it names one, a `body`.

        `only_reads` opens it to `admin_read_token`, as every GET is.
        """

        def declare(handler: Handler) -> Handler:
            hints = get_type_hints(handler, include_extras=True)
            body_type = hints.get("body")

            async def view(**arguments: Any) -> Response:
                if body_type is not None:
                    arguments["body"] = await _read_body(body_type)
                result = await handler(current_admin(), **arguments)
                if isinstance(result, Response):
                    return result
                return Response(msgspec.json.encode(result), status, mimetype="application/json")

            name, description = handler.__name__, " ".join((handler.__doc__ or "").split())
            self.add_url_rule(path, name, view, methods=[method], strict_slashes=False)
            if only_reads:
                reading_views.add(view)
            body = documented_body or body_type
            self.operations.append(
                Operation(method, path, name, description, body, hints["return"], status)
            )
            return handler

        return declare


async def inquire(address: Address[M], question: Callable[[Reply[T]], M]) -> T | None:
    """For a view that must come out although an actor is stuck."""
    with suppress(NoAnswer):
        return await ask(address, question, ANSWER_SECS)
    return None


async def request_bytes() -> bytes:
    return await request.get_data(cache=False, as_text=False, parse_form_data=False)


def decode_json(data: bytes, kind: type[T], max_values: int) -> T:
    """Raises `msgspec.ValidationError` for JSON of another shape, and else `RefusalError`."""
    try:
        if len(data) > max_values:  # a value takes a byte at least
            LargeJson(data, max_values)
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError:
        raise
    except (ValueError, RecursionError) as error:
        raise _not_an_object(error) from None


async def _read_body(body_type: Any) -> Any:
    data, config = await request_bytes(), current_admin().core.config.value
    read = _prompt_body if issubclass(get_origin(body_type) or body_type, Body) else _settings
    return await sized_for(data, read, data, body_type, config.max_json_values)


def _prompt_body(data: bytes, body_type: Any, max_values: int) -> Any:
    """In one pass, unlike settings: a prompt has many thousands of numbers."""
    try:
        return decode_json(data or b"{}", body_type, max_values)
    except msgspec.ValidationError as error:
        raise ApiError(400, "invalid_request", str(error)[:300]) from None


def _settings(data: bytes, body_type: Any, max_values: int) -> Any:
    """A struct gets the checks of the configuration file; any other type, the object as it is."""
    try:
        body = decode_json(data.decode("utf-8-sig").encode(), dict[str, Any], max_values)
    except ValueError as error:
        raise _not_an_object(error) from None
    is_struct = isinstance(body_type, type) and issubclass(body_type, Struct)
    return convert(body, body_type) if is_struct else body


def _not_an_object(error: Exception) -> ApiError:
    return ApiError(400, "invalid_json", f"the body must be a JSON object: {error}")
