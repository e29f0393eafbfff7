"""How the actors reach a worker, over whichever transport it has."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from actors.probe import EngineProbe
from actors.runtime.snapshots import Published
from actors.subscriber.stream import EventBatch
from messages.config import Config, WorkerSpec
from router.engines import HttpProbe
from router.grpc.services.probe import GrpcProbe
from router.http.client import HttpClient


def probe_for(client: HttpClient, config: Published[Config], spec: WorkerSpec) -> EngineProbe:
    return (HttpProbe if spec.transport == "http" else GrpcProbe)(client, config, spec)


def subscribe(
    client: HttpClient, spec: WorkerSpec, framework: str, timeout: float
) -> AbstractAsyncContextManager[AsyncIterator[EventBatch]]:
    """To the KV events of a gRPC worker that has been discovered."""
    from router.grpc.services import events  # it needs the extra

    return events.subscribe(client, spec, framework, timeout)
