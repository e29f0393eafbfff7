"""How long one large body holds up other clients: `python -m tests.bench.stalls`.

Another client asks `warmroute serve` for /health without pause, and its longest wait is noted.
"""

import argparse
import gzip
import json
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from pathlib import Path
from subprocess import DEVNULL, Popen
from threading import Thread

from messages.config import Config
from tests.support.command import warmroute

VALUES, SIZE = Config().max_json_values - 100, Config().max_payload_size - 1000


def listing(item, count, field=b"x"):
    return b'{"%b":[%b%b]}' % (field, (item + b",") * (count - 1), item)


def members(count):
    return b"{%b}" % b",".join(b'"k%d":0' % number for number in range(count))


def image(size):
    url = "data:image/png;base64," + "A" * size
    content = [{"type": "image_url", "image_url": {"url": url}}]
    return json.dumps({"messages": [{"role": "user", "content": content}]}).encode()


BODIES = {
    "a million token ids": lambda: listing(b"123456", 10**6, b"prompt"),
    "7.6 MB of text": lambda: b'{"prompt":"%b"}' % (b"Some words.\\n" * 585_000),
    "a 50 MB image": lambda: image(67_000_000),
    "token ids, to the limit": lambda: listing(b"123456", VALUES, b"prompt"),
    "empty lists, to the limit": lambda: listing(b"[]", VALUES // 2),
    "empty lists, just under 1 MiB": lambda: listing(b"[]", 349_000),
    "keys of one object, to the limit": lambda: b'{"x":%b}' % members(VALUES // 2),
    "messages, to the limit": lambda: listing(b'{"content":"a"}', VALUES // 3, b"messages"),
    "numbers of 4,000 digits": lambda: listing(b"7" * 4000, SIZE // 4001),
    "top-level keys, past the limit": lambda: members(8_000_000),
    "empty lists, past the limit": lambda: listing(b"[]", SIZE // 3),
    "gzip, past the size limit": lambda: gzip.compress(bytes(2 * SIZE), 1),
    "one string of 128 MiB": lambda: b'{"prompt":"%b"}' % (b"a" * SIZE),
    "one string of 128 MiB, all escapes": lambda: b'{"prompt":"%b"}' % (b"\\n" * (SIZE // 2)),
}


def measure(port, body):
    """The status, the seconds that it took, and another client's longest wait."""
    statuses, longest, began = [], 0.0, time.perf_counter()

    def post():
        sender = HTTPConnection("127.0.0.1", port, timeout=120)
        headers = {"content-encoding": "gzip"} if body.startswith(b"\x1f") else {}
        sender.request("POST", "/v1/chat/completions", body, headers)
        statuses.append(sender.getresponse().status)

    (posting := Thread(target=post)).start()
    other = HTTPConnection("127.0.0.1", port, timeout=120)
    while posting.is_alive():
        asked = time.perf_counter()
        other.request("GET", "/health")
        other.getresponse().read()
        longest = max(longest, time.perf_counter() - asked)
        time.sleep(0.002)
    return statuses[0], time.perf_counter() - began, longest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


def wait_until_ready(port):
    for _ in range(300):
        with suppress(OSError):
            (asking := HTTPConnection("127.0.0.1", port, timeout=5)).request("GET", "/readiness")
            if asking.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise SystemExit("the router did not become ready")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the bodies' names")
    arguments = parser.parse_args()
    port, engine_port = free_port(), free_port()
    with ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "warmroute.toml"
        config.write_text(
            f"port = {port}\nadmin_port = {free_port()}\nhealth_check_timeout_secs = 60\n"
            'state_dir = "off"\n'
            f'[[workers]]\nurl = "http://127.0.0.1:{engine_port}"\n'
        )
        engine = [sys.executable, "-m", "router.sim", "--engines", "1", "--feed", "none"]
        engine += ["--settings", json.dumps({"port": engine_port})]
        for command in (engine, warmroute("serve", "--config", config)):
            stack.callback(stack.enter_context(Popen(command, stdout=DEVNULL, stderr=DEVNULL)).kill)
        wait_until_ready(port)
        for name, make in BODIES.items():
            if arguments.only in name:
                body = make()
                runs = [measure(port, body) for _ in range(arguments.runs)]
                statuses, seconds, waits = zip(*runs, strict=True)
                span = f"{min(waits) * 1000:.0f}-{max(waits) * 1000:.0f} ms"
                print(f"{name:<38}{span:>14}   {statuses[0]} in {min(seconds):.2f} s", flush=True)


if __name__ == "__main__":
    main()
