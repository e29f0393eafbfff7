"""The simulated engine's side of disaggregation: SGLang's rooms, and vLLM's NIXL and Mooncake.

A prefill engine has a second port. Decode engines fetch from it, in place of KV, proof that it
computed the same prompt for the same room, lease or transfer id.
"""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import trio
from cachetools import FIFOCache
from xxhash import xxh3_64_hexdigest

from actors.runtime.snapshots import Published
from messages.config import Config
from router.http.client import HttpClient, HttpError
from router.http.server import Exchange, HttpServer
from router.http.wire import JSON, RefusalError
from router.sim.dialects import Dialect, Json
from router.sim.scheduler import Job
from router.sim.settings import EngineSettings

_RENDEZVOUS_SECS = 300
_LEASE_SECS = 30
_TRANSFERS_KEPT = 65536
_KV = "kv_transfer_params"


class TransferFailed(Exception):
    pass


class _Transfer:
    def __init__(self) -> None:
        self.offered = False
        self.claimed = trio.Event()
        self.settled = trio.Event()
        self.prompt: str | None = None  # its digest; None if the prefill was aborted
        self.expires_at = 0.0


class Handoffs:
    """One run of one engine. Odd fields raise KeyError, TypeError or ValueError."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._id = secrets.token_hex(8)
        self._client = HttpClient(Published(Config()))
        # Spent ones stay, so that reuse is refused.
        self._transfers = FIFOCache[str, _Transfer](_TRANSFERS_KEPT)

    async def serve(self, listeners: list[trio.SocketListener]) -> None:
        async with trio.open_nursery() as nursery:
            if listeners:
                nursery.start_soon(HttpServer(self._handle, Published(Config())).serve, listeners)
            if self._settings.role == "decode":
                nursery.start_soon(self._client.run)

    @asynccontextmanager
    async def leg(self, request: Dialect, rank: int) -> AsyncIterator[Json]:
        """Surrounds the running of a request's jobs. Yields fields to add to its reply."""
        if self._settings.role not in ("prefill", "decode"):
            yield {}
            return
        sglang = self._settings.framework == "sglang"
        names, fields = await (self._sglang if sglang else self._vllm)(request, rank)
        transfers = [self._transfer(name) for name in names]
        if any(transfer.offered for transfer in transfers):
            raise ValueError("that room or transfer id has been used before")
        try:
            for transfer in transfers:
                transfer.offered = True
            for transfer in transfers if sglang else ():
                await _wait(transfer.claimed, "No decode engine came to the room.")
            yield fields
        finally:
            for transfer, job in zip(transfers, request.jobs, strict=False):
                transfer.prompt = _digest(job) if job.finished else None
                transfer.expires_at = trio.current_time() + _LEASE_SECS
                transfer.settled.set()

    async def _sglang(self, request: Dialect, rank: int) -> tuple[list[str], Json]:
        """Return the transfers to offer, and fields for the reply. So does `_vllm`."""
        body, jobs = request.body, request.jobs
        if (body.get("sampling_params") or body).get("n") not in (None, 1):
            raise ValueError("n > 1 is not supported with disaggregation")
        rooms = body["bootstrap_room"]
        rooms = rooms if isinstance(rooms, list) else [rooms + n for n in range(len(jobs))]
        if len(rooms) != len(jobs) or not all(0 <= room < 2**63 for room in rooms):
            raise ValueError("each prompt needs a bootstrap_room below 2**63")
        named = body.get("disagg_prefill_dp_rank")
        if self._settings.role == "decode":
            hosts, ports = (_each(body[f"bootstrap_{part}"], jobs) for part in ("host", "port"))
            places = [f"http://{host}:{port}" for host, port in zip(hosts, ports, strict=True)]
            await self._receive(request, places, [f"room/{room}/{named}" for room in rooms])
            return [], {}
        if any(rank != (room % self._settings.ranks if named is None else named) for room in rooms):
            raise TransferFailed("The prefill rank contradicts the room.")
        for job in jobs:
            job.max_tokens = 1
        return [f"room/{room}/{named}" for room in rooms], {}

    async def _vllm(self, request: Dialect, rank: int) -> tuple[list[str], Json]:
        body, settings = request.body, self._settings
        if body.get("stream_options") and not request.streamed:
            raise ValueError("stream_options can only be set when stream is true")
        if (body.get("min_tokens") or 0) > request.jobs[0].max_tokens:
            raise ValueError("min_tokens must be at most max_tokens")
        given, mooncake = body.get(_KV) or {}, settings.kv_connector == "mooncake"
        if given.get("do_remote_prefill"):
            if mooncake:
                place, name = given["remote_bootstrap_addr"], given["transfer_id"]
            else:
                place = f"http://{given['remote_host']}:{given['remote_port']}"
                name = f"{given['remote_request_id']}/{given['remote_block_ids']}"
            copies = len(request.jobs)
            await self._receive(
                request, [place] * copies, [f"{given['remote_engine_id']}/{name}"] * copies
            )
        if not (given.get("do_remote_decode") and settings.role == "prefill"):
            return [], {}
        engine_id = f"{self._id}_dp{rank}"
        if mooncake:
            return [f"{engine_id}/{given['transfer_id']}"], {_KV: None}
        request_id, blocks = f"{request.id}-{secrets.token_hex(4)}", [[1, 2, 3]]
        handoff = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": blocks,
            "remote_engine_id": engine_id,
            "remote_request_id": request_id,
            "remote_host": "127.0.0.1",
            "remote_port": settings.bootstrap_port,
            "tp_size": 1,
        }
        return [f"{engine_id}/{request_id}/{blocks}"], {_KV: handoff}

    async def _receive(self, request: Dialect, places: list[str], names: list[str]) -> None:
        """Fetch each prompt, and mark its job as needing no prefill."""
        for place in dict.fromkeys(places):
            host, _, port = place.rpartition(":")
            if host not in ("http://127.0.0.1", "http://localhost") or not port.isdigit():
                raise ValueError("the simulated engine fetches KV from loopback only")
            wanted = [n for n, each in enumerate(places) if each == place]
            question = msgspec.json.encode([names[n] for n in wanted])
            try:
                reply = await self._client.fetch(
                    "POST", f"{place}/pull", body=question, timeout=_RENDEZVOUS_SECS
                )
            except HttpError as error:
                raise TransferFailed(f"The KV transfer failed: {error}.") from None
            if reply.body != msgspec.json.encode([_digest(request.jobs[n]) for n in wanted]):
                raise TransferFailed("The prefill engine holds no KV for this prompt.")
        for job in request.jobs:
            job.received = True

    async def _handle(self, exchange: Exchange) -> None:
        body = await exchange.read_body()
        reply: object
        if exchange.path == "/query" and self._settings.kv_connector == "mooncake":
            reply = {
                str(rank): {"engine_id": f"{self._id}_dp{rank}", "worker_addr": {}}
                for rank in range(self._settings.ranks)
            }
        elif exchange.path == "/pull":
            reply = await self._hand_over(msgspec.json.decode(body, type=list[str]))
        else:
            raise RefusalError(404, "route_not_found", "Not Found")
        await exchange.respond(200, JSON, msgspec.json.encode(reply))

    async def _hand_over(self, names: list[str]) -> list[str | None]:
        waits = self._settings.framework == "sglang"  # for a prefill that has not yet arrived
        transfers = [self._transfer(name) for name in names]
        for transfer in transfers:
            if transfer.claimed.is_set() or not (waits or transfer.offered):
                return []
            transfer.claimed.set()
        for transfer in transfers:
            await transfer.settled.wait()  # the asker has the deadline
        return [t.prompt if trio.current_time() < t.expires_at else None for t in transfers]

    def _transfer(self, name: str) -> _Transfer:
        return self._transfers.setdefault(name, _Transfer())


async def _wait(event: trio.Event, complaint: str) -> None:
    with trio.move_on_after(_RENDEZVOUS_SECS):
        return await event.wait()
    raise TransferFailed(complaint)


def _each(value: Any, jobs: list[Job]) -> list[Any]:
    return value if isinstance(value, list) else [value] * len(jobs)


def _digest(job: Job) -> str:
    return xxh3_64_hexdigest(job.tokens)
