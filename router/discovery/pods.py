"""Lists and watches pods through Kubernetes' API."""

import os
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec
import trio
from msgspec import Struct

from actors.findings import Cause
from messages.config import KubernetesPods
from router.config.discovery import url_at
from router.discovery.source import ANSWER_SECS, SourceError
from router.http.client import HttpClient, Upstream

T = TypeVar("T")

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"

_PAGE_PODS = 250
_WATCH_SECS = 60  # the server then ends it, so a longer silence is a lost connection
_MOST_BYTES = 64 * 2**20  # of a page or an event


class Metadata(Struct, rename="camel"):
    name: str = ""
    labels: dict[str, str] = {}
    resource_version: str = ""
    deletion_timestamp: datetime | None = None  # when its grace ends
    deletion_grace_period_seconds: int | None = None
    next_page: str = msgspec.field(default="", name="continue")


class Condition(Struct):
    type: str
    status: str


class PodStatus(Struct):
    phase: str = ""
    address: str = msgspec.field(default="", name="podIP")
    conditions: list[Condition] = []


class ContainerPort(Struct, rename="camel"):
    container_port: int = 0


class HookAction(Struct):
    seconds: int = 0  # of a `sleep`
    command: list[str] = []  # of an `exec`


class ContainerHooks(Struct, rename="camel"):
    pre_stop: dict[str, HookAction] = {}  # by kind; it has one


class PodContainer(Struct):
    ports: list[ContainerPort] = []
    lifecycle: ContainerHooks = msgspec.field(default_factory=ContainerHooks)


class PodSpec(Struct):
    containers: list[PodContainer] = []


class Pod(Struct):
    metadata: Metadata
    spec: PodSpec = msgspec.field(default_factory=PodSpec)
    status: PodStatus = msgspec.field(default_factory=PodStatus)


class Page(Struct):
    metadata: Metadata
    items: list[Pod]


class _Event(Struct):
    type: str
    object: msgspec.Raw


class _Failure(Struct):
    code: int = 0
    message: str = ""


class Expired(Exception):
    """The server no longer knows what happened since that version."""


def ca_path(pods: KubernetesPods) -> str | None:
    """Raises `SourceError` if there is no server to ask."""
    _server(pods)
    return pods.ca_cert_path or (None if pods.server else f"{SERVICE_ACCOUNT}/ca.crt")


class PodsApi:
    """Its methods raise `Expired`, `SourceError` and `HttpError`."""

    def __init__(self, pods: KubernetesPods, client: HttpClient) -> None:
        self._pods = pods
        self._client = client

    async def page(self, token: str) -> Page:
        reply = await self._get({"limit": _PAGE_PODS, "continue": token})
        try:
            await reply.fill(_MOST_BYTES)
            return _decode(reply.take(), Page)
        finally:
            self._client.release(reply)

    async def watch(self, version: str, hear: Callable[[list[tuple[str, Pod]]], None]) -> str:
        """Pass on the events after this version, and return the last version once they end.

        `hear` first gets no events, as soon as the server has accepted the watch.
        """
        query = {"watch": 1, "allowWatchBookmarks": 1, "timeoutSeconds": _WATCH_SECS}
        reply = await self._get(query | {"resourceVersion": version})
        reply.deadline, unread = trio.current_time() + _WATCH_SECS + ANSWER_SECS, b""
        try:
            hear([])
            while True:
                await reply.fill(1)
                *lines, unread = (unread + reply.take()).split(b"\n")
                if len(unread) > _MOST_BYTES:
                    raise SourceError(Cause.source_kubernetes, "an event is too large")
                if events := [_read_event(line) for line in lines]:
                    version = events[-1][1].metadata.resource_version
                    hear(events)
                if reply.complete:
                    return version
                await trio.sleep(0.05)  # in a rollout, events come in bursts
        finally:
            self._client.release(reply)

    async def _get(self, query: dict[str, Any]) -> Upstream:
        pods, headers = self._pods, {"accept": "application/json"}
        namespace = pods.namespace or await _read(f"{SERVICE_ACCOUNT}/namespace")
        # The pod's own token goes only to the pod's own server. It rotates, so it is read anew.
        if token_path := pods.token_path or (not pods.server and f"{SERVICE_ACCOUNT}/token"):
            headers["authorization"] = f"Bearer {await _read(token_path)}"
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods"
        url = f"{_server(pods)}{path}?{urlencode(query | {'labelSelector': pods.selector})}"
        reply = await self._client.open("GET", url, headers, b"", trio.current_time() + ANSWER_SECS)
        if reply.status == 200:
            return reply
        try:
            await reply.fill(2**16)
            message = msgspec.json.decode(reply.take(), type=_Failure).message
        except (ValueError, RecursionError):
            message = "and not as Kubernetes does"
        finally:
            self._client.release(reply)
        raise _error(_Failure(reply.status, message))


def _server(pods: KubernetesPods) -> str:
    if pods.server:
        return pods.server
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        raise SourceError(Cause.source_kubernetes, "the router is not in a pod, so set server")
    return (
        f"{url_at('https://{host}', host, None)}:{os.environ.get('KUBERNETES_SERVICE_PORT', 443)}"
    )


async def _read(path: str) -> str:
    try:
        return (await trio.Path(path).read_text("utf-8-sig")).strip()
    except (OSError, ValueError) as error:
        raise SourceError(Cause.source_kubernetes, f"a file cannot be read: {error}") from None


def _read_event(line: bytes) -> tuple[str, Pod]:
    event = _decode(line, _Event)
    if event.type == "ERROR":
        raise _error(_decode(event.object, _Failure))
    return event.type, _decode(event.object, Pod)


def _decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise SourceError(
            Cause.source_kubernetes, f"the answer is not about pods: {error}"
        ) from None


def _error(failure: _Failure) -> Exception:
    if failure.code == 410:
        return Expired()
    cause = Cause.source_forbidden if failure.code in (401, 403) else Cause.source_kubernetes
    return SourceError(cause, f"the API server answered {failure.code}, {failure.message}")
