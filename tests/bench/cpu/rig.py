"""Starts a router in front of its own instant workers, loads it, and reads what it has used."""

import json
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPSConnection
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from urllib.parse import urlsplit

import trustme

from tests.bench import peers
from tests.bench.cpu.workers import MODEL

OUTPUT = peers.BENCH / f"cpu-{os.getpid()}"  # logs and inputs, kept if a row fails
OURS = "warmroute"
ROUTERS = (OURS, "smg", "vllm-router")
FEW, MANY = 8, 4000  # workers
KEYS = {"first": "a-key-for-the-benchmark-1", "second": "a-key-for-the-benchmark-2"}

_WORDS = re.findall("[A-Za-z]+[.,]?", " ".join(topics.values()))  # real English, always at hand
_serial = count(1)


class Invalid(Exception):
    """The load did not run as meant, so a figure would mislead."""


def call(url, body=None, method=None):
    data = None if body is None else json.dumps(body).encode()
    return _converse(url, [(method or ("POST" if data else "GET"), urlsplit(url).path, data)])


def converse(url, conversations):
    """All at once, each on a connection of its own. Each is a list of (method, path, body)."""
    with ThreadPoolExecutor(len(conversations)) as pool:
        list(pool.map(partial(_converse, url), conversations))


def _converse(url, calls):
    parts, secure = urlsplit(url), partial(HTTPSConnection, context=peers.ANY_CERTIFICATE)
    connect = secure if parts.scheme == "https" else HTTPConnection
    headers = {"content-type": "application/json", "authorization": f"Bearer {KEYS['first']}"}
    with closing(connect(parts.netloc, timeout=60)) as connection:
        for method, path, data in calls:
            connection.request(method, path, data, headers)
            text = (reply := connection.getresponse()).read()
            if reply.status != 200:
                raise Invalid(f"{parts.netloc}{path} answered {reply.status}: {text[:300]}")
    return text


def wait_until(condition, what, secs=300, every=0.1):
    deadline = time.monotonic() + secs
    while not condition():
        if time.monotonic() > deadline:
            raise Invalid(f"waited {secs} s for {what}; the logs are in {OUTPUT}")
        time.sleep(every)


