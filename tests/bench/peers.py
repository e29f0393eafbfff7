"""Installs the peer routers under .bench/, and starts them and warmroute on loopback."""

import json
import os
import socket
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

BENCH = Path(__file__).parents[2] / ".bench"
VERSIONS = {"smg": "1.13.0", "vllm-router": "0.1.17", "ai-dynamo-runtime": "1.6.1"}

_LOOPBACK = "127.0.0.1"
_START_SECS = 120

ANY_CERTIFICATE = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the benchmarks make their own
ANY_CERTIFICATE.check_hostname, ANY_CERTIFICATE.verify_mode = False, ssl.CERT_NONE


def install(package):
    """The bin folder of the package's own environment."""
    home, requirement = BENCH / package, f"{package}=={VERSIONS[package]}"
    if not (marker := home / f"installed-{VERSIONS[package]}").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/python", "-m", "pip", "install", "-q", requirement], check=True)
        marker.touch()
    return home / "bin"


def install_dynamo():
    """The bin folder of an environment with Dynamo's frontend and mocker, but no engine."""
    home, version = install("ai-dynamo-runtime"), VERSIONS["ai-dynamo-runtime"]
    if not (marker := home.parent / f"installed-programs-{version}").exists():
        pip = [home / "python", "-m", "pip", "install", "-q"]
        subprocess.run([*pip, "msgspec", "packaging", "pyyaml"], check=True)
        subprocess.run([*pip, "--no-deps", f"ai-dynamo=={version}"], check=True)
        marker.touch()
    return home


def free_port():
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return probe.getsockname()[1]


def smg(worker_urls, *flags, log, tokenizes=False):
    program = [install("smg") / "smg", "launch"]
    program += [] if tokenizes else ["--disable-tokenizer-autoload"]
    return _rust_router([*program, "--log-level", "warn", *flags], worker_urls, log)


def vllm_router(worker_urls, *flags, log):
    program = [install("vllm-router") / "vllm-router", "--log-level", "warning"]
    return _rust_router([*program, *flags], worker_urls, log)


def dynamo(workers, settings, *, log):
    """`workers` are SelectionService's records; `settings` its DYN_* environment variables."""
    port, relay = free_port(), Path(__file__).with_name("dynamo_relay.py")
    command = [install("ai-dynamo-runtime") / "python", "-P", relay, port, json.dumps(workers)]
    return serving(command, port, log, {"DYN_LOG": "warn", **settings})


def warmroute(*flags, log):
    port = free_port()
    command = [sys.executable, "-m", "router", "serve", "--port", port, "--admin-port", 0, *flags]
    return serving(command, port, log)


def _rust_router(command, worker_urls, log):
    port = free_port()
    command += ["--host", _LOOPBACK, "--port", port, "--worker-urls", *worker_urls]
    command += ["--prometheus-host", _LOOPBACK]
    command += [] if "--prometheus-port" in command else ["--prometheus-port", free_port()]
    return serving([*command, "--worker-startup-check-interval", 1], port, log)


@contextmanager
def running(command, log, environment=None):
    """Gives the process. Its output goes to the file `log`."""
    with open(log, "wb") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | (environment or {}),
            start_new_session=True,  # Linux shares the CPU between sessions first
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def serving(command, port, log, environment=None, ready_at="/readiness"):
    """Gives the URL and the process once it is ready."""
    url = f"{'https' if '--tls-cert-path' in command else 'http'}://{_LOOPBACK}:{port}"
    with running(command, log, environment) as process:
        deadline = time.monotonic() + _START_SECS
        while not _answers(url + ready_at):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not become ready; see {log}")
            time.sleep(0.2)
        yield url, process


def _answers(url):
    secure = urllib.request.HTTPSHandler(context=ANY_CERTIFICATE)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)
    try:
        with direct.open(url, timeout=2):
            return True
    except urllib.error.HTTPError as refusal:
        refusal.close()
    except OSError:
        pass
    return False


def cpu_secs(pid):
    """User and system time of a process, all threads together."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    for name in VERSIONS:
        print(install(name))
