"""The rules for one worker, wherever it comes from: file, flag, admin API or state file."""

import math
import re
from typing import Any
from urllib.parse import SplitResult, urlsplit

from msgspec.structs import replace

from actors.registry.rules import conflict
from messages.config import WorkerSpec
from router.config.convert import ConfigError, respelled, subkey
from router.config.schema import settings_of, stated
from router.engines import ENGINES
from router.grpc.services import SERVICES
from router.grpc.services.sampling import SAMPLING_FIELDS, sampling_in

HTTP = ("http", "https")
_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 80, "grpcs": 443}
_ZEROMQ = ("tcp", "ipc")
_HOST = re.compile(r"[a-z0-9_][a-z0-9_.-]*|[0-9a-f:.]+(%[\w.-]+)?")
_MAX_NESTING = 16
_ROUTE = re.compile(
    r"/v1/(completions|responses|messages|embeddings|models)$|(/v1)?/chat/completions$"
)


def checked_worker(spec: WorkerSpec, key: str = "") -> WorkerSpec:
    """The same worker with its URLs in normal form. Raises `ConfigError`."""
    url = worker_url(spec.url, subkey(key, "url"))
    if spec.kv_events and spec.kv_events.lower() != "off":
        _split(spec.kv_events, ("ws", "wss", *_ZEROMQ), subkey(key, "kv_events"))
    if spec.kv_replay:
        _split(spec.kv_replay, _ZEROMQ, subkey(key, "kv_replay"))
    if spec.kv_p2p:
        _split(spec.kv_p2p, ("tcp",), subkey(key, "kv_p2p"))
    if not _is_json(spec.sampling_defaults, _MAX_NESTING):
        raise ConfigError(
            subkey(key, "sampling_defaults"),
            f"must be JSON values (no dates, NaN or infinity), nested at most {_MAX_NESTING} deep",
        )
    feeds = {
        name: re.sub(r"^\w+", lambda scheme: scheme[0].lower(), text)
        for name in ("kv_events", "kv_replay", "kv_p2p")
        if (text := getattr(spec, name))
    }
    framework = spec.framework and respelled(spec.framework, ENGINES)
    spec = replace(spec, url=url, framework=framework, **feeds)
    if spec.transport == "grpc":
        _check_grpc(spec, key)
    if problem := conflict(spec):
        raise ConfigError(subkey(key, problem[0]), problem[1])
    return spec


def checked_new_worker(spec: WorkerSpec, key: str = "") -> WorkerSpec:
    """Stricter than for a stored worker, whose refusal would take the others with it."""
    spec = checked_worker(spec, key)
    if route := _ROUTE.search(urlsplit(spec.url).path):
        raise ConfigError(subkey(key, "url"), f"must be the engine's base URL: remove {route[0]}")
    return spec


def _check_grpc(spec: WorkerSpec, key: str) -> None:
    if urlsplit(spec.url).path:
        raise ConfigError(subkey(key, "url"), "takes no path for gRPC: write grpc://HOST:PORT")
    if spec.framework and spec.framework not in SERVICES:
        raise ConfigError(subkey(key, "framework"), f"must be {' or '.join(SERVICES)} for gRPC")
    key = subkey(key, "sampling_defaults")
    if others := sorted(spec.sampling_defaults.keys() - SAMPLING_FIELDS):
        raise ConfigError(key, f"gRPC has no sampling field {others[0]!r}")
    try:
        sampling_in(spec.sampling_defaults)
    except ValueError as error:
        raise ConfigError(key, str(error)) from None


def secrets_of(spec: WorkerSpec) -> tuple[str, ...]:
    """The names of the secret settings that it has."""
    return tuple(name for name in stated(spec) if settings_of(WorkerSpec)[name].shape.secret)


def worker_url(text: str, key: str, schemes: tuple[str, ...] = tuple(_DEFAULT_PORTS)) -> str:
    """One spelling for each engine, so that duplicates show."""
    parts = _split(text, schemes, key)
    host = f"[{parts.hostname}]" if ":" in str(parts.hostname) else parts.hostname
    port = "" if parts.port in (None, _DEFAULT_PORTS[parts.scheme]) else f":{parts.port}"
    path = re.sub(r"(/+v1)*/*$", "", parts.path)
    return f"{parts.scheme}://{host}{port}{path}"


def _split(text: str, schemes: tuple[str, ...], key: str) -> SplitResult:
    # No message repeats the URL, which may hold a password.
    scheme, separator, rest = text.partition("://")
    if not separator or scheme.lower() not in schemes:
        raise ConfigError(key, "must start with " + " or ".join(f"{name}://" for name in schemes))
    if scheme.lower() == "ipc":
        if not rest:
            raise ConfigError(key, "needs the socket's path after ipc://")
        return SplitResult("ipc", "", rest, "", "")
    if "@" in rest:
        raise ConfigError(key, "must not hold credentials; use api_key or kv_events_token")
    if not re.fullmatch(r"[!-~]*", rest) or "," in rest:
        raise ConfigError(key, "must be one URL, in ASCII and without spaces")
    if "?" in rest or "#" in rest:
        raise ConfigError(key, "must not have a query or a fragment")
    try:
        parts = urlsplit(text)
        port = parts.port
    except ValueError:
        raise ConfigError(key, "has a bad host, or a port that is not from 1 to 65535") from None
    if not _HOST.fullmatch(parts.hostname or ""):
        raise ConfigError(key, "needs the name or address of the host to connect to")
    if port == 0 or (port is None and parts.scheme == "tcp"):
        raise ConfigError(key, "needs a port from 1 to 65535")
    return parts


def _is_json(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_json(item, depth - 1) for item in items)
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, str | int)
