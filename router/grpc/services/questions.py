"""Questions to one worker over gRPC. They fail as those over HTTP do, with `ProbeFailed`."""

import hashlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio
from smg_grpc_proto.generated import common_pb2

from actors.probe import NotAsked, NotReady, ProbeFailed
from messages.config import WorkerSpec
from router.engines.client import Declined, NotOffered
from router.engines.restarts import RestartSigns
from router.grpc.client.channel import CallFailed, Channel, Replies
from router.grpc.client.wire import Code
from router.grpc.services.service import DecodeError, Service
from router.http.client import HttpClient, HttpError, HttpRefused, OutOfResources

_MAX_ARCHIVE_BYTES = 64 * 2**20
_FAILURES = {
    Code.UNIMPLEMENTED: NotOffered,
    Code.INVALID_ARGUMENT: Declined,
    Code.UNAVAILABLE: NotReady,
}


class GrpcClient:
    def __init__(self, client: HttpClient, spec: WorkerSpec, timeout: float) -> None:
        self.timeout = timeout
        self.history = RestartSigns()
        self._key = spec.api_key
        self._channel = Channel(client, spec.url)

    def close(self) -> None:
        """Else its connection closes once it has been idle for a while."""
        self._channel.close()

    async def ask(self, method: str, request: bytes = b"") -> bytes:
        with self.failing_as(method):
            return await self._channel.ask(method, request, self._key, self.timeout)

    @asynccontextmanager
    async def replies(self, method: str, request: bytes = b"") -> AsyncIterator[Replies]:
        deadline = trio.current_time() + self.timeout
        with self.failing_as(method):
            async with self._channel.replies(method, request, self._key, deadline) as replies:
                yield replies

    async def tokenizer_archive(self, service: Service) -> bytes:
        archive, digest, stated = bytearray(), hashlib.sha256(), ""
        async with self.replies(service.method("GetTokenizer")) as replies:
            async for reply in replies:
                chunk = common_pb2.GetTokenizerChunk.FromString(reply)
                archive += chunk.data
                digest.update(chunk.data)
                stated = chunk.sha256 or stated
                if len(archive) > _MAX_ARCHIVE_BYTES:
                    raise HttpError(f"the archive is over {_MAX_ARCHIVE_BYTES} bytes")
            if stated and stated.lower() != digest.hexdigest():
                raise HttpError("the archive does not match its checksum")
        return bytes(archive)

    @contextmanager
    def failing_as(self, method: str) -> Iterator[None]:
        name = method.rpartition("/")[2]
        try:
            yield
        except HttpError as error:
            if isinstance(error, HttpRefused):
                self.history.refused()
            kind = NotAsked if isinstance(error, OutOfResources) else ProbeFailed
            raise kind(f"{name}: {error}") from None
        except CallFailed as failure:
            self.history.answered = True
            advice = "; check the worker's api_key" * (failure.code == Code.UNAUTHENTICATED)
            reason = f"{name} answered {failure}{advice}"
            raise _FAILURES.get(failure.code, ProbeFailed)(reason) from None
        except DecodeError:
            raise ProbeFailed(f"{name} answered with something other than its message") from None
        self.history.answered = True
