"""Reads one rank's ZeroMQ publisher, and its replay socket, on trio."""

import re
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Literal, cast
from urllib.parse import urlsplit
from uuid import uuid4

import trio
import zmq

from actors.runtime.failure import ActorFailure
from actors.runtime.pacing import take_turn
from actors.subscriber.normaliser import Normaliser
from actors.subscriber.sequence import Sequencer
from messages.cache import CacheEvent
from messages.fleet import EventSource

Socket = zmq.Socket[bytes]

REPLAY_SILENCE_SECS = 2.0  # publishers can drop replies, the end marker included
_REPLAY_SECS = 120.0
_END_OF_REPLAY = b"\xff" * 8
_RECONNECT_SECS = 0.1
_OPTIONS = {
    zmq.LINGER: 0,
    zmq.RCVHWM: 16384,  # batches; above an engine's replay buffer
    zmq.MAXMSGSIZE: 64 * 2**20,
    zmq.RECONNECT_IVL_MAX: 500,
    # Publishers send no heartbeat, so only TCP can notice a host that vanished.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 15,
    zmq.TCP_KEEPALIVE_INTVL: 5,
    zmq.TCP_KEEPALIVE_CNT: 3,
}


def event_sources(
    endpoint: str, replay: str | None, ranks: int, topic: str = ""
) -> list[EventSource]:
    """Each rank's sockets, given rank 0's. Raises ValueError for unusable endpoints."""
    sources = [
        EventSource(rank, _of_rank(endpoint, rank), replay and _of_rank(replay, rank), topic)
        for rank in range(ranks)
    ]
    if shared := {each.endpoint for each in sources} & {each.replay_endpoint for each in sources}:
        raise ValueError(f"{min(shared)} would serve both events and replay: each rank adds 1")
    return sources


def _of_rank(endpoint: str, rank: int) -> str:
    if endpoint.startswith("ipc://") and endpoint != "ipc://":
        if len(endpoint.encode()) - len("ipc://") > zmq.IPC_PATH_MAX_LEN:
            raise ValueError(f"{endpoint!r} is longer than a socket's path may be")
        if rank:
            raise ValueError("several ranks need tcp://, where each has a port of its own")
        return endpoint
    try:
        parts = urlsplit(endpoint)
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not endpoint.startswith("tcp://") or not host or not port or port + rank > 65535:
        raise ValueError(f"{endpoint!r} is not tcp://HOST:PORT or ipc://PATH")
    if host == "*":
        raise ValueError(f"{endpoint!r} is where the engine binds: name its host instead of *")
    if not re.fullmatch(r"[\w:][\w.:%-]*", host, re.ASCII):
        raise ValueError(f"{endpoint!r} has no valid host")
    return f"tcp://[{host}]:{port + rank}" if ":" in host else f"tcp://{host}:{port + rank}"


async def free_litter(normaliser: Normaliser) -> None:
    """Freeing millions of blocks at once would stall the loop, also when it is cancelled."""
    while normaliser.litter:
        normaliser.litter.pop()
        await trio.lowlevel.cancel_shielded_checkpoint()


class RankReader:
    """Follows a publisher through its restarts. Calls `publish` after any change."""

    def __init__(
        self,
        source: EventSource,
        normaliser: Normaliser,
        publish: Callable[[list[CacheEvent]], None],
    ) -> None:
        self.source = source
        self.normaliser = normaliser
        self.sequencer = Sequencer(normaliser)
        self.state: Literal["away", "syncing", "live"] = "away"
        self.lag_secs = 0.0
        self._publish = publish

    async def run(self) -> None:
        while True:
            await take_turn()
            # A new socket each time, so that nothing queued by a dead process is read.
            with _open(zmq.SUB) as socket:
                watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
                with socket.get_monitor_socket(watched, _monitor_address()) as monitor:
                    try:
                        socket.subscribe(self.source.topic)
                        _connect(socket, self.source.endpoint)
                        await self._read_until_disconnected(socket, monitor)
                    finally:
                        socket.disable_monitor()
                        if self.state != "away":
                            self.state = "away"
                            self._publish(self.sequencer.restart())
                        await free_litter(self.normaliser)
            await trio.sleep(_RECONNECT_SECS)

    async def _read_until_disconnected(self, socket: Socket, monitor: Socket) -> None:
        async with trio.open_nursery() as nursery:
            event = (await _receive(monitor))[0]
            if int.from_bytes(event[:2], sys.byteorder) == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                nursery.start_soon(self._read, socket)
                await _receive(monitor)
                nursery.cancel_scope.cancel()

    async def _read(self, socket: Socket) -> None:
        self.state = "syncing"
        self._publish([])
        await self._replay()
        self.state = "live"
        self._publish([])
        while True:
            await free_litter(self.normaliser)
            frames = await _receive(socket)
            if not (batch := self._batch(frames)):
                continue
            seq, payload = batch
            if changes := self.sequencer.notice_live(seq, payload):
                self._publish(changes)
            if seq > self.sequencer.expected:
                await self._replay()
            changes = self.sequencer.apply(seq, payload)
            lag = time.time() - self.normaliser.sent_at
            self.lag_secs = lag if 0 < lag < 86400 else 0.0  # else it is not Unix time
            self._publish(changes)

    async def _replay(self) -> None:
        if not self.source.replay_endpoint:
            return
        with _open(zmq.DEALER) as socket, trio.move_on_after(_REPLAY_SECS) as scope:
            last_moment = scope.deadline
            _connect(socket, self.source.replay_endpoint)
            socket.send_multipart([b"", self.sequencer.expected.to_bytes(8, "big")], zmq.NOBLOCK)
            while True:
                scope.deadline = min(last_moment, trio.current_time() + REPLAY_SILENCE_SECS)
                frames = await _receive(socket)
                if frames[-2:-1] == [_END_OF_REPLAY]:
                    return
                if batch := self._batch(frames):
                    self._publish(self.sequencer.apply(*batch))
                    await free_litter(self.normaliser)

    def _batch(self, frames: list[bytes]) -> tuple[int, bytes] | None:
        """Every generation's live and replayed messages end in the sequence and the payload."""
        if len(frames) >= 2 and len(frames[-2]) == 8 and frames[-2] != _END_OF_REPLAY:
            return int.from_bytes(frames[-2], "big"), frames[-1]
        self.normaliser.malformed += 1
        self._publish([])
        return None


@cache
def _context() -> zmq.Context[Socket]:
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))  # the default is 1,023
    return context


def _monitor_address() -> str:
    # pyzmq's default names a descriptor, which is reused before ZeroMQ frees the name.
    return f"inproc://monitor-{uuid4().hex}"


def _open(kind: int) -> Socket:
    socket = _context().socket(kind)
    for option, value in _OPTIONS.items():
        socket.set(option, value)
    return socket


def _connect(socket: Socket, endpoint: str) -> None:
    socket.set(zmq.IPV6, "[" in endpoint)
    try:
        socket.connect(endpoint)
    except zmq.ZMQError as error:
        raise ActorFailure("misconfigured", f"cannot use {endpoint!r}: {error.strerror}") from None


async def _receive(socket: Socket) -> list[bytes]:
    await trio.lowlevel.checkpoint()
    # The descriptor only says that the socket's state may have changed.
    while not cast(int, socket.get(zmq.EVENTS)) & zmq.POLLIN:
        await trio.lowlevel.wait_readable(socket.fileno())
    await take_turn()
    return socket.recv_multipart(zmq.NOBLOCK)
