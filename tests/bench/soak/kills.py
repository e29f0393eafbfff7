"""Traffic through `warmroute serve` while all that is around it is killed."""

import gzip
import json
import math
import os
import random
import signal
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import cycle

import trio
from prometheus_client.parser import text_string_to_metric_families

from actors.runtime.failure import first_cause
from router.http.client import HttpError
from router.sim.tokenizer import OUTPUT_TEXT
from tests.bench.soak.programs import Process, hold_a_port
from tests.support.client import Client
from tests.support.command import children_of, has_ended, warmroute
from tests.support.waiting import eventually

FEEDS = ("bridge", "bridge", "zmq", "none")
ENGINE = {"block_size": 16, "kv_capacity_tokens": 65536, "speed": 4, "tokens_per_chunk": 4}
USERS = 32
SAMPLES = 20
HANG_UP_SHARE = 0.1
UNMOVABLE_SHARE = 0.05
UNMOVABLE = {"several_answers": {"n": 2}, "special_prompt": {"echo": True}}  # by obstacle
REFUSED_SHARE = 0.05  # of conversations, which start with a request that must be refused
_LARGE = b'{"x":[' + b'"' + b"a" * 1_100_000 + b'",' + b"[]," * 5000  # it is parsed in a thread
# Each with its headers, and the status that it must get.
REFUSED = (
    (_LARGE, {}, 400),
    (_LARGE + b'0],"model":"unknown"}', {}, 404),
    (_LARGE + b"0," * 20_000 + b"0]}", {}, 413),
    (b'{"x":' + b"[" * 500, {}, 400),
    (b'{"messages":[' + b"{}," * 3000, {}, 400),
    (b"{}", {"x-prompt-tokens": "many"}, 400),
    (gzip.compress(_LARGE)[:-20], {"content-encoding": "gzip"}, 400),
    (gzip.compress(bytes(3 * 2**20)), {"content-encoding": "gzip"}, 413),
)
# Of the run. A restart frees what an actor has leaked, so the actors are spared for its long end;
# and for its start, to fill their bounded tables before memory is judged.
ACTOR_KILLS = (0.1, 0.7)
MEMORY_GROWTH = 0.03  # from the run's second quarter to its last
GAUGES = ("in_flight_requests", "queued_requests", "queued_tokens", "open_connections")
GAUGES += ("request_bytes_held", "move_bytes_kept")


