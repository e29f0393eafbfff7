"""A probe, and canned engines for it to ask."""

from actors.runtime.snapshots import Published
from messages.config import Config, WorkerSpec
from router.engines import HttpProbe
from router.http.client import HttpClient
from tests.router.engines.canned import captured, models, reply


def probe_of(url, timeout=30, **spec):
    config = Published(Config(health_check_timeout_secs=timeout))
    return HttpProbe(HttpClient(config), config, WorkerSpec(url=url, **spec))


def real(engine, **more):
    names = {"/v1/models": "v1-models", "/health": "health", "/metrics": "metrics"}
    names |= {f"/{path}": name for path, name in more.items()}
    return {path: captured(engine, name) for path, name in names.items()}


def vllm():
    return real("vllm", kv_event_sources="kv-event-sources")


def sglang(**info):
    listed = models("m", owner="sglang")
    return {"/v1/models": listed, "/ready": reply(), "/server_info": reply(info)}
