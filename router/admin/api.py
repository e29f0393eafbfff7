"""How admin routes are declared: typed handlers, from which the OpenAPI document follows."""

from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_origin, get_type_hints

import msgspec
from msgspec import Struct
from quart import Blueprint, Response, current_app, request

from actors.runtime.replies import NoAnswer, ask
from messages.address import Address, Reply
from messages.requests import RequestFilter, RequestView
from messages.selection import Body
from router.apis.large_json import LargeJson
from router.config.convert import convert
from router.gateway.large_bodies import in_thread_if_large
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
    has_predecessor: bool = False  # the daemon before an upgrade is finishing its requests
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
    find_requests: Callable[[RequestFilter, bool], Awaitable[list[RequestView]]]  # True ends them


def current_admin() -> Admin:
    admin: Admin = current_app.extensions["warmroute"]
    return admin


def invalid(message: str) -> RefusalError:
    return RefusalError(400, "invalid_request", message)


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    name: str
    description: str
    parameters: dict[str, Any]  # their types; those that are not in the path are in the query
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
        """The handler takes the `Admin`, and by name a `body` and the path's and query's values.

        `only_reads` opens it to `admin_read_token`, as every GET is.
        """

        def declare(handler: Handler) -> Handler:
            hints = get_type_hints(handler, include_extras=True)
            body_type, response = hints.pop("body", None), hints.pop("return")
            del hints["admin"]

            async def view(**arguments: Any) -> Response:
                for name in (hints.keys() - arguments.keys()) & request.args.keys():
                    arguments[name] = _from_query(name, hints[name])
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
                Operation(method, path, name, description, hints, body, response, status)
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


def _from_query(name: str, kind: Any) -> Any:
    text, *repeats = request.args.getlist(name)
    if repeats:
        raise invalid(f"give {name} only once")
    try:
        return msgspec.convert(text, kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(f"{name}: {error}") from None


async def _read_body(body_type: Any) -> Any:
    data, config = await request_bytes(), current_admin().core.config.value
    return await in_thread_if_large(data, _decoded, data, body_type, config.max_json_values)


def _decoded(data: bytes, body_type: Any, max_values: int) -> Any:
    """Settings get the checks of the configuration file. A prompt is too long for those."""
    kind = get_origin(body_type) or body_type
    has_prompt = issubclass(kind, Body)
    try:
        if len(data := data.removeprefix(BOM_UTF8)) > max_values:  # a value takes a byte at least
            LargeJson(data, max_values)
        if has_prompt:
            return msgspec.json.decode(data or b"{}", type=body_type)
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        if has_prompt and isinstance(error, msgspec.ValidationError):
            raise invalid(str(error)[:300]) from None
        message = f"the body must be a JSON object: {error}"
        raise RefusalError(400, "invalid_json", message) from None
    return convert(fields, body_type) if issubclass(kind, Struct) else fields
