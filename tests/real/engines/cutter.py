"""A TCP proxy that breaks an engine's streams off, since to restart an engine takes long."""

import re
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

_REQUEST_ID = re.compile(rb"^x-request-id: *(\S+)", re.MULTILINE | re.IGNORECASE)


def first_events(response, count):
    *_, rest = parts = response.split(b"\n\n", count)
    return response[: len(response) - len(rest)] if len(parts) > count else response


class Tape:
    """Records a response. It passes on only so many `events`, if given, and then stalls."""

    def __init__(self, events=10**6):
        self.response, self._events = b"", events

    def passed(self, data):
        before = len(first_events(self.response, self._events))
        self.response += data
        return first_events(self.response, self._events)[before:]

    @property
    def has_stalled(self):
        return self.response.count(b"\n\n") >= self._events


class _Connection(BaseRequestHandler):
    order = None

    def handle(self):
        self.server.open.add(self.request)
        with suppress(OSError), socket.create_connection(self.server.engine) as engine:
            asking = threading.Thread(target=self._pass_requests, args=(engine,), daemon=True)
            asking.start()
            while data := engine.recv(65536):
                self.request.sendall(self.order.passed(data) if self.order else data)
            if isinstance(self.order, Tape) and self.order.has_stalled:
                asking.join()  # the engine thinks the connection idle, but the router does not
        self.server.open.discard(self.request)

    def _pass_requests(self, engine):
        with suppress(OSError):
            while data := self.request.recv(65536):
                if b" HTTP/1.1\r\n" in data:
                    named = _REQUEST_ID.search(data)
                    self.order = named and self.server.orders.pop(named[1].decode(), None)
                    if isinstance(self.order, bytes):
                        self.request.sendall(self.order)
                        self.request.shutdown(socket.SHUT_WR)
                if not isinstance(self.order, bytes):
                    engine.sendall(data)
        with suppress(OSError):
            engine.shutdown(socket.SHUT_RDWR)


class Cutter(ThreadingTCPServer):
    """`orders` are by a request's id, and each is followed once. Proxies share them.

    An order is a `Tape`, or the start of a recorded response, after which the proxy hangs up.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, engine_url, orders, scheme="http"):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.engine, self.orders = ("127.0.0.1", urlsplit(engine_url).port), orders
        self.url = f"{scheme}://127.0.0.1:{self.server_address[1]}"
        self.open = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def hang_up(self):
        """On every connection."""
        for each in list(self.open):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
