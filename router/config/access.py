"""Who can use the two ports, and the settings that would let in more than their author meant."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from actors.findings import Cause
from messages.config import Config
from messages.findings import Finding
from router.config.convert import ConfigError, subkey
from router.config.references import refuse_unexpanded
from router.config.schema import is_table, settings_of
from router.process.listeners import is_loopback

_IF_MEANT = "to open the gateway to everyone, write allow_anonymous = true"


def gateway_users(config: Config, hosts: Sequence[str]) -> str:
    if keys := len(config.keys):
        return f"clients with a key ({keys} key{'s' * (keys > 1)} set)"
    return f"anyone {'on this host' if is_local(hosts) else 'who can reach it'}, without a key"


def admin_users(config: Config) -> str:
    if config.admin_read_token:
        return "holders of admin_token, and to read, of admin_read_token"
    if config.admin_token:
        return "holders of admin_token"
    return "holders of the token that the router makes" if config.keys else "anyone on this host"


def is_open_unasked(config: Config) -> bool:
    return not (config.keys or config.allow_anonymous)


def check_access(
    config: Config, gateway_hosts: Sequence[str], admin_hosts: Sequence[str], had_keys: bool = False
) -> None:
    """`had_keys` tells of the configuration that this one replaces. Raises `ConfigError`."""
    for host in admin_hosts:
        if not config.admin_token and not is_loopback(host):
            reason = f"is required for an admin port beyond loopback ({host})"
            raise ConfigError("admin_token", reason)
    if config.keys and config.allow_anonymous:
        raise ConfigError("allow_anonymous", "cannot be true beside api_key or client_keys")
    if not is_open_unasked(config):
        return
    if had_keys:
        raise ConfigError("", f"this would remove the last key; {_IF_MEANT}")
    if not is_local(gateway_hosts) and (misplaced := next(_workers_keys(config), None)):
        reason = f"{misplaced}; set api_key above the file's first [table], or {_IF_MEANT}"
        raise ConfigError("", f"the gateway is open beyond loopback: {reason}")


def check_secrets(table: Struct, key: str = "") -> None:
    """Every secret setting in it, and in the tables below it."""
    for name, setting in settings_of(type(table)).items():
        value, place = getattr(table, name), subkey(key, name)
        if setting.shape.secret:
            refuse_unexpanded(value, place)
        elif isinstance(value, Struct):
            check_secrets(value, place)
        elif isinstance(value, tuple) and is_table(setting.shape):
            for i, each in enumerate(value):
                check_secrets(each, f"{place}[{i}]")


def risks(config: Config, hosts: Sequence[str]) -> Iterator[Finding]:
    """`hosts` are the gateway's addresses."""
    if is_open_unasked(config):
        if not is_local(hosts):
            yield Cause.gateway_open("The gateway listens beyond loopback, and asks for no key.")
        for misplaced in _workers_keys(config):
            yield Cause.gateway_open(f"The gateway is open: {misplaced}.")


def _workers_keys(config: Config) -> Iterator[str]:
    """In TOML, a key that is added at the end of the file belongs to the last table."""
    if keyed := next((spec for spec in reversed(config.workers) if spec.api_key), None):
        yield f"the api_key under the worker {keyed.url} is sent to it, and not asked of clients"
    if any(source.api_key for source in config.discovery):
        yield "the api_key under [[discovery]] is sent to its workers, and not asked of clients"


def is_local(hosts: Sequence[str]) -> bool:
    return all(map(is_loopback, hosts))
