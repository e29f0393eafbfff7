"""A server on a real socket that plays back captured or made-up replies."""

import json
from contextlib import suppress
from functools import partial

import trio

from tests.support.paths import FIXTURES

CAPTURES = FIXTURES / "captures"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HANG = object()


def captured(engine, name):
    return (CAPTURES / engine / f"{name}.http").read_bytes()


def reply(body="", status=200):
    data = (body if isinstance(body, str) else json.dumps(body)).encode()
    head = f"HTTP/1.1 {status} X\r\ncontent-length: {len(data)}\r\nconnection: close\r\n\r\n"
    return head.encode() + data


def models(*names, owner="someone", **adapters):
    cards = [{"id": name, "owned_by": owner} for name in names]
    cards += [{"id": name, "owned_by": owner, "parent": base} for name, base in adapters.items()]
    return reply({"data": cards})


class Canned:
    def __init__(self, routes):
        self.routes = routes
        self.paths, self.heads, self.bodies = [], [], []

    async def start(self, nursery):
        serve = partial(trio.serve_tcp, self._answer, 0, host="127.0.0.1")
        [listener] = await nursery.start(serve)
        self.url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        return self

    async def _answer(self, stream):
        with suppress(trio.BrokenResourceError):
            data = b""
            async for chunk in stream:
                data += chunk
                head, blank, body = data.partition(b"\r\n\r\n")
                length = head.partition(b"content-length: ")[2].partition(b"\r")[0]
                if blank and len(body) >= int(length or 0):
                    break
            else:
                return
            path = head.split()[1].decode().partition("?")[0]
            self.paths.append(path)
            self.heads.append(head.decode())
            self.bodies.append(json.loads(body) if body else None)
            answer = self.routes.get(path, captured("vllm", "error-unknown-path"))
            if answer is HANG:
                await trio.sleep_forever()
            await stream.send_all(answer)
