"""Writes the fixtures by running a release, which needs today's dependencies only.

git archive ae8ee81 | tar -x -C FOLDER
python -m tests.released.record ae8ee81 FOLDER
"""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from base64 import b64encode
from pathlib import Path

import trio
from trio_websocket import open_websocket_url

from tests.released import FIXTURES
from tests.released.manual import record_manual
from tests.released.programs import listed, serving
from tests.support.client import document
from tests.support.cluster import start_worker
from tests.support.command import free_ports, running, warmroute
from tests.support.store import Store
from tests.support.waiting import eventually

SHARED_KEY = "0123456789abcdef" * 4
PROMPT = document("released", 600)
ADDED = {"labels": {"zone": "a"}, "sampling_defaults": {"top_k": 3}, "block_size": 16}


async def record_state(nursery, folder, out, workers):
    settings = f'state_dir = "{folder}"\n' + listed(workers[:1])
    async with serving(nursery, folder, settings) as router:
        await router.admin.post("/workers", {"url": workers[1].url, "api_key": "secret", **ADDED})
        await router.admin.request("PATCH", "/workers/2", {"draining": True})
    shutil.copyfile(folder / "workers.json", out / "workers.json")


async def record_cluster(nursery, folder, workers, sealed):
    (folder / "key").write_text(SHARED_KEY)
    settings = f'shared_key_path = "{folder}/key"\n' * sealed + 'policy = "round_robin"\n'
    with Store() as store:
        settings += f'cluster.url = "{store.url}"\n' + listed(workers[:2])
        async with await trio.open_tcp_stream("127.0.0.1", store.port) as listener:
            await listener.send_all(b"PSUBSCRIBE *replicas\r\n")
            async with serving(nursery, folder, settings) as router:
                await eventually(lambda: store.cli("PUBSUB", "CHANNELS"))
                await trio.sleep(1)
                bound = (await router.client.chat(PROMPT, {"x-session-id": "released"})).worker
                secret = {"api_key": "secret"} if sealed else {}
                await router.admin.post("/workers", {"url": workers[2].url, **secret, **ADDED})
                await router.admin.request("PATCH", "/workers/1", {"draining": True})
                await router.admin.request("DELETE", "/workers/2")
                await trio.sleep(1.5)
            heard = await listener.receive_some(2**20)
        pushes = list(re.finditer(rb"pmessage\r\n(?:\$\d+\r\n(.*?)\r\n){2}\$(\d+)\r\n", heard))
        key = store.cli("KEYS", "*").decode()
        fields = store.cli("HGETALL", key).decode().splitlines()
    return {
        "urls": [each.url for each in workers],
        "key": key,
        "records": dict(zip(fields[::2], fields[1::2], strict=True)),
        "channel": pushes[0][1].decode(),
        "bound": bound,
        "messages": [b64encode(heard[p.end() : p.end() + int(p[2])]).decode() for p in pushes],
    }


async def record_feed(nursery, folder, worker):
    [port], messages = free_ports(1), []
    async with running(warmroute("bridge", "--source", worker.events, "--port", port)) as bridge:
        await eventually(lambda: "state=live" in bridge.output)
        async with (
            serving(nursery, folder, listed([worker])) as router,
            open_websocket_url(f"ws://127.0.0.1:{port}") as feed,
        ):
            await router.client.chat(PROMPT)
            with trio.move_on_after(1):
                while True:
                    messages.append(b64encode(await feed.get_message()).decode())
    return messages


async def record_trace(nursery, folder, out, workers):
    settings = f'record_trace = "{folder}/trace.jsonl"\n' + listed(workers)
    async with serving(nursery, folder, settings) as router:
        for _ in range(3):
            await router.client.chat(document("recorded", 2000), {"x-session-id": "released"})
        router.process.terminate()
        await router.wait()
    shutil.copyfile(folder / "trace.jsonl", out / "trace.jsonl")


async def record(commit, source, folder):
    start = f"import sys; sys.path[0] = {str(source)!r}; import router.cli as c; sys.exit(c.main())"
    os.environ["WARMROUTE_TEST_COMMAND"] = shlex.join([sys.executable, "-c", start])
    os.environ["XDG_STATE_HOME"] = str(folder)
    out = FIXTURES / commit
    shutil.copyfile(source / "deploy" / "warmroute.toml", out / "warmroute.toml")
    async with trio.open_nursery() as nursery:
        workers = [await start_worker(nursery) for _ in range(3)]
        written = {"feed": await record_feed(nursery, folder, workers[0])}
        written["plain"] = await record_cluster(nursery, folder, workers, sealed=False)
        written["sealed"] = await record_cluster(nursery, folder, workers, sealed=True)
        (out / "written.json").write_text(json.dumps(written, indent=1) + "\n")
        await record_state(nursery, folder, out, workers)
        if commit == "ae8ee81":
            await record_trace(nursery, folder, out, workers)
            await record_manual(nursery, folder, source)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        trio.run(record, sys.argv[1], Path(sys.argv[2]).resolve(), Path(scratch))
