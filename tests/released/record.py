"""Writes the fixtures by running the release. They change only when more is to be held.

git archive a284ae4 | tar -x -C RELEASE && cp -r tests/released RELEASE/tests
cd RELEASE && PYTHONPATH=. python -m tests.released.record REPOSITORY/tests/released/fixtures
"""

import json
import re
import shutil
import sys
import tempfile
from base64 import b64encode
from pathlib import Path

import trio
from trio_websocket import open_websocket_url

from tests.released.declared import DECLARED, ROOT
from tests.released.observed import listed, observe, serving, simulated
from tests.support.client import document
from tests.support.store import Store
from tests.support.waiting import eventually

SHARED_KEY = "0123456789abcdef" * 4
PROMPT = document("released", 600)
ADDED = {"labels": {"zone": "a"}, "sampling_defaults": {"top_k": 3}, "block_size": 16}


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in sorted(set(lines))))


def record_manual(out):
    manual = (ROOT / "docs" / "plugins.md").read_text()
    for language, name in (("python", "plugin.py.txt"), ("toml", "plugin.toml")):
        (out / name).write_text(re.search(rf"```{language}\n(.*?)```", manual, re.S)[1])
    gateway = (ROOT / "docs" / "gateway.md").read_text()
    errors = gateway.partition("| Status | Codes |")[2].partition("\n\n")[0]
    source = "".join(path.read_text() for path in (ROOT / "router").rglob("*.py"))
    words = re.findall(r"`(\w+)`", errors) + re.findall(r"`(x-[\w-]+)`", gateway)
    write_lines(out / "words.txt", words + re.findall(r'\(\s*[45]\d\d,\s+"([a-z_]+)"', source))


async def record_state(nursery, folder, out, workers):
    settings = f'state_dir = "{folder}"\n' + listed(workers[:1])
    async with serving(nursery, folder / "a.toml", settings) as (_, admin):
        await admin.post("/workers", {"url": workers[1]["url"], "api_key": "secret", **ADDED})
        await admin.request("PATCH", "/workers/2", {"draining": True})
    shutil.copyfile(folder / "workers.json", out / "workers.json")


async def record_cluster(nursery, folder, workers, sealed):
    (folder / "key").write_text(SHARED_KEY)
    settings = f'shared_key_path = "{folder}/key"\n' * sealed + 'policy = "round_robin"\n'
    with Store() as store:
        settings += f'cluster.url = "{store.url}"\n' + listed(workers[:2])
        async with await trio.open_tcp_stream("127.0.0.1", store.port) as listener:
            await listener.send_all(b"PSUBSCRIBE *replicas\r\n")
            async with serving(nursery, folder / "a.toml", settings) as (client, admin):
                await eventually(lambda: store.cli("PUBSUB", "CHANNELS"))
                await trio.sleep(1)
                bound = (await client.chat(PROMPT, {"x-session-id": "released"})).worker
                secret = {"api_key": "secret"} if sealed else {}
                await admin.post("/workers", {"url": workers[2]["url"], **secret, **ADDED})
                await admin.request("PATCH", "/workers/1", {"draining": True})
                await admin.request("DELETE", "/workers/2")
                await trio.sleep(1.5)
            heard = await listener.receive_some(2**20)
        pushes = list(re.finditer(rb"pmessage\r\n(?:\$\d+\r\n(.*?)\r\n){2}\$(\d+)\r\n", heard))
        key = store.cli("KEYS", "*").decode()
        fields = store.cli("HGETALL", key).decode().splitlines()
    return {
        "urls": [each["url"] for each in workers],
        "key": key,
        "records": dict(zip(fields[::2], fields[1::2], strict=True)),
        "channel": pushes[0][1].decode(),
        "bound": bound,
        "messages": [b64encode(heard[p.end() : p.end() + int(p[2])]).decode() for p in pushes],
    }


async def record_feed(nursery, folder, worker):
    messages = []
    async with (
        serving(nursery, folder / "a.toml", listed([worker])) as (client, _),
        open_websocket_url(worker["kv_events"]) as feed,
    ):
        await client.chat(PROMPT)
        with trio.move_on_after(1):
            while True:
                messages.append(b64encode(await feed.get_message()).decode())
    return messages


async def record(out, folder):
    for describe in DECLARED:
        write_lines(out / f"{describe.__name__}.txt", describe())
    record_manual(out)
    async with trio.open_nursery() as nursery:
        with Store() as store:
            write_lines(out / "observed.txt", await observe(nursery, folder, store))
        async with simulated(3) as workers:
            written = {"feed": await record_feed(nursery, folder, workers[0])}
            written["plain"] = await record_cluster(nursery, folder, workers, sealed=False)
            written["sealed"] = await record_cluster(nursery, folder, workers, sealed=True)
            await record_state(nursery, folder, out, workers)
        (out / "written.json").write_text(json.dumps(written, indent=1) + "\n")
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        trio.run(record, Path(sys.argv[1]), Path(scratch))