class Soak:
    def __init__(self, requests, folder, held, seed, gateway_processes):
        self.requests = requests
        self._gateway_processes = gateway_processes
        self.outcomes = Counter()
        self.kills = Counter()
        self.problems = []
        self.samples = []
        self.figures = {}
        self.engines, self.bridges = {}, {}  # by the worker's URL
        self._folder = folder
        self._held = held
        self._random = random.Random(seed)
        self._outages = defaultdict(list)  # by victim: when each kill began, and was over
        self._sent = 0
        self._unharmed = {"engine", "bridge", "actor"}

    async def run(self, nursery):
        self._lay_out(nursery)
        processes = [*self.engines.values(), *self.bridges.values(), self.router]
        try:
            for process in processes:
                await process.start()
            await self._wait_until_live(self.engines)
            _, self.figures["descriptors before"] = self.router.usage()
            began, over = trio.current_time(), trio.Event()
            async with trio.open_nursery() as havoc:
                havoc.start_soon(self._kill_processes, over)
                havoc.start_soon(self._kill_actors, over)
                async with trio.open_nursery() as users:
                    for _ in range(USERS):
                        users.start_soon(self._user)
                self.figures["seconds"] = round(trio.current_time() - began)
                over.set()
            try:
                await eventually(self._at_rest, timeout=60)
            except AssertionError as error:
                self.problems.append(f"not back at rest: {error}")
            await self._count_crashes()
        except* (HttpError, AssertionError) as group:
            self.problems.append(f"the run broke off: {first_cause(group)!r}")
        finally:
            for process in processes:
                await process.kill()

    def _port(self):
        return hold_a_port(self._held).getsockname()[1]

    def _lay_out(self, nursery):
        port, admin_port = self._port(), self._port()
        # The table of sessions must fill early, for its growth not to pass for a leak.
        lines = [f"port = {port}", f"admin_port = {admin_port}", "max_sessions = 256"]
        lines += [
            "health_check_interval_secs = 1",
            f"gateway_processes = {self._gateway_processes}",
        ]
        lines.append(f'state_dir = "{self._folder / "state"}"')
        lines += ["max_json_values = 20_000", f"max_payload_size = {2**21}"]
        for number, feed in enumerate(FEEDS):
            ports = {name: self._port() for name in ("port", "events_port", "replay_port")}
            url = f"http://127.0.0.1:{ports['port']}"
            command = [sys.executable, "-m", "router.sim", "--engines", "1", "--feed"]
            command += ["none" if feed == "none" else "zmq", "--settings"]
            command.append(json.dumps(ENGINE | ports))
            self.engines[url] = Process(command, self._folder / f"engine-{number}.log")
            lines += ["[[workers]]", f'url = "{url}"']
            if feed == "bridge":
                command = warmroute(
                    *("bridge", "--port", bridge_port := self._port()),
                    *("--source", f"tcp://127.0.0.1:{ports['events_port']}"),
                    *("--replay", f"tcp://127.0.0.1:{ports['replay_port']}"),
                )
                self.bridges[url] = Process(command, self._folder / f"bridge-{number}.log")
                lines.append(f'kv_events = "ws://127.0.0.1:{bridge_port}"')
        (config := self._folder / "warmroute.toml").write_text("\n".join(lines))
        self.router = Process(warmroute("serve", "--config", config), self._folder / "router.log")
        self.client = Client(nursery, f"http://127.0.0.1:{port}", timeout=60)
        self.admin = Client(nursery, f"http://127.0.0.1:{admin_port}")

    async def _user(self):
        while (self._sent < self.requests or self._unharmed) and len(self.problems) < 20:
            name = f"{self._random.getrandbits(48):x}"
            system = f"System prompt {self._random.randrange(8)}. " * 20
            messages = [{"role": "system", "content": system}]
            headers = {"x-session-id": name} if self._random.random() < 0.5 else {}
            if self._random.random() < REFUSED_SHARE:
                self.outcomes[await self._bad_request()] += 1
            for _ in range(self._random.randint(1, 5)):
                self._sent += 1
                if self._sent % max(self.requests // SAMPLES, 1) == 0:
                    self.samples.append(self.router.usage())
                    self._show_progress()
                messages.append({"role": "user", "content": f"{name} {self._sent} " * 15})
                self.outcomes[await self._request(messages, headers)] += 1
                messages.append({"role": "assistant", "content": OUTPUT_TEXT})

    async def _request(self, messages, headers):
        stream, tokens = self._random.random() < 0.6, self._random.randint(1, 24)
        hangs_up = self._random.random() < HANG_UP_SHARE
        body = self.client.chat_body(messages, stream, max_tokens=2000 if hangs_up else tokens)
        obstacle = None
        if stream and self._random.random() < UNMOVABLE_SHARE:
            body |= UNMOVABLE[obstacle := self._random.choice([*UNMOVABLE])]
        began = trio.current_time()
        try:
            with trio.move_on_after(self._random.uniform(0, 0.2) if hangs_up else math.inf):
                async with self.client.open("POST", "/v1/chat/completions", body, headers) as reply:
                    await reply.read(events=2 if hangs_up and stream else None)
                if reply.status != 200:
                    return self._failed(reply)
                if stream and "error" in reply.events[-1]:
                    if obstacle and self._met_outage(began, reply.worker):
                        return f"cut with their engine: {obstacle}"
                    return self._failed(reply.events[-1])
                if not hangs_up:
                    if reply.text != OUTPUT_TEXT * tokens * body.get("n", 1):
                        return self._failed(reply)
                    return "streamed" if stream else "not streamed"
        except HttpError as error:
            return self._cut(began, error)
        return "hung up"

    async def _bad_request(self):
        body, headers, status = self._random.choice(REFUSED)
        began = trio.current_time()
        try:
            async with self.client.open("POST", "/v1/chat/completions", body, headers) as reply:
                await reply.read()
        except HttpError as error:
            return self._cut(began, error)
        return "refused, as they must be" if reply.status == status else self._failed(reply)

    def _met_outage(self, began, name):
        ended = trio.current_time()
        return any(began < over and start < ended for start, over in self._outages[name])

    def _cut(self, began, error):
        if self._met_outage(began, "gateway_process"):
            return "cut by their gateway process's death"
        return self._failed(error)

    def _failed(self, evidence):
        self.problems.append(f"a request failed: {evidence!r}")
        return "failed"

    async def _kill_processes(self, over):
        for engine, bridge in zip(cycle(self.engines), cycle(self.bridges), strict=False):
            for kind, url in (("engine", engine), ("bridge", bridge)):
                with trio.move_on_after(self._random.uniform(0.5, 2)):
                    await over.wait()
                    return
                process = (self.engines if kind == "engine" else self.bridges)[url]
                outage = [trio.current_time(), math.inf]
                if kind == "engine":
                    self._outages[url].append(outage)
                await process.kill()
                outage[1] = trio.current_time()
                self.kills[kind] += 1
                await trio.sleep(self._random.uniform(0, 1))
                await process.start()
                await self._wait_until_live([url])
                self._unharmed.discard(kind)
            for order in ({"moving": True}, {"draining": False}):
                await self._insist(engine, order)
                await trio.sleep(0.3)

    async def _insist(self, url, order):
        """The registry may be restarting."""

        async def is_taken():
            return (await self.admin.request("PATCH", f"/workers?url={url}", order)).status == 200

        await eventually(is_taken)

    async def _kill_actors(self, over):
        first, last = (share * self.requests for share in ACTOR_KILLS)
        while self._sent < first and not over.is_set():
            await trio.sleep(0.1)
        while (self._sent < last or "actor" in self._unharmed) and not over.is_set():
            names = defaultdict(list)
            for actor in (await self.admin.get("/supervisor")).json["actors"]:
                if actor["kind"] not in ("supervisor", "worker"):
                    names[actor["kind"]].append(actor["name"])
            for kind, choices in names.items():
                with trio.move_on_after(self._random.uniform(0.2, 1)):
                    await over.wait()
                    return
                if kind == "gateway_process":
                    await self._kill_gateway_process()
                    continue
                order = {"name": self._random.choice(choices)}
                if (await self.admin.post("/supervisor/restart", order)).status == 202:
                    self.kills[kind] += 1
            self._unharmed.discard("actor")

    async def _kill_gateway_process(self):
        pid = self._random.choice(children_of(self.router.process.pid))
        self._outages["gateway_process"].append(outage := [trio.current_time(), math.inf])
        os.kill(pid, signal.SIGKILL)
        await eventually(lambda: has_ended(pid))
        outage[1] = trio.current_time() + 0.1  # for the clients to see their connections close
        self.kills["gateway_process"] += 1

        async def all_serve():
            await trio.sleep(0.25)
            return (await self._metrics())["gateway_processes"] == self._gateway_processes

        await eventually(all_serve, timeout=120)

    async def _wait_until_live(self, urls):
        async def after_a_pause():
            await trio.sleep(0.25)  # polling should not be much of the router's work
            return await self._live(urls)

        await eventually(after_a_pause, timeout=120)

    async def _live(self, urls):
        if self.router.process.returncode is not None:
            raise RuntimeError(f"the router exited with {self.router.process.returncode}")
        try:
            workers = (await self.admin.get("/workers")).json.get("workers", [])
        except HttpError:
            return None
        assert len(workers) == len(FEEDS)
        for worker, feed in zip(workers, FEEDS, strict=True):
            if worker["url"] in urls:
                assert worker["available"] and worker["breaker"] != "open", worker
                assert feed == "none" or (worker["feed"] or {}).get("state") == "live", worker
        return workers

    async def _at_rest(self):
        for worker in await self._live(self.engines) or ():
            assert worker["in_flight"] == worker["active_tokens"] == 0, worker
            assert worker["backlog_secs"] == 0, worker
            assert not any(rank["running"] + rank["waiting"] for rank in worker["reported_load"])
        totals = await self._metrics()
        assert "in_flight_requests" in totals
        assert not any(totals[name] for name in GAUGES), {name: totals[name] for name in GAUGES}
        _, self.figures["descriptors after"] = self.router.usage()
        # A probe's connection to each worker comes and goes.
        spare = self.figures["descriptors after"] - self.figures["descriptors before"]
        assert spare <= len(FEEDS), f"{spare} more descriptors than before"
        for name in ("retries", "moves", "moves_declined"):
            self.figures[name.replace("_", " ")] = int(totals[f"{name}_total"])
        return True

    async def _metrics(self):
        totals = Counter()
        text = (await self.admin.get("/metrics")).body.decode()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name.removeprefix("warmroute_")] += sample.value
        return totals

    async def _count_crashes(self):
        for actor in (await self.admin.get("/supervisor")).json["actors"]:
            if actor["state"] != "running":
                self.problems.append(f"{actor['name']} is {actor['state']}")
        if "Traceback" in self.router.log.read_text():
            self.problems.append("the router logged a traceback")

    def judge_growth(self, allowed):
        quarter = len(self.samples) // 4
        if not quarter:
            self.problems.append("the run was too short to judge memory")
            return
        early, late = self.samples[quarter : 2 * quarter], self.samples[-quarter:]
        (memory, descriptors), (last_memory, last_descriptors) = (
            map(max, zip(*samples, strict=True)) for samples in (early, late)
        )
        self.figures["peak MiB, second quarter"] = round(memory, 1)
        self.figures["peak MiB, last quarter"] = round(last_memory, 1)
        self.figures["peak descriptors, second quarter"] = descriptors
        self.figures["peak descriptors, last quarter"] = last_descriptors
        if last_memory > memory * (1 + allowed):
            self.problems.append(f"memory grew from {memory:.1f} to {last_memory:.1f} MiB")

    def _show_progress(self):
        memory, descriptors = self.samples[-1]
        print(f"{self._sent:>8} requests {memory:7.1f} MiB {descriptors:4} descriptors", flush=True)


async def soak(
    requests, folder, *, max_secs, seed=0, memory_growth=MEMORY_GROWTH, gateway_processes=2
):
    with ExitStack() as held:
        run = Soak(requests, folder, held, seed, gateway_processes)
        with trio.move_on_after(max_secs) as limit:
            async with trio.open_nursery() as nursery:
                await run.run(nursery)
                nursery.cancel_scope.cancel()
    if limit.cancelled_caught:
        run.problems.append(f"not finished after {max_secs} s")
    run.judge_growth(memory_growth)
    return run
