"""Upgrades and stops of the router, amid open streams and a flood of new connections."""

import json
import math
import os
import re
import signal
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from statistics import median

import trio

from actors.runtime.failure import first_cause
from router.http.client import HttpError
from router.sim.tokenizer import OUTPUT_TEXT
from tests.bench.soak.programs import Process, hold_a_port
from tests.support.client import Client
from tests.support.command import has_ended, warmroute
from tests.support.store import Store
from tests.support.systemd import ACTIVATE
from tests.support.waiting import eventually

WAYS = ("upgrade", "stop", "stop-with-socket", "stop-with-reuse-port")
STREAMERS, CALLERS = 8, 8
STREAM_TOKENS = 150  # about a second
CALL_PAUSE_SECS = 0.01
ROUND_SECS = 120


class Handovers:
    def __init__(self, way, gateway_processes, folder, held, nursery):
        self.outcomes = Counter()
        self.problems = []
        self.figures = {"streams open at a signal": 0}
        self._way = way
        self._open_streams = 0
        self._whole_since = 0.0  # when the last stop was over
        self._successors = []
        self._rates = []
        self._over = False

        listener, engine_port = hold_a_port(held), hold_a_port(held).getsockname()[1]
        port = listener.getsockname()[1]
        engine = [sys.executable, "-m", "router.sim", "--engines", "1", "--feed", "none"]
        engine += ["--settings", json.dumps({"port": engine_port, "tokens_per_chunk": 8})]
        self._engine = Process(engine, folder / "engine.log")
        self._client = Client(nursery, f"http://127.0.0.1:{port}", timeout=ROUND_SECS)
        self._routers = []
        store = held.enter_context(Store()) if way == "stop-with-reuse-port" else None
        for number in range(2 if store else 1):
            admin_port, options = hold_a_port(held).getsockname()[1], {}
            command = warmroute(
                *("serve", "--port", port, "--admin-port", admin_port),
                *("--worker-urls", f"http://127.0.0.1:{engine_port}"),
                *("--gateway-processes", gateway_processes, "--health-check-interval-secs", 1),
                *("--state-dir", folder / f"state-{number}"),
            )
            if store:
                command += ["--reuse-port", "--cluster-url", store.url]
            elif way == "stop-with-socket":
                listener.listen(1024)
                command = [sys.executable, "-c", ACTIVATE, str(listener.fileno()), *command]
                options["pass_fds"] = [listener.fileno()]
            router = Process(command, folder / f"router-{number}.log", **options)
            router.admin = Client(nursery, f"http://127.0.0.1:{admin_port}")
            self._routers.append(router)

    async def run(self, rounds):
        try:
            await self._engine.start()
            for router in self._routers:
                await self._start(router)
            async with trio.open_nursery() as users:
                for _ in range(STREAMERS):
                    users.start_soon(self._keep_sending, STREAM_TOKENS, {})
                for _ in range(CALLERS):
                    users.start_soon(self._keep_sending, 1, {"connection": "close"})
                for number in range(rounds):
                    await self._round(self._routers[number % len(self._routers)])
                await self._await_traffic()
                self._over = True
            self.figures["connections a second before a signal"] = round(median(self._rates))
        except* (AssertionError, trio.TooSlowError) as group:
            self.problems.append(f"the run broke off: {first_cause(group)!r}")
        finally:
            for pid in self._successors:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for program in (*self._routers, self._engine):
                await program.kill()
        if any("Traceback" in router.log.read_text() for router in self._routers):
            self.problems.append("the router logged a traceback")

    async def _round(self, router):
        self._rates.append(await self._await_traffic())
        self.figures["streams open at a signal"] += self._open_streams
        with trio.fail_after(ROUND_SECS):
            await (self._upgrade if self._way == "upgrade" else self._restart)(router)

    async def _await_traffic(self):
        """Returns the rate of new connections."""
        before, began = self.outcomes["calls"], trio.current_time()
        await eventually(
            lambda: self.outcomes["calls"] > before + 50 and self._open_streams, ROUND_SECS
        )
        return (self.outcomes["calls"] - before) / (trio.current_time() - began)

    async def _upgrade(self, router):
        old, earlier = [router.process.pid, *self._successors][-1], router.log.stat().st_size
        os.kill(old, signal.SIGUSR2)

        def logged(pattern):
            return re.search(pattern, router.log.read_bytes()[earlier:])

        named = await eventually(lambda: logged(rb"upgrading successor=(\d+)"), ROUND_SECS)
        self._successors.append(int(named[1]))
        await eventually(lambda: has_ended(old) or logged(b"upgrade failed"), ROUND_SECS)
        assert logged(b" stopped\n"), "the old daemon did not stop cleanly"
        self._successors = self._successors[-1:]

    async def _restart(self, router):
        self._whole_since = math.inf
        router.process.terminate()
        assert await router.process.wait() == 0, f"exit status {router.process.returncode}"
        await self._start(router)
        self._whole_since = trio.current_time()

    async def _start(self, router):
        async def is_ready():
            await trio.sleep(0.1)
            with suppress(HttpError):
                return (await router.admin.get("/status")).json["ready"]

        await router.start()
        await eventually(is_ready, ROUND_SECS)

    async def _keep_sending(self, tokens, headers):
        while not self._over:
            self.outcomes[await self._chat(tokens, headers)] += 1
            assert len(self.problems) < 20, "too many requests failed"
            await trio.sleep(CALL_PAUSE_SECS)

    async def _chat(self, tokens, headers):
        began, streams, reply = trio.current_time(), tokens > 1, None
        body = self._client.chat_body("hello", streams, max_tokens=tokens)
        try:
            async with self._client.open("POST", "/v1/chat/completions", body, headers) as reply:
                self._open_streams += streams
                try:
                    await reply.read()
                finally:
                    self._open_streams -= streams
        except HttpError as error:
            if reply is None and self._may_turn_away(began, error):
                return "turned away during a stop"
            return self._failed(error)
        if reply.status == 200 and reply.text == OUTPUT_TEXT * tokens:
            return "streams" if streams else "calls"
        if reply.status == 503 and self._may_turn_away(began, reply):
            return "turned away during a stop"
        return self._failed(reply)

    def _may_turn_away(self, began, answer):
        """Only if nothing else holds the port, or in the instant when a shared port is closed."""
        if began > self._whole_since:
            return False
        is_reset = isinstance(answer, HttpError) and "reset" in str(answer)
        return self._way == "stop" or (self._way == "stop-with-reuse-port" and is_reset)

    def _failed(self, evidence):
        self.problems.append(f"a request failed: {evidence!r}")
        return "failed"


async def hand_over(way, gateway_processes, rounds, folder):
    with ExitStack() as held:
        async with trio.open_nursery() as nursery:
            run = Handovers(way, gateway_processes, folder, held, nursery)
            await run.run(rounds)
            nursery.cancel_scope.cancel()
    return run
