"""Makes a disk from a Debian root: the checkout, the last release, and their environments."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.real.systemd.manual import Manual

CHECKOUT = Path(__file__).parents[3]
RELEASED = "ae8ee81"  # the commit of 0.1.0

_RUNNER = """\
[Unit]
After=multi-user.target
[Service]
WorkingDirectory=/checkout
ExecStart=/usr/bin/python3 -u -m tests.real.systemd.scenarios ${SCENARIO}
StandardOutput=tty
TTYPath=/dev/ttyS0
ExecStopPost=/bin/systemctl poweroff -ff
[Install]
WantedBy=multi-user.target
"""


def build(root, disk):
    """The environments stay in `root`, so a second run only installs warmroute again."""
    _copy_in(root / "checkout", "git ls-files -co --exclude-standard | tar -c -T -")
    _copy_in(root / "released", f"git archive {RELEASED}")
    _fetch_wheels(root / "wheels")
    manual = Manual(root / "checkout")
    for heading in ("Install the router", "Upgrade"):
        _run_in(root, "/checkout", manual.pip_steps(heading))
    steps = Manual(root / "released").pip_steps("Install the router")
    _run_in(root, "/released", steps.replace("warmroute-first", "warmroute-released"))

    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (root / "etc/systemd/system/scenario.service").write_text(_RUNNER)
    _run_in(root, "/", "systemctl -q enable scenario; systemctl -q mask serial-getty@ttyS0")
    disk.unlink(missing_ok=True)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, disk, "3G"], check=True)


def _copy_in(folder, archive):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    command = ["bash", "-o", "pipefail", "-c", f'{archive} | tar -x -C "$0"', folder]
    subprocess.run(command, cwd=CHECKOUT, check=True)


def _fetch_wheels(folder):
    for tree in ("checkout", "released"):
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
        for_debian = ["--python-version", "3.11", "--only-binary", ":all:"]
        wanted = ["--constraint", "constraints.txt", ".", "setuptools"]
        subprocess.run([*download, *for_debian, *wanted], cwd=folder.parent / tree, check=True)


def _run_in(root, folder, steps):
    environment = {"PATH": os.defpath + ":/usr/sbin", "PIP_NO_INDEX": "1", "PIP_QUIET": "1"}
    environment["PIP_FIND_LINKS"] = "/wheels"
    command = ["chroot", root, "bash", "-ec", f"cd {folder}\n{steps}"]
    subprocess.run(command, env=environment, check=True)
