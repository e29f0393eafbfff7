"""A gateway on the real actors, in front of workers that follow a script."""

import json
from contextlib import asynccontextmanager

import trio

from actors.attempt import Attempt
from actors.probe import ProbeFailed
from actors.runtime.replies import ask
from actors.runtime.snapshots import Published
from messages.config import Config, WorkerSpec
from messages.fleet import WorkerFacts
from messages.load import InspectSelector
from messages.routing import Prompt
from router.gateway import GatewayServer
from router.http.client import HttpClient
from router.http.server import HttpServer
from router.http.wire import JSON
from router.process.metrics import Metrics
from router.prompts.turn_cache import TurnCache
from router.tree import Core
from tests.router.http.sockets import connect, listen

CHAT = "/v1/chat/completions"
SSE = {"content-type": "text/event-stream"}
TOKEN = b'data: {"choices":[{"delta":{"content":"a"},"finish_reason":null}]}\n\n'
DONE = b"data: [DONE]\n\n"


def replies(status=200, body=b"{}", headers=JSON):
    async def script(exchange):
        await exchange.respond(status, headers, body)

    return script


def streams(*steps, end=True):
    """Sends bytes and waits for events, in order. Without `end`, the connection is cut."""

    async def script(exchange):
        exchange.start(200, SSE)
        for step in steps:
            await (step.wait() if isinstance(step, trio.Event) else exchange.send(step))
        if end:
            await exchange.end()

    return script


async def hangs(exchange):
    await trio.sleep_forever()


class Worker:
    def __init__(self, script=None, *, facts=None, tls=None, keeps_bodies=True, **spec):
        self.script = script or replies()
        self.facts = facts or WorkerFacts(models=("m",))
        self.up = True
        self.requests = []
        self.running = 0
        self._tls, self._spec, self._keeps_bodies = tls, spec, keeps_bodies

    async def start(self, nursery):
        listeners, port = await listen()
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{port}"
        self.spec = WorkerSpec(url=self.url, **self._spec)
        self.alive = trio.CancelScope()

        async def serve():
            with self.alive:
                server = HttpServer(self._handle, Published(Config()))
                await server.serve(_secured(listeners, self._tls))

        nursery.start_soon(serve)

    async def _handle(self, exchange):
        exchange.body = await exchange.read_body()
        if not self._keeps_bodies:
            exchange.body = len(exchange.body)
        self.requests.append(exchange)
        self.running += 1
        try:
            await self.script(exchange)
        finally:
            self.running -= 1

    # Each worker is its own probe.

    restarts = 0

    async def discover(self):
        await self.check_health()
        return self.facts

    async def check_health(self, stalled=False):
        if not self.up:
            raise ProbeFailed("down")

    async def read_load(self):
        return ()


class Prompts:
    ready = True
    turn_cache = TurnCache()

    async def read(self, body, pools, *, stated_tokens=None, **others):
        self.last_salt = body.parsed.get("cache_salt")
        return Prompt(tokens=stated_tokens or 10, stated_tokens=stated_tokens)


class Rig:
    def __init__(self, config, workers):
        by_url = {worker.url: worker for worker in workers}
        self.core = Core(Published(config), lambda spec: by_url[spec.url])
        self.client = HttpClient(self.core.config)
        self.prompts, self.metrics = Prompts(), Metrics()
        self.gateway = GatewayServer(self.core, self.client, self.prompts, self.metrics)
        self.blamed = blamed = []  # worker ids, each with whether its fault was proven

        class Noting(Attempt):
            def blame(self, worker, *, proven):
                blamed.append((worker.id, proven))
                super().blame(worker, proven=proven)

        self.core.attempt = lambda: Noting(self.core.caller)
        self._told, self.worker_of = [], {}
        for name in ("offer", "deliver"):
            setattr(self.core.selector, name, self._noting(getattr(self.core.selector, name)))

    def _noting(self, send):
        def note(message):
            self._told.append(message)
            for attempt in self.core.caller.open:
                if attempt.booked:
                    self.worker_of[attempt.id] = attempt.booked.worker_id
            return send(message)

        return note

    def told(self, kind):
        """The messages of one kind that the selector was sent."""
        return [message for message in self._told if isinstance(message, kind)]

    def metric(self, name, **labels):
        samples = (sample for family in self.metrics.families() for sample in family.samples)
        return next(
            (each[2] for each in samples if each[:2] == (f"warmroute_{name}", labels)), None
        )

    async def fetch(self, method, path, body=b"", headers=None):
        url = self.url + path
        return await self.client.fetch(method, url, body=body, headers=headers or {}, timeout=30)

    async def post(self, path=CHAT, headers=None, **fields):
        return await self.fetch(
            "POST", path, json.dumps({"model": "m", **fields}).encode(), headers
        )

    async def open(self, **fields):
        """Send a chat, and return the raw connection."""
        body = json.dumps({"model": "m", **fields}).encode()
        head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\nconnection: close\r\n"
        return await connect(
            self.port, f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
        )

    async def until_selector(self, condition):
        with trio.fail_after(20):
            while not condition(await ask(self.core.selector, InspectSelector)):
                await trio.sleep(0.005)

    async def until_idle(self):
        await self.until_selector(lambda status: status.in_flight == status.queued == 0)


@asynccontextmanager
async def running(*workers, tls=None, **settings):
    async with trio.open_nursery() as nursery:
        for worker in workers:
            await worker.start(nursery)
        settings = {"policy": "round_robin", "retry_initial_backoff_ms": 1, **settings}
        rig = Rig(Config(workers=tuple(worker.spec for worker in workers), **settings), workers)
        listeners, rig.port = await listen()
        rig.url = f"{'https' if tls else 'http'}://127.0.0.1:{rig.port}"
        rig.nursery = nursery
        nursery.start_soon(rig.core.run, rig.gateway.transports)
        rig.core.keep_up({"connection_pool": rig.client.run, **rig.gateway.upkeep})
        nursery.start_soon(rig.gateway.serve, _secured(listeners, tls))
        up = sum(worker.up for worker in workers)
        await rig.until_selector(lambda status: status.available_workers == up)
        yield rig
        nursery.cancel_scope.cancel()


def error_code(response):
    return response.status, json.loads(response.body)["error"]["code"]


def _secured(listeners, context):
    if context is None:
        return listeners
    return [trio.SSLListener(each, context, https_compatible=True) for each in listeners]
