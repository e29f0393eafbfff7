"""The daemon as systemd runs it: a process, its signals and its notifications."""

import signal
import socket
import sys

import pytest
import trio

from tests.support.client import Client
from tests.support.cluster import start_worker
from tests.support.command import free_ports, running, warmroute
from tests.support.systemd import ACTIVATE, hold_a_chat
from tests.support.waiting import eventually

CRASH_THE_SELECTOR = """
import functools, sys, router.commands.cli, router.tree
async def crash(*arguments): raise RuntimeError("broken")
router.tree.run_selector = crash
router.tree.ChildSpec = functools.partial(router.tree.ChildSpec, intensity=1)
sys.exit(router.commands.cli.main())
"""


@pytest.mark.parametrize("processes", [1, 2])
async def test_reloads_and_a_drain_drop_no_request(nursery, manager, tmp_path, processes):
    old, new = [await start_worker(nursery, "none") for _ in range(2)]
    (port,), path = free_ports(1), tmp_path / "warmroute.toml"
    client = Client(nursery, f"http://127.0.0.1:{port}")
    path.write_text(f'worker_urls = ["{old.url}"]')
    command = warmroute("serve", "--config", path, "--port", port, "--admin-port", 0)
    command += ["--gateway-processes", str(processes)]

    async with manager.start(command) as daemon:

        async def reload(text):
            path.write_text(text)
            daemon.process.send_signal(signal.SIGHUP)
            await manager.hears("RELOADING=1")
            await manager.hears("READY=1")

        await manager.hears("WATCHDOG=1")
        await daemon.ready(client)
        await reload("")
        await reload("queue_sise = 1")
        await eventually(lambda: "is empty" in daemon.output)
        await eventually(lambda: "queue_sise: unknown key" in daemon.output)
        finish = await hold_a_chat(nursery, client, old)

        await reload(f'worker_urls = ["{new.url}"]\nstate_dir = "{tmp_path}"')
        await eventually(lambda: "need a restart settings=state_dir" in daemon.output)
        await daemon.ready(client)

        async def has_moved():  # the old worker serves until the new one has answered
            return (await client.chat("hello")).worker == new.url

        await eventually(has_moved)
        daemon.process.terminate()
        await manager.hears("STOPPING=1")
        assert (await client.get("/readiness")).status == 503
        await finish()
        assert await daemon.wait() == 0


@pytest.mark.parametrize("processes", [1, 2])
async def test_a_socket_activated_restart_refuses_nobody(nursery, manager, processes):
    worker = await start_worker(nursery, "none")
    with socket.create_server(("127.0.0.1", 0)) as held:
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        client, replies = Client(nursery, url), []
        command = [sys.executable, "-c", ACTIVATE, str(held.fileno())]
        command += warmroute("serve", "--admin-port", 0, "--worker-urls", worker.url)
        command += ["--gateway-processes", str(processes)]

        async def newcomer():
            replies.append(await Client(nursery, url, timeout=90).chat("during the restart"))

        async with manager.start(command, pass_fds=[held.fileno()]) as first:
            await first.ready(client)
            finish = await hold_a_chat(nursery, client, worker)
            first.process.terminate()
            await manager.hears("STOPPING=1")
            nursery.start_soon(newcomer)
            await finish()
            assert await first.wait() == 0
        assert not replies
        async with manager.start(command, pass_fds=[held.fileno()]):
            await eventually(lambda: replies)


async def test_added_workers_survive_a_kill_and_ctrl_c_is_quiet(nursery, manager, tmp_path):
    worker, (port,) = await start_worker(nursery, "none"), free_ports(1)
    admin = Client(nursery, f"http://127.0.0.1:{port}")
    command = warmroute("serve", "--port", 0, "--admin-port", port, "--state-dir", tmp_path)
    async with manager.start(command):
        assert (await admin.post("/workers", {"url": worker.url})).status == 201
    async with manager.start(command) as daemon:
        assert [w["url"] for w in (await admin.get("/workers")).json["workers"]] == [worker.url]
        daemon.process.send_signal(signal.SIGINT)
        assert await daemon.wait() == 0
        assert "Traceback" not in daemon.output


async def test_a_crash_loop_ends_the_daemon():
    command = [sys.executable, "-c", CRASH_THE_SELECTOR, "serve", "--port=0", "--admin-port=0"]
    async with running(command) as daemon:
        assert await daemon.wait(60) == 1
        assert "keeps crashing" in daemon.output


async def test_the_bridge_notifies_too(nursery, manager):
    worker = await start_worker(nursery, "zmq")
    async with manager.start(warmroute("bridge", "--source", worker.events, "--port", 0)) as bridge:
        await manager.hears("WATCHDOG=1")
        bridge.process.terminate()
        await manager.hears("STOPPING=1")
        assert await bridge.wait() == 0


async def test_check_start_up_and_reload_say_who_can_get_in(manager, tmp_path):
    (config := tmp_path / "warmroute.toml").write_text('api_key = "hunter2"')
    flags = ("--config", config, "--port", 0, "--admin-port", 0)
    check = await trio.run_process(warmroute("check", "--offline", *flags), capture_stdout=True)
    async with manager.start(warmroute("serve", *flags)) as program:
        await eventually(lambda: "who can get in" in program.output)
        for output in (check.stdout.decode(), program.output):
            assert "clients with a key" in output and "the token that the router makes" in output
        config.write_text("allow_anonymous = true")
        program.process.send_signal(signal.SIGHUP)
        await eventually(lambda: "anyone on this host, without a key" in program.output)
        assert "hunter2" not in program.output
