"""What the scenarios work with, inside the emulator. Only the standard library is there."""

import json
import re
import subprocess
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

GATEWAY, ADMIN = 30000, 30001
CONFIG = Path("/etc/warmroute/warmroute.toml")
PATIENCE_SECS = 200

_CHAT = "/v1/chat/completions"
_STREAMS = 4
_BAD_SIGNS = re.compile("SIGKILL|Traceback|Watchdog timeout")
_SLOW_ENGINE = '{"decode_cost": 375}'  # seconds for each token, so a long stream costs little


def sh(steps, folder="/checkout"):
    done = _run(steps, folder)
    assert not done.returncode, f"{steps!r} gave {done.returncode}: {done.stdout}"
    return done.stdout.strip()


def succeeds(steps):
    return not _run(steps, "/").returncode


def _run(steps, folder):
    command = ["bash", "-e", "-o", "pipefail", "-c", steps]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=folder, timeout=2 * PATIENCE_SECS, **output)


def shown(name, unit="warmroute"):
    return sh(f"systemctl show --value --property {name} {unit}")


def journal():
    """Of the check that is running."""
    return sh("journalctl --sync; journalctl --after-cursor $(cat /run/cursor) -o short-monotonic")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECS
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(1)


@contextmanager
def check(name):
    """Report the block's result, and carry on after a failure."""
    sh("journalctl -n 1 -o export -q | sed -n 's/^__CURSOR=//p' > /run/cursor")
    try:
        yield
        assert not (signs := _BAD_SIGNS.findall(journal())), f"the journal has {signs}"
    except Exception as error:
        traceback.print_exc()
        print(f"FAILED {name}: {error!r:.500}")
    else:
        print(f"ok {name}")
    print(*(f"  | {line}" for line in journal().splitlines()), sep="\n")


def start_engines(environment, count):
    command = [f"{environment}/bin/python", "-m", "router.sim", "--feed", "none"]
    command += ["--engines", str(count), "--settings", _SLOW_ENGINE]
    fleet = subprocess.Popen(command, cwd="/", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return [worker["url"] for worker in json.loads(fleet.stdout.readline())["workers"]]


@contextmanager
def _open(port, method, path, body, key):
    headers = {"content-type": "application/json"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECS)) as connection:
        connection.request(method, path, body and json.dumps(body), headers)
        yield connection.getresponse()


def request(path, key=None, *, port=GATEWAY, method="GET", body=None):
    with _open(port, method, path, body, key) as response:
        return response.status, response.read().decode()


def admin(path, method="GET", body=None):
    made = Path("/var/lib/warmroute/admin.token")
    token = made.read_text().strip() if made.exists() else None
    status, text = request(path, token, port=ADMIN, method=method, body=body)
    assert status < 300, (status, text)
    return text


def accepts(key):
    return request("/v1/models", key)[0] == 200


def await_readiness():
    eventually(lambda: request("/readiness")[0] == 200)


def _chat(tokens, stream):
    messages = [{"role": "user", "content": "hello"}]
    return {"model": "sim", "messages": messages, "max_tokens": tokens, "stream": stream}


def chat(key):
    status, text = request(_CHAT, key, method="POST", body=_chat(1, stream=False))
    assert status == 200, (status, text)


@contextmanager
def open_streams(key, tokens=8):
    """They begin before the block, and must all end whole. It yields "are all still open?"."""
    begun = []

    def stream():
        with _open(GATEWAY, "POST", _CHAT, _chat(tokens, stream=True), key) as response:
            begun.append(response.status)
            return response.read().decode()

    with ThreadPoolExecutor(_STREAMS) as threads:
        streams = [threads.submit(stream) for _ in range(_STREAMS)]

        def are_open():
            return not any(each.done() for each in streams)

        eventually(lambda: len(begun) == _STREAMS or not are_open())
        assert begun == [200] * _STREAMS and are_open(), begun
        yield are_open
    for each in streams:
        text = each.result()
        assert '"length"' in text and text.endswith("data: [DONE]\n\n"), text[-300:]