def family(pid):
    """A process and all of its descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    members = [pid]
    for member in members:
        members += [child for child, parent in parents.items() if parent == member]
    return members


def cpu_secs(pid):
    # The kernel's clock of a whole process, which is finer than the ticks of /proc.
    return sum(time.clock_gettime(~member << 3 | 2) for member in family(pid))


def resident_bytes(pid, field="VmRSS"):
    texts = (Path(f"/proc/{member}/status").read_text() for member in family(pid))
    return sum(int(re.search(rf"{field}:\s*(\d+)", text)[1]) * 1024 for text in texts)


@contextmanager
def program(*command, **options):
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@dataclass
class Workers:
    urls: list[str]
    pid: int
    stats_url: str | None = None  # if the workers do not speak HTTP

    def counts(self):
        return Counter(json.loads(call(f"{self.stats_url or self.urls[0]}/stats")))

    def publish(self, **order):
        call(f"{self.urls[0]}/publish", order)

    def config_file(self, feeds=False, tokenizer=None, keys=False):
        lines = [f"models.{MODEL}.tokenizer = {json.dumps(tokenizer)}"] if tokenizer else []
        for name, key in KEYS.items() if keys else ():
            lines += ["[[client_keys]]", f'name = "{name}"', f'key = "{key}"']
        for url in self.urls:
            lines += ["[[workers]]", f'url = "{url}"']
            lines += [f'kv_events = "{url.replace("http", "ws")}/feed"'] if feeds else []
        path = OUTPUT / f"warmroute-{next(_serial)}.toml"
        path.write_text("\n".join(lines))
        return path


@contextmanager
def instant_workers(size):
    with program(sys.executable, "-m", "tests.bench.cpu.workers", size) as process:
        yield Workers(json.loads(process.stdout.readline()), process.pid)


@contextmanager
def grpc_workers(size):
    with program(sys.executable, "-m", "tests.bench.cpu.grpc_workers", size) as process:
        *urls, stats_url = json.loads(process.stdout.readline())
        yield Workers(urls, process.pid, stats_url)


@dataclass
class Router:
    name: str
    url: str
    pid: int
    admin_url: str
    workers: Workers

    def metric(self, name):
        text = call(f"{self.admin_url}/metrics").decode()
        return sum(map(float, re.findall(rf"^warmroute_{name}\S* (\S+)$", text, re.MULTILINE)))

    def ready_workers(self):
        if self.name == OURS:
            return self.metric("workers_available")
        listed = json.loads(call(f"{self.url}/workers"))["workers"]
        return sum(worker["is_healthy"] for worker in listed)


def tls_flags():
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        path := OUTPUT / f"certificate-{next(_serial)}.pem"
    )
    return "--tls-cert-path", path, "--tls-key-path", path


@contextmanager
def router(
    name,
    size,
    *flags,
    feeds=False,
    tokenizer=None,
    module="router",
    processes=1,
    grpc=False,
    keys=False,
):
    """Gives the router once it can use all of its workers."""
    log, admin_port = OUTPUT / f"{name}-{next(_serial)}.log", peers.free_port()
    with (grpc_workers if grpc else instant_workers)(size) as workers:
        if name == OURS:
            port = peers.free_port()
            command = [sys.executable, "-m", module, "serve", "--port", port, "--state-dir", "off"]
            command += ["--gateway-processes", processes, "--admin-port", admin_port, *flags]
            command += ["--config", workers.config_file(feeds, tokenizer, keys)]
            start = peers.serving(command, port, log)
        elif name == "smg":
            # Its default limits are below 4,000 workers joining and 5,000 open streams.
            limits = ("--job-queue-capacity", 2 * MANY, "--max-concurrent-requests", 0)
            flags += ("--policy", "cache_aware", "--prometheus-port", admin_port, *limits)
            if keys:
                flags += ("--api-key", KEYS["first"], f"--tenant-api-key=second:{KEYS['second']}")
            start = peers.smg(workers.urls, *flags, log=log, tokenizes=grpc)
        else:
            start = peers.vllm_router(workers.urls, "--policy", "cache_aware", log=log)
        with start as (url, process):
            scheme = urlsplit(url).scheme if name == OURS else "http"
            admin_url = f"{scheme}://127.0.0.1:{admin_port}"
            started = Router(name, url, process.pid, admin_url, workers)
            pause = 0.1 + size / 2000  # listing a large fleet is costly
            wait_until(lambda: started.ready_workers() == size, f"{name}'s workers", every=pause)
            if feeds:
                live = 'kv_event_feeds{state="live"}'
                wait_until(lambda: started.metric(live) == size, "the feeds", every=0.5)
            yield started


@contextmanager
def routers(size):
    with ExitStack() as stack:
        yield [stack.enter_context(router(name, size)) for name in ROUTERS]


def prose(characters, seed=0):
    words = random.Random(seed).choices(_WORDS, k=characters // 3)
    return " ".join(words)[:characters]


def chat(size, chunks_a_second=0):
    """A body of about `size` bytes, with @ where a number makes it distinct."""
    body = {"model": MODEL, "stream": chunks_a_second > 0, "max_tokens": chunks_a_second or 1}
    body["messages"] = [{"role": "user", "content": f"@ {prose(size - 100)}"}]
    return json.dumps(body, separators=(",", ":"))


def wrk(url, body, connections, secs, route="/v1/chat/completions", headers=None):
    seed, script = next(_serial), Path(__file__).with_name("chat.lua")
    (file := OUTPUT / "body.json").write_text(body)
    options = ("-t1", f"-c{connections}", f"-d{secs}s", "--timeout", "60s", "-s", script)
    options += tuple(f"-H{name}: {value}" for name, value in (headers or {}).items())
    return program("wrk", *options, url + route, "--", seed, file)


def wrk_summary(process):
    summary = json.loads(process.stdout.read().splitlines()[-1])
    if summary["errors"]:
        raise Invalid(f"wrk met errors: {summary}")
    return summary


class Window:
    """What a router and its workers did between this call and `close`."""

    def __init__(self, router):
        self._router = router
        self._start = self._read()

    def close(self):
        used = self._read()
        used.subtract(self._start)
        return used

    def _read(self):
        pid, workers = self._router.pid, self._router.workers
        counts = workers.counts()
        counts.update(cpu=cpu_secs(pid), secs=time.monotonic())
        counts.update(core_cpu=time.clock_gettime(~pid << 3 | 2))
        counts.update(workers_cpu=peers.cpu_secs(workers.pid))
        return counts
