"""Who can use the two ports, and the settings that let in more than their author meant."""

import re
from collections.abc import Iterator, Sequence

from actors.findings import Cause
from messages.config import Config
from messages.findings import Finding
from router.config.discovery import worker_settings
from router.config.workers import secrets_of
from router.process.listeners import is_loopback

# How shells and Windows write a variable. The configuration expands only ${NAME}.
_UNEXPANDED = re.compile(r"\$(env:)?[A-Za-z_]\w*|\$\(.+\)|%\w+%")


def count_keys(config: Config) -> int:
    return bool(config.api_key) + len(config.client_keys)


def gateway_users(config: Config, hosts: Sequence[str]) -> str:
    if keys := count_keys(config):
        return f"clients with a key ({keys} key{'s' * (keys > 1)} set)"
    return f"anyone {'on this host' if _local(hosts) else 'who can reach it'}, without a key"


def admin_users(config: Config) -> str:
    if config.admin_read_token:
        return "holders of admin_token, and to read, of admin_read_token"
    return "holders of admin_token" if config.admin_token else "anyone on this host"


def risks(config: Config, hosts: Sequence[str], before: Config | None = None) -> Iterator[Finding]:
    """`hosts` are the gateway's addresses, and `before` is what a reload replaces."""
    if not count_keys(config):
        if before and count_keys(before):
            yield Cause.gateway_open("The reload removed every key, so the gateway is now open.")
        if not _local(hosts):
            yield Cause.gateway_open("The gateway listens beyond loopback, and asks for no key.")
        if keyed := next((spec for spec in reversed(config.workers) if spec.api_key), None):
            yield Cause.gateway_open(
                f"The gateway is open: the api_key under the worker {keyed.url} is sent to that "
                "worker, and is not asked of clients."
            )
        if any(source.api_key for source in config.discovery):
            yield Cause.gateway_open(
                "The gateway is open: the api_key under [[discovery]] is sent to the workers that "
                "it finds, and is not asked of clients."
            )
    elif not config.admin_token:
        yield Cause.admin_open(
            "Clients need a key, but anyone on this host can change the workers through the "
            "admin port."
        )
    for name, secret in _secrets(config):
        if secret and _UNEXPANDED.fullmatch(secret):
            detail = f"{name} looks like a variable's name, but that very text is the secret."
            yield Cause.secret_unexpanded(detail)


def _local(hosts: Sequence[str]) -> bool:
    return all(map(is_loopback, hosts))


def _secrets(config: Config) -> Iterator[tuple[str, str | None]]:
    yield "api_key", config.api_key
    yield "admin_token", config.admin_token
    yield "admin_read_token", config.admin_read_token
    yield "indexer_token", config.indexer_token
    yield "cluster.password", config.cluster.password if config.cluster else None
    for i, client in enumerate(config.client_keys):
        yield f"client_keys[{i}].key", client.key
    for i, source in enumerate(config.discovery):
        for name in secrets_of(worker_settings(source)):
            yield f"discovery[{i}].{name}", getattr(source, name)
    for spec in config.workers:
        for name in secrets_of(spec):
            yield f"{name} of the worker {spec.url}", getattr(spec, name)
