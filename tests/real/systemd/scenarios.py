"""What an operator does, inside the emulator. Each scenario has a new machine to itself."""

import json
import re
import socket
import sys
import time
from pathlib import Path

from tests.real.systemd.guest import (
    CONFIG,
    GATEWAY,
    accepts,
    admin,
    await_readiness,
    chat,
    check,
    eventually,
    journal,
    open_streams,
    request,
    sh,
    shown,
    start_engines,
    succeeds,
)
from tests.real.systemd.manual import Manual

MANUAL = Manual(Path(__file__).parents[3])
SECRET = Path("/etc/warmroute/secrets/alice")
ACCESS_LOG = Path("/var/log/warmroute/access.jsonl")
RELOAD = "systemctl reload warmroute"


def list_workers(urls):
    line = f"worker_urls = {json.dumps(urls)}"
    CONFIG.write_text(re.sub(r"(?m)^worker_urls = .*", line, CONFIG.read_text()))


def add_setting(line):
    CONFIG.write_text(f"{line}\n{CONFIG.read_text()}")


def add_key():
    key = make_key()
    CONFIG.write_text(CONFIG.read_text() + MANUAL.block("Secrets", "toml"))
    return key


def make_key():
    sh(MANUAL.steps("Secrets"))
    return SECRET.read_text().strip()


def can_read(user, path):
    assert Path(path).exists(), path
    return succeeds(f"runuser -u {user} -- cat {path}")


def edit_the_fleet(url):
    admin("/workers", "POST", {"url": url})
    admin(f"/workers?url={url}", "PATCH", {"draining": True})


def fleet():
    workers = json.loads(admin("/workers"))["workers"]
    return {each["url"]: (each["id"], each["status"] == "draining") for each in workers}


def restart(key):
    before, workers = shown("MainPID"), fleet()
    with open_streams(key):
        sh("systemctl --no-block restart warmroute")
        time.sleep(3)
        chat(key)  # waits in the socket's queue
    eventually(lambda: shown("ActiveState") == "active")
    assert shown("MainPID") != before and "Failed with result" not in journal()
    assert fleet() == workers


def upgrade(key, then=lambda: None):
    before, workers = shown("MainPID"), fleet()
    with open_streams(key, tokens=25) as are_open:
        sh(MANUAL.steps("Upgrade"))
        eventually(lambda: time.sleep(2) or shown("MainPID") != before)
        chat(key)
        assert are_open() and fleet() == workers
        eventually(lambda: "\nPPid:\t1\n" in sh(f"cat /proc/{shown('MainPID')}/status"))
        then()
    eventually(lambda: not Path(f"/proc/{before}").exists())
    assert (shown("ActiveState"), shown("NRestarts")) == ("active", "0")


def restart_upgrade_restart(key):
    with check("a restart finishes the streams, serves a newcomer and keeps the state"):
        restart(key)
    with check("so does an upgrade"):
        upgrade(key)
    with check("so does a restart after the upgrade"):
        restart(key)
    with check("so does a restart while the upgraded daemon still has streams"):
        upgrade(key, then=lambda: sh("systemctl restart warmroute"))


def ship_logs():
    sh("useradd --system shipper")
    sh(MANUAL.steps("Logs"))
    eventually(lambda: ACCESS_LOG.exists() and ACCESS_LOG.stat().st_size)
    assert can_read("shipper", ACCESS_LOG) and not can_read("nobody", ACCESS_LOG)
    assert not succeeds(f"runuser -u shipper -- test -w {ACCESS_LOG}")
    for private in (SECRET, "/var/lib/warmroute/workers.json"):
        assert not can_read("shipper", private) and not can_read("nobody", private)


