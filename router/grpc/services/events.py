"""A worker's `SubscribeKvEvents`, restated as the events that engines publish on ZeroMQ."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

from smg_grpc_proto.generated import common_pb2

from actors.probe import ProbeFailed
from actors.runtime.failure import ActorFailure
from actors.subscriber.stream import EventBatch
from messages.config import WorkerSpec
from router.engines.client import NotOffered
from router.grpc.client.channel import Replies
from router.grpc.services import NOT_SERVING, STANDARD_HEALTH, service_for
from router.grpc.services.questions import GrpcClient
from router.grpc.services.service import Service
from router.http.client import HttpClient

_METHOD = "SubscribeKvEvents"
_REFUSAL_SECS = 1.0  # a server need not accept a call until it has a message, but refuses at once
_MEDIA = {1: "GPU", 2: "CPU", 3: "DISK", 4: "EXTERNAL"}  # by KvCacheTier


async def offers_events(client: GrpcClient, service: Service) -> bool:
    try:
        async with client.replies(service.method(_METHOD)) as replies:
            await replies.accepted(_REFUSAL_SECS)
    except NotOffered:
        return False
    except ProbeFailed:
        pass  # its subscriber will show the cause
    return True


@asynccontextmanager
async def subscribe(
    client: HttpClient, spec: WorkerSpec, framework: str, timeout: float
) -> AsyncIterator[AsyncIterator[EventBatch]]:
    """Raises `ActorFailure`."""
    reason = "refused"
    try:
        with closing(GrpcClient(client, spec, timeout)) as asking:
            async with asking.replies(service_for(framework).method(_METHOD)) as replies:
                await replies.accepted(_REFUSAL_SECS)
                reason, replies.deadline = "lost", math.inf  # the connection's pings watch it
                warms_up = False
                with suppress(ProbeFailed):
                    warms_up = await asking.ask(STANDARD_HEALTH) == NOT_SERVING
                yield _Batches(replies, warms_up)
    except ProbeFailed as failure:
        raise ActorFailure(reason, str(failure)) from None


class _Batches:
    def __init__(self, replies: Replies, warms_up: bool) -> None:
        self._replies, self._warms_up = replies, warms_up

    def __aiter__(self) -> "_Batches":
        return self

    async def __anext__(self) -> EventBatch:
        while (batch := read_batch(await anext(self._replies))) is None:
            pass
        # An engine that had yet to serve held only prompts of its own, which no client repeats.
        return batch._replace(has_forerunners=False) if self._warms_up else batch


def read_batch(message: bytes) -> EventBatch | None:
    """None for a heartbeat."""
    batch = common_pb2.KvEventBatch.FromString(message)
    if batch.load.load_only:
        return None
    is_snapshot = batch.HasField("snapshot")
    return EventBatch(
        rank=batch.dp_rank,
        sent_at=0.0 if is_snapshot else batch.timestamp,
        events=[restated for event in batch.events if (restated := _restated(event))],
        is_snapshot=is_snapshot,
        has_forerunners=bool(
            batch.snapshot.unknown_before if is_snapshot else batch.sequence_number
        ),
    )


def _restated(event: Any) -> dict[str, Any] | None:
    match event.WhichOneof("data"):
        case "stored":
            return _stored(event.stored)
        case "removed":
            hashes = list(event.removed.block_hashes)
            return {"type": "BlockRemoved", "block_hashes": hashes, **_place(event.removed)}
        case "cleared" if not event.cleared.ownership:
            return {"type": "AllBlocksCleared"}
    return None


def _stored(stored: Any) -> dict[str, Any]:
    blocks = list(stored.blocks)
    tokens: list[int] = []
    for block in blocks:
        tokens += block.token_ids[:]
    return _place(stored) | {
        "type": "BlockStored",
        "block_hashes": [block.block_hash for block in blocks],
        "token_ids": tokens,
        "block_size": blocks[0].block_size if blocks else 0,
        "lora_id": blocks[0].lora_id if blocks else None,
        "extra_keys": [list(map(_extra_key, block.extra_keys)) or None for block in blocks],
        **_given(stored, "parent_block_hash", "lora_name", "cache_salt", "kv_cache_spec_kind"),
        **_given(stored, "kv_cache_spec_sliding_window"),
    }


def _place(event: Any) -> dict[str, Any]:
    remote = event.locality == common_pb2.KV_CACHE_LOCALITY_REMOTE
    return _given(event, "group_idx", "ownership") | {
        "medium": event.medium or _MEDIA.get(event.tier),
        "locality": "REMOTE" if remote else None,
    }


def _given(message: Any, *fields: str) -> dict[str, Any]:
    return {field: getattr(message, field) for field in fields if message.HasField(field)}


def _extra_key(key: Any) -> Any:
    if (kind := key.WhichOneof("key")) == "multimodal":
        return [key.multimodal.identifier, key.multimodal.offset]
    return kind and getattr(key, kind)
