"""Publishes one rank's KV events as the engines do: ZeroMQ PUB, with a ROUTER for replay."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec
import trio
import zmq

from router.sim.kv_events import AllCleared, BlocksRemoved, BlocksStored, HostChanged, KvEvent
from router.sim.settings import EngineSettings
from router.sim.tokenizer import unpack

HIGH_WATER_MARK = 100_000
_TOPIC = b""
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]
_HASH_MASK = 0x5DEECE66D5DEECE6  # an engine's hashes must not pass for the router's keys
_BIND_TRIES = 50


class Publisher:
    def __init__(
        self,
        settings: EngineSettings,
        rank: int,
        live: zmq.Socket[bytes],
        replay: zmq.Socket[bytes],
    ) -> None:
        self.port, self.replay_port = _port_of(live), _port_of(replay)
        self.sequence = 0
        self.lose_batches = 0  # a fault: this many are kept for replay but not sent
        self._settings = settings
        self._names_groups = settings.layers != "dense" and settings.framework == "vllm"
        self._rank = rank
        self._live = live
        self._replay = replay
        self._kept = deque[list[bytes]](maxlen=settings.replay_batches)

    def publish(self, events: list[KvEvent]) -> None:
        sent: list[dict[str, Any]] = []
        for event in events:
            if isinstance(event, HostChanged):
                sent += self._offloads(event)
            elif self._names_groups and not isinstance(event, AllCleared):
                sent += self._by_group(event)
            else:
                sent.append(self._on_the_wire(event))
            if isinstance(event, BlocksStored) and event.repeated:  # the pool keeps one copy
                spare = self._on_the_wire(BlocksRemoved(event.keys[: event.repeated]))
                sent.append(spare | {"group_idx": 1} if self._names_groups else spare)
        self.send(msgspec.msgpack.encode([time.time(), sent, self._rank]))

    def send(self, payload: bytes) -> None:
        frames = [_TOPIC, self.sequence.to_bytes(8), payload]
        self.sequence += 1
        self._kept.append(frames)
        if self.lose_batches:
            self.lose_batches -= 1
        elif not self._live.closed:
            self._live.send_multipart(frames)

    async def serve_replay(self) -> None:
        while True:
            try:
                client, *_, start = self._replay.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                await trio.lowlevel.wait_readable(self._replay.fileno())
                continue
            wanted = [frames for frames in self._kept if frames[1] >= start]
            for frames in (*wanted, _END_OF_REPLAY):
                self._replay.send_multipart([client, b"", *frames])
            await trio.lowlevel.checkpoint()

    def _offloads(self, event: HostChanged) -> Iterator[dict[str, Any]]:
        """These name blocks by hash alone."""
        untold: dict[str, Any] = {"parent_block_hash": None, "token_ids": [], "block_size": 0}
        untold["lora_id"] = None
        for kind, keys, more in (("Removed", event.removed, {}), ("Stored", event.stored, untold)):
            if hashes := list(map(self._hash, keys)):
                yield {"type": f"Block{kind}", "block_hashes": hashes, "medium": "CPU", **more}

    def _by_group(self, event: BlocksStored | BlocksRemoved) -> list[dict[str, Any]]:
        """The sparse group comes first. It gives all the tokens, but only its own blocks."""
        full: dict[str, Any] = self._on_the_wire(event) | {"group_idx": 1}
        settings = self._settings
        sparse = full | {"group_idx": 0, "block_hashes": list(map(self._hash, event.sparse or ()))}
        if isinstance(event, BlocksRemoved):
            return [each for each in (sparse, full) if each["block_hashes"]]
        extras = dict(zip(event.keys, full["extra_keys"], strict=True))
        sparse["extra_keys"] = [extras[key] for key in event.sparse or ()] or None
        sparse["kv_cache_spec_kind"] = settings.layers
        if settings.layers == "sliding_window":
            sparse["kv_cache_spec_sliding_window"] = settings.window_tokens
        return [sparse, full]

    def _on_the_wire(self, event: BlocksStored | BlocksRemoved | AllCleared) -> dict[str, Any]:
        if isinstance(event, AllCleared):
            return {"type": "AllBlocksCleared"}
        common = {"block_hashes": list(map(self._hash, event.keys)), "medium": "GPU"}
        if isinstance(event, BlocksRemoved):
            return {"type": "BlockRemoved", **common}
        return {
            "type": "BlockStored",
            **common,
            "parent_block_hash": None if event.parent is None else self._hash(event.parent),
            "token_ids": unpack(event.tokens),
            "block_size": self._settings.block_size,
            "lora_id": None,
            "lora_name": event.adapter,
            **self._own_fields(event),
        }

    def _own_fields(self, event: BlocksStored) -> dict[str, Any]:
        if self._settings.framework == "sglang":
            return {"cache_salt": event.salt} if event.salt else {}
        adapter = [event.adapter] if event.adapter else []
        salt = [event.salt] if event.salt and event.parent is None else []
        extras = [adapter + media for media in event.media or [[]] * len(event.keys)]
        extras[0] += salt
        return {
            "lora_id": self._settings.adapters.index(event.adapter) + 1 if event.adapter else None,
            "extra_keys": [each or None for each in extras],
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }

    def _hash(self, key: int) -> int:
        unsigned = key ^ _HASH_MASK
        return unsigned - 2**63 if self._settings.framework == "sglang" else unsigned


@contextmanager
def open_publishers(settings: EngineSettings) -> Iterator[list[Publisher]]:
    """One for each rank. Closing them frees their ports at once."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.setsockopt(zmq.LINGER, 0)
    context.setsockopt(zmq.SNDHWM, HIGH_WATER_MARK)
    with context, ExitStack() as sockets:
        live = _bind_ranks(context, sockets, zmq.PUB, settings.events_port, settings.ranks)
        replay = _bind_ranks(context, sockets, zmq.ROUTER, settings.replay_port, settings.ranks)
        yield [Publisher(settings, r, live[r], replay[r]) for r in range(settings.ranks)]


def _bind_ranks(
    context: zmq.Context[zmq.Socket[bytes]], sockets: ExitStack, kind: int, port: int, ranks: int
) -> list[zmq.Socket[bytes]]:
    """Rank r listens on the first port plus r, and a free port's neighbours may be taken."""
    for _ in range(1 if port else _BIND_TRIES):
        bound = [sockets.enter_context(context.socket(kind)) for _ in range(ranks)]
        try:
            bound[0].bind(f"tcp://127.0.0.1:{port}")
            for rank in range(1, ranks):
                bound[rank].bind(f"tcp://127.0.0.1:{_port_of(bound[0]) + rank}")
        except zmq.ZMQError:
            for socket in bound:
                socket.close()
        else:
            return bound
    raise OSError(f"cannot listen on {ranks} consecutive ports from {port or 'any port'}")


def _port_of(socket: zmq.Socket[bytes]) -> int:
    return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
