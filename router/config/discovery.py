"""The rules for `[[discovery]]`, and the settings that it gives to each worker that it finds."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from messages.config import DiscoverySettings, WorkerSpec
from router.config.convert import ConfigError, convert, subkey
from router.config.schema import settings_of, stated
from router.config.workers import HTTP, checked_new_worker, worker_url

_MOST_SOURCES = 64
_MOST_LABELS = 64  # as `Labels` allows
_POD_URL = DiscoverySettings().url
_KINDS = [name for name in settings_of(DiscoverySettings) if name not in settings_of(WorkerSpec)]


def checked_discovery(sources: Sequence[DiscoverySettings]) -> tuple[DiscoverySettings, ...]:
    if len(sources) > _MOST_SOURCES:
        raise ConfigError("discovery", f"may have at most {_MOST_SOURCES} sources")
    return tuple(_checked(source, f"discovery[{i}]") for i, source in enumerate(sources))


def _checked(source: DiscoverySettings, key: str) -> DiscoverySettings:
    if sum(getattr(source, kind) is not None for kind in _KINDS) != 1:
        raise ConfigError(key, f"needs exactly one of {', '.join(_KINDS)}")
    if source.url != _POD_URL and not (source.kubernetes and "{host}" in source.url):
        raise ConfigError(subkey(key, "url"), "is only for kubernetes, and must hold {host}")
    if source.dns:
        source = replace(source, dns=worker_url(source.dns, subkey(key, "dns")))
    if (pods := source.kubernetes) and pods.server:
        server = worker_url(pods.server, f"{key}.kubernetes.server", HTTP)
        source = replace(source, kubernetes=replace(pods, server=server))
    found_worker(source, {"url": source.dns or url_at(source.url, "example", 8000)}, key)
    return source


def url_at(template: str, host: str, port: int | None) -> str:
    return str(_filled(template, host, port))


def worker_settings(source: DiscoverySettings) -> WorkerSpec:
    """As they stand beside the source, with `{host}` unfilled."""
    return WorkerSpec(**{name: getattr(source, name) for name in settings_of(WorkerSpec)})


def found_worker(source: DiscoverySettings, entry: Any, key: str = "") -> WorkerSpec:
    """The entry's own settings go over those beside the source. Raises `ConfigError`."""
    own = convert(entry, WorkerSpec, key)
    parts = urlsplit(worker_url(own.url, subkey(key, "url")))
    port = parts.port or (443 if parts.scheme.endswith("s") else 80)
    shared = _filled(stated(worker_settings(source)), parts.hostname or "", port)
    labels = shared.get("labels", {}) | own.labels
    return checked_new_worker(convert(shared | entry | {"labels": labels}, WorkerSpec, key), key)


def pod_labels(source: DiscoverySettings, labels: dict[str, str]) -> dict[str, str]:
    """Those that fit. The source's own come first, since a pod's author may be someone else."""
    others = sorted(labels.keys() - source.labels.keys())
    return {name: labels[name] for name in others[: _MOST_LABELS - len(source.labels)]}


def _filled(value: Any, host: str, port: int | None) -> Any:
    if isinstance(value, dict):
        return {name: _filled(item, host, port) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [_filled(item, host, port) for item in value]
    if not isinstance(value, str):
        return value
    if ":" in host:
        value = value.replace("://{host}", "://[{host}]")
    return value.replace("{host}", host).replace("{port}", str(port))
