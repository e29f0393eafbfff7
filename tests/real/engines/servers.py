"""Engines, bridges and routers as processes that a test can kill and start again."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from tests.support.command import children_of, free_ports, warmroute

INSTALLED = Path(os.environ.get("WARMROUTE_TEST_ENGINES", ""))
MODEL = "small"
MODEL_FOLDER = INSTALLED / "model"
TEMPLATE = Path(__file__).with_name("template.jinja")
TEXT_MODEL = ("--model", MODEL_FOLDER, "--chat-template", TEMPLATE)
_ADMIN_TOKEN = "admin"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_VLLM_ENVIRONMENT = _OFFLINE | {
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_SGLANG_ENVIRONMENT = _OFFLINE | {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "PYTHONPATH": str(Path(__file__).with_name("stand_ins")),
    "PYTHONDONTWRITEBYTECODE": "",  # installed uncompiled, and three processes import the same
}
# This parser takes an answer for reasoning only if the request asks for some.
SGLANG_FOR_AGENTS = ("--tool-call-parser", "qwen", "--reasoning-parser", "deepseek-v3")


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
        return response.read()


def wait_until(check, timeout=60):
    """A refused connection or an HTTP error counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(OSError):
            if check():
                return
        assert time.monotonic() < deadline, f"{check} stayed false for {timeout} s"
        time.sleep(0.1)


class Server:
    """Runs for the length of a `with` block. Its output goes to a file in `folder`."""

    def __init__(self, folder, name, port, command, environment=None):
        self.url = f"http://127.0.0.1:{port}"
        self._log = folder / f"{name}-{port}.log"
        self._command = list(map(str, command))
        self._environment = os.environ | (environment or {})
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # vLLM has children
            )

    def kill(self):
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @property
    def pid(self):
        """None once it has been killed."""
        return self._process and self._process.pid

    def logged(self, text):
        """How many times."""
        return self._log.read_text(errors="replace").count(text)

    def is_running(self):
        assert self._process.poll() is None, self._log.read_text(errors="replace")[-4000:]
        return True

    def wait_ready(self, path="/health"):
        wait_until(lambda: self.is_running() and get(self.url + path) is not None, timeout=600)


class Router(Server):
    def __init__(self, folder, config):
        port, admin_port = free_ports(2)
        (path := folder / f"router-{port}.toml").write_text(config)
        flags = ("--port", port, "--admin-port", admin_port, "--config", path)
        flags += ("--admin-token", _ADMIN_TOKEN)
        # Quick to notice a change, and patient with an engine that shares its cores.
        pace = ("--health-check-interval-secs", 1, "--tokenize-timeout-secs", 30)
        pace += ("--render-timeout-secs", 30)
        super().__init__(folder, "router", port, warmroute("serve", *flags, *pace))
        self._admin_url = f"http://127.0.0.1:{admin_port}"

    def workers(self):
        return self._call("GET", "/workers")["workers"]

    def change_worker(self, url, **fields):
        return self._call("PATCH", f"/workers?url={url}", json.dumps(fields).encode())

    def _call(self, method, path, body=None):
        headers = {"authorization": f"Bearer {_ADMIN_TOKEN}"}
        return json.loads(get(Request(self._admin_url + path, body, headers, method=method)))

    def command(self, *words):
        """Runs `warmroute` with these words on this router."""
        environment = os.environ | {"WARMROUTE_ADMIN_TOKEN": _ADMIN_TOKEN}
        command = warmroute(*words, "--url", self._admin_url)
        subprocess.run(command, env=environment, check=True, timeout=300)

    def wait_for(self, **fields):
        """Until every worker shows these values."""
        wait_until(lambda: all(fields.items() <= each.items() for each in self.workers()))


def llamacpp(folder, template=TEMPLATE, slots=2):
    [port] = free_ports(1)
    command = [
        *(INSTALLED / "llamacpp/bin/llama-server", "--model", MODEL_FOLDER / "model.gguf"),
        *("--alias", MODEL, "--host", "127.0.0.1", "--port", port),
        *("--jinja", "--chat-template-file", template, "--metrics", "--offline", "--no-ui"),
        *("--ctx-size", 4096, "--parallel", slots, "--threads", 1),
    ]
    return Server(folder, "llamacpp", port, command)


