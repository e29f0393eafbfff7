import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from router.commands.cli import main
from tests.support.command import warmroute


def run(capsys, *words):
    try:
        status = main(words)
    except SystemExit as stop:
        status = stop.code
    return status, " ".join("".join(capsys.readouterr()).split())


def test_the_version_needs_no_heavy_import():
    command = [sys.executable, "-X", "importtime", "-m", "router", "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"warmroute {version('warmroute')}\n"
    assert "numpy" not in result.stderr and "quart" not in result.stderr


def test_help_shows_descriptions_and_defaults(capsys):
    status, text = run(capsys, "serve", "--help-all")
    assert status == 0
    assert "--port N The gateway's port. Default: 30000." in text
    assert "--cache-threshold" in text and "--worker-urls URL [URL ...]" in text


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("serve --api-kye hunter2", "unknown flag --api-kye; the nearest known one is --api-key"),
        ("serve --api-kye=hunter2", "unknown flag --api-kye;"),
        ("serve hunter2", "not attached to any flag"),
        ("serve --port http", "port: must be a whole number"),
        ("demo --queue-timeout-secs nan", "queue_timeout_secs: must be a finite number"),
        ("serve --config /no/such.toml", "/no/such.toml: cannot be read: No such file"),
        ("serve --prefill http://a http://b", "--prefill.bootstrap_port: must be a whole number"),
        ("bridge", "--source"),
        ("sevre", "invalid choice"),
    ],
)
def test_misuse_is_one_clear_line(capsys, words, expected):
    status, text = run(capsys, *words.split())
    assert status == 2 and expected in text and "hunter2" not in text


@pytest.mark.parametrize("words", ["serve --admin-port 0", "bridge --source ipc:///no/such"])
def test_a_port_in_use_is_one_line(words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = warmroute(*words.split(), "--port", port)
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0
    assert line.startswith(f"warmroute: cannot listen on 127.0.0.1:{port}") and "in use" in line
