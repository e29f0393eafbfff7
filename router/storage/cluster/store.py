"""The cluster actor's `Store`: one RESP3 connection to Valkey or Redis.

coredis's pooled client retries and resubscribes out of sight. A bare connection fails where the
supervisor sees it, and keeps this replica's messages in order.
"""

import logging
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import chain
from typing import Any

import trio
from coredis.connection import TCPConnection, TCPLocation
from coredis.exceptions import AuthenticationError, AuthorizationError, RedisError, ResponseError

from actors.runtime.failure import ActorFailure, first_cause
from actors.subscriber.websocket import tls_context
from messages.cluster import CLUSTER_VERSION, Topic
from router.config.store import StoreAddress

_ANSWER_SECS = 2.0

logging.getLogger("coredis").propagate = False  # each failure is logged once, by the supervisor


class RedisStore:
    def __init__(
        self, address: StoreAddress, namespace: str, key_fingerprint: str, aside: str | None = None
    ) -> None:
        """With `aside`, its one topic is "replicas", on a channel of that name."""
        self._address = address
        self._workers = f"{namespace}:v{CLUSTER_VERSION}:{key_fingerprint}:workers".encode()
        # Channels span databases. The first has no version, so that mismatches are noticed.
        self._channels: dict[Topic, bytes] = {
            "replicas": f"{namespace}:{address.database}:replicas".encode(),
            "limits": f"{namespace}:{address.database}:limits".encode(),
            "workers": self._workers,
        }
        if aside:
            name = f"{namespace}:{address.database}:{key_fingerprint}:{aside}"
            self._channels = {"replicas": name.encode()}
        self._topics = {channel: topic for topic, channel in self._channels.items()}

    @asynccontextmanager
    async def connect(self, ca_path: str | None, timeout: float) -> AsyncIterator["RedisStore"]:
        address = self._address
        self._connection = TCPConnection(
            TCPLocation(address.host, address.port),
            username=address.username,
            password=address.password,
            db=address.database,
            ssl_context=await trio.to_thread.run_sync(tls_context, ca_path)
            if address.tls
            else None,
        )
        async with trio.open_nursery() as nursery:
            with self._failures("refused"), trio.fail_after(timeout):
                await nursery.start(self._connection.run)
                self._connection.send_command(b"SUBSCRIBE", *self._topics)
                # Success is a push, and a refusal would pass for the next command's answer.
                await self._call([b"PING"])
            yield self

    async def publish(self, messages: Sequence[tuple[Topic, bytes]]) -> None:
        await self._call(*([b"PUBLISH", self._channels[topic], data] for topic, data in messages))

    async def announce(self, data: bytes) -> int:
        """To the replicas. Returns how many listen, this one included."""
        return int((await self._call([b"PUBLISH", self._channels["replicas"], data]))[0])

    async def messages(self) -> AsyncIterator[tuple[Topic, bytes]]:
        with self._failures("lost"):
            async for kind, channel, message in self._connection.push_messages:
                if kind == b"message" and isinstance(message, bytes) and isinstance(channel, bytes):
                    yield self._topics[channel], message

    async def read_workers(self) -> Mapping[bytes, bytes]:
        records: dict[bytes, bytes] = (await self._call([b"HGETALL", self._workers]))[0]
        return records

    async def write_workers(self, records: Mapping[bytes, bytes], gone: Sequence[bytes]) -> None:
        commands = [[b"HSET", self._workers, *chain(*records.items())]] if records else []
        commands += [[b"HDEL", self._workers, *gone]] if gone else []
        await self._call(*commands, [b"PUBLISH", self._workers, b""])

    async def _call(self, *commands: list[bytes]) -> list[Any]:
        with self._failures("lost"), trio.fail_after(_ANSWER_SECS):
            requests = [self._connection.create_request(c[0], *c[1:]) for c in commands]
            return [await request for request in requests]

    @contextmanager
    def _failures(self, reason: str) -> Iterator[None]:
        try:
            yield
        except trio.TooSlowError:
            raise ActorFailure("slow", f"{self._address} does not answer in time") from None
        except RedisError as error:
            raise self._explained(error, reason) from None

    def _explained(self, error: BaseException, reason: str) -> ActorFailure:
        chained = [error]
        while cause := chained[-1].__cause__:
            chained.append(first_cause(cause))
        detail = next((str(each) for each in reversed(chained) if str(each)), "")
        for each in chained:
            if isinstance(each, AuthenticationError | AuthorizationError):
                reason, detail = "unauthorised", f"check the user and its password: {each}"
            elif isinstance(each, ssl.SSLError):
                reason, detail = "tls", str(each)
            elif isinstance(each, ResponseError):
                reason = "incompatible"
        if self._address.password:  # a server may quote the command that it refuses
            quoted = detail.find("with args beginning with")
            detail = detail[: quoted if quoted > 0 else None].replace(self._address.password, "…")
        return ActorFailure(reason, f"{self._address}: {detail[:300]}")
