"""Instant workers: one epoll loop that poses as many vLLM servers, each on a loopback address.

`python -m tests.bench.cpu.workers COUNT` prints their URLs. A streamed reply never ends, and has
`max_tokens` chunks a second. /feed is a KV-event feed; /stats, /publish and /drop are for the
harness.
"""

import json
import re
import resource
import select
import socket
import sys
import time
from base64 import b64encode
from collections import Counter, defaultdict, deque
from hashlib import sha1
from itertools import count

import msgspec
import numpy as np

from actors.subscriber.feed import key_fingerprint
from messages.cache import Stored
from messages.feed import FEED_VERSION, Hello, PublisherStatus, Update
from router.bridge import BridgeSettings
from router.config.schema import settings_of
from tests.support.paths import FIXTURES

MODEL = "bench"
BLOCK_SIZE = 16
CAPACITY_TOKENS = 1_228_800

_HEARTBEAT_SECS = int(settings_of(BridgeSettings)["heartbeat_secs"].default)
_EVENT_KEYS = 250
_UPDATE_KEYS = 1000
_LIVE = PublisherStatus(state="live", block_size=BLOCK_SIZE, heard_ranks=(0,))
_INFERENCE = (b"/completions", b"/responses", b"/messages", b"/generate", b"/embeddings")
_LENGTH = re.compile(rb"(?i)\ncontent-length: *(\d+)")
_PACE = re.compile(rb'"max_tokens": ?(\d+)')


