"""The simulated engine's p2p tier, over sockets. In place of KV, a peer sends a count of blocks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from socket import create_server

import msgspec
import trio

from actors.runtime.snapshots import Published
from messages.config import Config
from router.http.client import HttpClient, HttpError
from router.http.server import Exchange, HttpServer
from router.http.wire import JSON
from router.sim.dialects import Dialect
from router.sim.rank import SimRank

_BIND_TRIES = 50
_COPY_SECS = 60


@contextmanager
def open_p2p_ports(port: int, ranks: int) -> Iterator[list[trio.SocketListener]]:
    """Rank r listens on the first port plus r, and a free port's neighbours may be taken."""
    for _ in range(1 if port else _BIND_TRIES):
        with ExitStack() as stack:
            try:
                bound = [stack.enter_context(create_server(("127.0.0.1", port)))]
                first = bound[0].getsockname()[1]
                for rank in range(1, ranks):
                    bound.append(stack.enter_context(create_server(("127.0.0.1", first + rank))))
            except (OSError, OverflowError):
                continue
            yield [trio.SocketListener(trio.socket.from_stdlib_socket(each)) for each in bound]
            return
    raise OSError(f"cannot listen on {ranks} consecutive ports from {port or 'any port'}")


class P2pTier:
    def __init__(self) -> None:
        self._client = HttpClient(Published(Config()))

    async def serve(self, ranks: list[SimRank], listeners: list[trio.SocketListener]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._client.run)
            for rank, listener in zip(ranks, listeners, strict=True):
                server = HttpServer(partial(_hand_out, rank), Published(Config()))
                nursery.start_soon(server.serve, [listener])

    async def follow_hint(self, request: Dialect, rank: SimRank) -> None:
        """Odd fields raise KeyError, TypeError or ValueError. A copy that fails is computed."""
        source = (request.body.get("kv_transfer_params") or {}).get("remote_kv_source")
        if not source or not source["kv_request_id"]:
            return
        if len(request.jobs) > 1:
            raise ValueError("remote_kv_source takes one sequence")
        if source["remote_host"] not in ("127.0.0.1", "localhost"):
            raise ValueError("the simulated engine fetches KV from loopback only")
        if source["remote_host"] == "localhost":  # vLLM knows a peer only by its own spelling
            return
        url = f"http://127.0.0.1:{int(source['remote_port'])}/"

        async def ask(keys: list[int]) -> int:
            with suppress(HttpError, msgspec.MsgspecError):
                question = msgspec.json.encode(keys)
                reply = await self._client.fetch("POST", url, body=question, timeout=_COPY_SECS)
                return msgspec.json.decode(reply.body, type=int)
            return 0

        await rank.copy_from_peer(request.jobs[0], ask)


async def _hand_out(rank: SimRank, exchange: Exchange) -> None:
    keys = msgspec.json.decode(await exchange.read_body(), type=list[int])
    await exchange.respond(200, JSON, b"%d" % await rank.copy_to_peer(keys))