def one_process():
    listed, added = start_engines("/opt/warmroute-first", 2)
    with check("the manual's steps install it"):
        sh(MANUAL.steps("Install the router"))
        assert " warmroute[" in journal() and " env[" not in journal()
    with check("a reload adds a worker"):
        list_workers([listed])
        add_setting(MANUAL.block("Logs", "toml"))
        sh(RELOAD)
        await_readiness()
        edit_the_fleet(added)
    with check("a reload adds a key"), open_streams(None) as are_open:
        key = add_key()
        sh(RELOAD)
        assert accepts(key) and not accepts(None) and are_open()
    with check("a reload rotates the key"), open_streams(key) as are_open:
        old, key = key, make_key()
        sh(RELOAD)
        assert accepts(key) and not accepts(old) and are_open()
    with check("`warmroute status` finds the admin token"):
        sh("/opt/warmroute/bin/warmroute status")
    with check("a log shipper reads the access log, and no secret"):
        ship_logs()
    good = CONFIG.read_text()
    with check("a reload of a bad file fails, and changes nothing"):
        add_setting("no_such_setting = 1")
        assert not succeeds(RELOAD)
        assert accepts(key) and "\nwarmroute_reload_failed 1" in admin("/metrics")
    with check("so does an upgrade to that file"), open_streams(key):
        before = shown("MainPID")
        sh(MANUAL.steps("Upgrade"))
        eventually(lambda: time.sleep(2) or "\nwarmroute_upgrade_failed 1" in admin("/metrics"))
        assert (shown("MainPID"), shown("ActiveState", "warmroute.socket")) == (before, "active")
    with check("a reload without the last key is refused"):
        CONFIG.write_text(good.replace(MANUAL.block("Secrets", "toml"), ""))
        succeeds(RELOAD)
        assert "reload failed" in journal() and not accepts(None)
    CONFIG.write_text(good)
    with check("a good reload ends the alert"):
        sh(RELOAD)
        assert "\nwarmroute_reload_failed 0" in admin("/metrics")

    restart_upgrade_restart(key)

    with check("a drain may outlast TimeoutStopSec"):
        (folder := Path("/etc/systemd/system/warmroute.service.d")).mkdir()
        (folder / "impatient.conf").write_text("[Service]\nTimeoutStopSec=5\n")
        sh("systemctl daemon-reload")
        restart(key)
    with check("after a crash it starts again, and the socket stays open"):
        sh(f"kill -ABRT {shown('MainPID')}")
        chat(key)
    with check("with a bad file and a waiting client, it starts only once"):
        add_setting("no_such_setting = 1")
        sh("systemctl stop warmroute")
        with socket.create_connection(("127.0.0.1", GATEWAY)):
            time.sleep(30)
        assert journal().count("status=2/") == 1
        assert not succeeds("curl --max-time 5 localhost:30000/health")
    CONFIG.write_text(good)
    with check("once the file is mended, a plain start brings back the socket too"):
        sh("systemctl start warmroute")
        assert shown("ActiveState", "warmroute.socket") == "active"
        chat(key)


def several_processes():
    listed, added = start_engines("/opt/warmroute-first", 2)
    with check("it starts with two gateway processes"):
        sh(MANUAL.steps("Install the router"))
        list_workers([listed])
        add_setting("gateway_processes = 2")
        key = add_key()
        sh("systemctl restart warmroute")
        await_readiness()
        edit_the_fleet(added)
        assert "\nwarmroute_gateway_processes 2" in admin("/metrics")
    with check("a reload rotates the key in both"), open_streams(key):
        old, key = key, make_key()
        sh(RELOAD)
        assert all(accepts(key) and not accepts(old) for _ in range(4))

    restart_upgrade_restart(key)

    with check("the manual's steps install two replicas, and a restart of one cuts nothing"):
        CONFIG.write_text(CONFIG.read_text().replace("gateway_processes = 2", ""))
        add_setting('cluster.url = "redis://127.0.0.1:6379"')
        sh(MANUAL.steps("Replicas on one host").replace(" warmroute@30003", ""))
        await_readiness()
        with open_streams(key):
            sh("systemctl restart warmroute@30001")
        sh("systemctl reload warmroute@30002")
        chat(key)
        assert " warmroute[" in journal() and " env[" not in journal()
    with check("the manual's steps install a bridge"):
        sh(MANUAL.steps("Install a bridge"))
        eventually(lambda: " warmroute-bridge[" in journal())


def from_the_release():
    listed, added = start_engines("/opt/warmroute-released", 2)
    key = "from-the-environment"
    with check("0.1.0 is installed by its own manual"):
        steps = Manual("/released").steps("Install the router")
        sh(steps.replace("warmroute-first", "warmroute-released"), "/released")
        Path("/etc/warmroute/warmroute.env").write_text(f"KEY={key}\n")
        list_workers([listed])
        add_setting('api_key = "${KEY}"\n' + MANUAL.block("Logs", "toml"))
        sh("systemctl restart warmroute")
        await_readiness()
        edit_the_fleet(added)
        chat(key)
    with check("it upgrades in place, under its own units"):
        upgrade(key)
        assert "\nwarmroute_build_info{" in admin("/metrics")
    with check("new units and a restart finish the streams, and keep the state and the log"):
        workers, logged = fleet(), ACCESS_LOG.read_text()
        with open_streams(key):
            sh(MANUAL.steps("Replace the units of 0.1.0"))
        assert fleet() == workers and logged and ACCESS_LOG.read_text().startswith(logged)
    with check("a reload adds a key from a file"):
        alice = add_key()
        sh(RELOAD)
        assert accepts(alice) and accepts(key) and request("/v1/models")[0] == 401
    with check("a log shipper reads the old access log, and no secret"):
        ship_logs()


SCENARIOS = {each.__name__: each for each in (one_process, several_processes, from_the_release)}

if __name__ == "__main__":
    SCENARIOS[sys.argv[1]]()
    print("END")