def _vllm_flags(port, events):
    return [
        *("--served-model-name", MODEL, "--enable-prefix-caching"),
        *("--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--enforce-eager"),
        *("--max-model-len", 4096, "--max-num-seqs", 4, "--block-size", 32),
        *("--kv-cache-memory-bytes", 10**9, "--kv-events-config", json.dumps(events)),
    ]


def vllm_over_grpc(folder, *flags):
    [port] = free_ports(1)
    events = {"enable_kv_cache_events": True, "publisher": "zmq"}
    command = [
        *(INSTALLED / "vllm/bin/python", "-m", "vllm.entrypoints.launchers.grpc_server"),
        *_vllm_flags(port, events | {"endpoint": f"ipc://{folder}/grpc-events"}),
        *("--model", MODEL_FOLDER, *flags),
    ]
    # It warms up as by default, but for seconds and not minutes.
    environment = _VLLM_ENVIRONMENT | {"SMG_VLLM_SERVICER_WARMUP": "15"}
    return Server(folder, "vllm", port, command, environment)


def vllm_and_bridge(folder, model=TEXT_MODEL):
    port, replay_port, bridge_port = free_ports(3)
    source, replay = f"ipc://{folder}/events", f"tcp://127.0.0.1:{replay_port}"
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": source,
        "replay_endpoint": replay,
    }
    command = [
        # `vllm serve` does not start in the CPU build.
        *(INSTALLED / "vllm/bin/python", "-m", "vllm.entrypoints.openai.api_server"),
        *(*_vllm_flags(port, events), *model, "--enable-prompt-tokens-details"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    ]
    bridge = warmroute("bridge", "--source", source, "--replay", replay, "--port", bridge_port)
    return (
        Server(folder, "vllm", port, command, _VLLM_ENVIRONMENT),
        Server(folder, "bridge", bridge_port, bridge),
    )


def sglang(folder, *flags, environment=None):
    [port] = free_ports(1)
    command = [
        *(INSTALLED / "sglang/bin/python", "-m", "sglang.launch_server"),
        *("--model-path", MODEL_FOLDER, "--chat-template", TEMPLATE, "--served-model-name", MODEL),
        *("--host", "127.0.0.1", "--port", port),
        *("--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"),
        *("--disable-overlap-schedule", "--context-length", 4096, "--max-total-tokens", 16384),
        *("--page-size", 32, "--enable-cache-report", "--enable-metrics", *flags),
    ]
    return Server(folder, "sglang", port, command, _SGLANG_ENVIRONMENT | (environment or {}))


def sglang_and_bridge(folder):
    [port] = free_ports(1)
    source, replay = f"ipc://{folder}/events", f"ipc://{folder}/replay"
    events = json.dumps({"publisher": "zmq", "endpoint": source, "replay_endpoint": replay})
    bridge = warmroute("bridge", "--source", source, "--replay", replay, "--port", port)
    return (
        sglang(folder, *SGLANG_FOR_AGENTS, "--kv-events-config", events),
        Server(folder, "bridge", port, bridge),
    )


def sglang_over_grpc(folder):
    events = json.dumps({"publisher": "zmq", "endpoint": f"ipc://{folder}/events"})
    environment = {
        "PYTHONPATH": f"{INSTALLED / 'sglang/with-grpc'}:{_SGLANG_ENVIRONMENT['PYTHONPATH']}",
        "SMG_SGLANG_SERVICER_WARMUP": "off",  # it takes many minutes on a CPU
    }
    return sglang(folder, "--grpc-mode", "--kv-events-config", events, environment=environment)


def core_of(pid):
    """The process in which a vLLM computes."""
    [core] = (c for c in children_of(pid) if b"Engine" in Path(f"/proc/{c}/cmdline").read_bytes())
    return core