def _reply(body, status=b"200 OK", kind=b"application/json"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = b"HTTP/1.1 %s\r\ncontent-type: %s\r\ncontent-length: %d\r\n\r\n"
    return head % (status, kind, len(body)) + body


def _metrics():
    """A real vLLM's 76 kB, with a larger cache."""
    capture = FIXTURES / "captures/vllm/metrics.http"
    text = capture.read_bytes().partition(b"\r\n\r\n")[2]
    for label, value in (
        (b"block_size", BLOCK_SIZE),
        (b"kv_cache_size_tokens", CAPACITY_TOKENS),
        (b"num_gpu_blocks", CAPACITY_TOKENS // BLOCK_SIZE),
    ):
        text = re.sub(rb'\b%s="\d+"' % label, b'%s="%d"' % (label, value), text)
    return text


def _completion(kind, choice, **more):
    head = {"id": "chatcmpl-0123456789abcdef", "object": kind, "created": 1, "model": MODEL}
    return json.dumps(head | {"choices": [{"index": 0, **choice}]} | more).encode()


def _frame(message):
    data = msgspec.msgpack.encode(message)
    if len(data) < 126:
        return b"\x82%c" % len(data) + data
    return b"\x82\x7e" + len(data).to_bytes(2) + data


EVENT = b"data: %s\n\n" % _completion(
    "chat.completion.chunk", {"delta": {"content": " word"}, "finish_reason": None}
)
_CHUNK = b"%x\r\n%s\r\n" % (len(EVENT), EVENT)
_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_ANSWER = _reply(
    _completion(
        "chat.completion",
        {"message": {"role": "assistant", "content": "word"}, "finish_reason": "stop"},
        usage={"prompt_tokens": 1000, "completion_tokens": 1, "total_tokens": 1001},
    )
)
_CARD = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 2**20}
_PAGES = {
    b"/health": _reply(b""),
    b"/version": _reply({"version": "0.32.0"}),
    b"/v1/models": _reply({"object": "list", "data": [_CARD]}),
    b"/metrics": _reply(_metrics(), kind=b"text/plain; version=0.0.4"),
}
_NOT_FOUND = _reply({"detail": "Not Found"}, b"404 Not Found")


class Connection:
    def __init__(self, sock):
        self.sock = sock
        self.received = bytearray()
        self.unsent = deque()
        self.beat = None  # the set of connections that it ticks with
        self.epoch = 0
        self.seq = None  # a feed's next number

    def update(self, keys=()):
        starts = range(0, len(keys), _EVENT_KEYS)
        events = [Stored(0, "device", keys[at : at + _EVENT_KEYS]) for at in starts]
        return _frame(Update(epoch=self.epoch, seq=next(self.seq), status=_LIVE, events=events))


class Workers:
    def __init__(self, size):
        self.poller = select.epoll()
        self.listeners, self.connections, self.feeds = {}, {}, {}
        self.urls, self.counts = [], Counter()
        # By period, then by phase, in milliseconds: chunks are spread evenly over time.
        self.beats = defaultdict(lambda: defaultdict(set))
        self.phases = count()
        self.most_sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 64
        self.random = np.random.PCG64(0)
        port = 0
        for number in range(size):
            host = f"127.77.{number // 250}.{number % 250 + 1}"
            listener = socket.create_server((host, port), backlog=4096)
            port = listener.getsockname()[1]
            self.listeners[listener.fileno()] = listener
            self.poller.register(listener, select.EPOLLIN)
            self.urls.append(f"http://{host}:{port}")

    def run(self):
        tick = int(time.monotonic() * 1000)
        while True:
            for descriptor, events in self.poller.poll(0.0005 if self.counts["streams"] else 0.005):
                if listener := self.listeners.get(descriptor):
                    self.accept(listener)
                elif connection := self.connections.get(descriptor):
                    try:
                        (self.flush if events == select.EPOLLOUT else self.read)(connection)
                    except BlockingIOError:
                        pass  # the event was for a closed connection that had this descriptor
                    except ConnectionError:
                        self.close(connection)
            while tick < int(time.monotonic() * 1000):
                tick += 1
                for period, phases in self.beats.items():
                    for connection in tuple(phases.get(tick % period, ())):
                        self.pulse(connection)

    def accept(self, listener):
        if len(self.listeners) + len(self.connections) >= self.most_sockets:
            # The peers keep several idle connections to each worker. Real engines close them too.
            self.close(next(c for c in self.connections.values() if c.beat is None))
        sock, _ = listener.accept()
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connections[sock.fileno()] = Connection(sock)
        self.poller.register(sock, select.EPOLLIN)
        self.counts["connects"] += 1

    def close(self, connection):
        if connection.beat is not None:
            connection.beat.remove(connection)
            self.counts["feeds" if connection.seq else "streams"] -= 1
        self.feeds.pop(connection, None)
        del self.connections[connection.sock.fileno()]
        connection.sock.close()

    def pulse(self, connection):
        try:
            self.send(connection, connection.update() if connection.seq else _CHUNK)
        except ConnectionError:
            self.close(connection)
        self.counts["chunks"] += not connection.seq

    def send(self, connection, data):
        if not connection.unsent:
            if not (data := _rest(connection.sock, data)):
                return
            self.poller.modify(connection.sock, select.EPOLLIN | select.EPOLLOUT)
        connection.unsent.append(data)

    def flush(self, connection):
        while connection.unsent:
            if rest := _rest(connection.sock, connection.unsent.popleft()):
                connection.unsent.appendleft(rest)
                return
        self.poller.modify(connection.sock, select.EPOLLIN)

    def read(self, connection):
        if not (data := connection.sock.recv(120_000)):
            raise ConnectionResetError
        received = connection.received
        received += data
        if (start := received.find(b"\r\n\r\n") + 4) < 4:
            return
        if length := _LENGTH.search(received, 0, start):
            if len(received) < start + int(length[1]):
                return
        elif received.startswith(b"POST") and not received.endswith(b"\r\n0\r\n\r\n"):
            return
        self.send(connection, self.answer(connection, bytes(received[:start]), received[start:]))
        received.clear()

    def answer(self, connection, head, body):
        method, path, _ = head.split(b" ", 2)
        if method == b"POST" and path.endswith(_INFERENCE):
            self.counts["requests"] += 1
            if b'"stream":true' not in body:
                return _ANSWER
            self.join(connection, "streams", 1000 // int(_PACE.search(body)[1]))
            return _STREAM + _CHUNK
        if path == b"/stats":
            return _reply(self.counts)
        if path == b"/publish":
            self.publish(**json.loads(body))
            return _reply({})
        if path == b"/drop":
            for feed in list(self.feeds):
                self.close(feed)
            return _reply({})
        if path == b"/feed":
            return self.open_feed(connection, head)
        self.counts["probes"] += 1
        self.counts[path.decode()] += 1
        return _PAGES.get(path, _NOT_FOUND)

    def join(self, connection, kind, period):
        self.counts[kind] += 1
        connection.beat = self.beats[period][next(self.phases) * 7919 % period]
        connection.beat.add(connection)

    def open_feed(self, connection, head):
        key = re.search(rb"(?i)sec-websocket-key: *(\S+)", head)[1]
        accept = b64encode(sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        connection.seq = count()
        self.feeds[connection] = None
        self.join(connection, "feeds", _HEARTBEAT_SECS * 1000)
        hello = Hello(
            version=FEED_VERSION, key_fingerprint=key_fingerprint(0), heartbeat_secs=_HEARTBEAT_SECS
        )
        upgrade = b"HTTP/1.1 101 -\r\nupgrade: websocket\r\nconnection: upgrade\r\n"
        upgrade += b"sec-websocket-accept: %s\r\n\r\n" % accept
        return upgrade + _frame(hello) + connection.update()

    def publish(self, blocks=0, keys=None, feeds=None, snapshot=False):
        """The first `feeds` feeds, else all, each store `keys`, or else so many new blocks."""
        for connection in list(self.feeds)[:feeds]:
            if snapshot:
                connection.epoch, connection.seq = connection.epoch + 1, count()
            stored = keys or self.random.random_raw(blocks).tolist()
            for at in range(0, len(stored), _UPDATE_KEYS):
                connection.unsent.append(connection.update(stored[at : at + _UPDATE_KEYS]))
            self.poller.modify(connection.sock, select.EPOLLIN | select.EPOLLOUT)


def _rest(sock, data):
    """Sends what fits, and returns what did not."""
    try:
        return data[sock.send(data) :]
    except BlockingIOError:
        return data


if __name__ == "__main__":
    workers = Workers(int(sys.argv[1]))
    print(json.dumps(workers.urls), flush=True)
    workers.run()
