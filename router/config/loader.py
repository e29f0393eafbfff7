"""Builds the daemon's `Config`: the file, the flags over it, the references, then the rules."""

import argparse
import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from actors.selector import check_policies, policy_settings_types
from actors.selector.pending import DEFAULT_CLASS
from messages.config import (
    CONFIG_VERSION,
    ClusterSettings,
    Config,
    DiscoverySettings,
    ModelSettings,
    WorkerSpec,
)
from messages.tallies import REST
from router.config import access
from router.config.convert import ConfigError, convert, convert_values, respelled, subkey
from router.config.discovery import checked_discovery
from router.config.flags import add_flags, given_flags, shorten_help, without_no_limit
from router.config.isolation import check_isolation
from router.config.references import expand
from router.config.schema import Setting, item_shape, settings_of
from router.config.store import store_address
from router.config.text import read_text
from router.config.workers import HTTP, checked_new_worker, worker_url
from router.grpc.replies import OFF
from router.grpc.replies.formats import REASONING_FORMATS, TOOL_FORMATS

_LISTING_FLAGS = {"prefill", "decode", "model_alias"}
_OTHER_FLAGS = {"config", "help", "help_all", *_LISTING_FLAGS}
_BARE_MODEL_HEADER = re.compile(
    r"""\s*\[models\.([^"'\]]*[/:@ ][^"'\]]*?)(\.policy_settings|\.shared_cache|\.shares)?]"""
)


def policy_settings() -> dict[str, Setting]:
    """Every key of `[policy_settings]`. Of policies that share a key, the first describes it."""
    settings: dict[str, Setting] = {}
    for struct in policy_settings_types().values():
        for name, setting in settings_of(struct).items():
            settings.setdefault(name, setting)
    return settings


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", metavar="FILE", type=Path, help="A TOML file; flags override it."
    )
    parser.add_argument(
        "--prefill",
        nargs="+",
        action="append",
        default=[],
        metavar=("URL", "BOOTSTRAP_PORT"),
        help="A prefill worker, with its bootstrap port if it has one. Repeatable.",
    )
    parser.add_argument(
        "--decode", action="append", default=[], metavar="URL", help="A decode worker. Repeatable."
    )
    parser.add_argument(
        "--model-alias",
        action="append",
        default=[],
        metavar="ALIAS=MODEL",
        help="A further name for a model. Repeatable.",
    )
    add_flags(parser, "settings", _config_flags())
    add_flags(parser, "cluster", _cluster_flags())
    add_flags(parser, "policy settings", _policy_flags())
    shorten_help(parser, _LISTING_FLAGS.union(flag_settings()))


def flag_settings() -> dict[str, Setting]:
    return _config_flags() | _cluster_flags() | _policy_flags()


def check_flag(flag: str, values: Sequence[str]) -> None:
    """What can be told of one flag alone, without following a reference. Raises `ConfigError`."""
    name, settings = flag.removeprefix("--").replace("-", "_"), flag_settings()
    if name in settings and values and not any("${" in value for value in values):
        value = list(values) if item_shape(settings[name].shape) else values[0]
        convert_values(without_no_limit({name: value}), settings, "")
        for url in values if name == "worker_urls" else ():
            worker_url(url, name)


def load_config(
    arguments: argparse.Namespace, environment: Mapping[str, str] = os.environ, again: bool = False
) -> Config:
    """Reads the files afresh on each call: `again`, for a running router. Raises `ConfigError`."""
    data = read_toml(arguments.config) if arguments.config else {}
    if again and arguments.config and not data:
        # A file caught while it is being rewritten would remove every worker and key.
        raise ConfigError(
            str(arguments.config), "is empty; if that is meant, write version = 1 in it"
        )
    _refuse_misplaced_keys(data)
    data |= given_flags(arguments, _config_flags())
    if isinstance(table := data.setdefault("policy_settings", {}), dict):
        table |= given_flags(arguments, _policy_flags())
    for name, value in given_flags(arguments, _cluster_flags()).items():
        if isinstance(table := data.setdefault("cluster", {}), dict):
            table[name.removeprefix("cluster_")] = value
    if isinstance(table := data.setdefault("aliases", {}), dict):
        table |= dict(map(_alias, arguments.model_alias))
    config = convert(without_no_limit(expand(data, environment)), Config)

    legs = [("--prefill", _prefill(words)) for words in arguments.prefill]
    legs += [("--decode", {"url": url, "role": "decode"}) for url in arguments.decode]
    flagged = [
        (flag, convert(expand(leg, environment, flag), WorkerSpec, flag)) for flag, leg in legs
    ]
    return checked_config(config, *flagged)


def checked_config(config: Config, *more_workers: tuple[str, WorkerSpec]) -> Config:
    """Apply the rules that span fields, and gather every worker in `workers`. Idempotent."""
    listed = [(f"workers[{i}]", spec) for i, spec in enumerate(config.workers)]
    for i, url in enumerate(config.worker_urls):
        key = f"worker_urls[{i}]"
        listed.append((key, WorkerSpec(url=worker_url(url, key))))
    workers: dict[str, WorkerSpec] = {}
    for key, spec in (*listed, *more_workers):
        spec = checked_new_worker(spec, key)
        if spec.url in workers:
            raise ConfigError(key, f"the worker {spec.url} is listed twice")
        workers[spec.url] = spec

    config = replace(
        config,
        workers=tuple(workers.values()),
        worker_urls=(),
        discovery=checked_discovery(config.discovery),
        indexer_url=config.indexer_url and _indexer_url(config.indexer_url),
        policy_settings=_checked_policy_table(config, ""),
        **_policy_names(config),
        models={
            name: _checked_model(model, subkey("models", name))
            for name, model in config.models.items()
        },
    )
    _check_combinations(config)
    _check_aliases(config)
    check_isolation(config)
    try:
        check_policies(config)
    except ValueError as error:
        raise ConfigError("", str(error)) from None
    return config


def _config_flags() -> dict[str, Setting]:
    return {name: setting for name, setting in settings_of(Config).items() if name != "version"}


def _cluster_flags() -> dict[str, Setting]:
    flags = {}
    for name, setting in settings_of(ClusterSettings).items():
        default = None if setting.required else setting.default  # the file may give it
        flags[f"cluster_{name}"] = setting._replace(name=f"cluster_{name}", default=default)
    return flags


def _policy_flags() -> dict[str, Setting]:
    """A plugin's setting whose name is taken can be set in the file only."""
    taken = settings_of(Config).keys() | _cluster_flags().keys() | _OTHER_FLAGS
    return {name: setting for name, setting in policy_settings().items() if name not in taken}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        data = _parse(read_text(path))
    except OSError as error:
        raise ConfigError(str(path), f"cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(str(path), f"is not valid TOML: {error}") from None
    if isinstance(version := data.get("version"), int) and version > CONFIG_VERSION:
        raise ConfigError(
            "version", f"{version} needs a newer warmroute; this reads {CONFIG_VERSION}"
        )
    return data


def _parse(document: str) -> dict[str, Any]:
    try:
        return tomllib.loads(document)
    except tomllib.TOMLDecodeError as error:
        # Pasted text brings no-break spaces and curly quotes, which look right in an editor.
        if place := re.search(r"line (\d+), column (\d+)", str(error)):
            line = document.split("\n")[int(place[1]) - 1]
            if not (character := line[int(place[2]) - 1 :][:1]).isascii():
                name = unicodedata.name(character, "a stray character").lower()
                raise ValueError(f"{error}: retype the {name} there in ASCII") from None
            if header := _BARE_MODEL_HEADER.match(line):
                raise ValueError(f"{error}: {_quoting_hint(header[1])}") from None
            if re.match(r"\s*\[\[workers]]", line) and "namespace" in str(error):
                raise ValueError(f"{error}: add this worker to `workers = [...]` above") from None
        raise


def _quoting_hint(model: str) -> str:
    return f"put the model's name in quotes, as in [models.{json.dumps(model)}]"


def _refuse_split_model_names(models: dict[str, Any]) -> None:
    """TOML reads [models.llama-3.1] as a table "1" inside the model "llama-3"."""
    known = settings_of(ModelSettings)
    for name, table in models.items():
        parts = [name]
        while isinstance(table, dict) and (
            inner := [k for k, v in table.items() if isinstance(v, dict) and k not in known]
        ):
            # A misspelt table of settings is no part of a name.
            if get_close_matches(inner[0], known, cutoff=0.8):
                break
            parts.append(inner[0])
            table = table[inner[0]]
        if len(parts) > 1:
            raise ConfigError(subkey("models", name), _quoting_hint(".".join(parts)))


def _refuse_split_aliases(aliases: dict[str, Any]) -> None:
    """Likewise, gpt-4.1 = "..." is a table "gpt-4"."""
    for name, model in aliases.items():
        if isinstance(model, dict):
            raise ConfigError(subkey("aliases", name), 'put a name with a dot in quotes: "gpt-4.1"')


def _refuse_misplaced_keys(data: dict[str, Any]) -> None:
    """In TOML a key belongs to the table above it, which catches people out."""
    top_level = settings_of(Config)
    for name in data.keys() & policy_settings().keys() - top_level.keys():
        raise ConfigError(name, "belongs in the [policy_settings] table")
    tables = [("policy_settings", data.get("policy_settings"), policy_settings())]
    tables.append(("cluster", data.get("cluster"), settings_of(ClusterSettings)))
    if isinstance(aliases := data.get("aliases"), dict):
        _refuse_split_aliases(aliases)
        tables.append(("aliases", aliases, {}))
    for name, struct in (("workers", WorkerSpec), ("discovery", DiscoverySettings)):
        if isinstance(listed := data.get(name), list):
            tables += [(f"{name}[{i}]", each, settings_of(struct)) for i, each in enumerate(listed)]
    if isinstance(models := data.get("models"), dict):
        _refuse_split_model_names(models)
        tables += [(subkey("models", n), m, settings_of(ModelSettings)) for n, m in models.items()]
    for key, table, known in tables:
        for name in table if isinstance(table, dict) else ():
            if name in top_level and name not in known:
                raise ConfigError(subkey(key, name), "belongs above the file's first [table]")


def _prefill(words: list[str]) -> dict[str, Any]:
    if len(words) > 2:
        raise ConfigError("--prefill", "takes one URL and its bootstrap port; repeat the flag")
    port = words[1] if len(words) == 2 and words[1].lower() != "none" else None
    return {"url": words[0], "role": "prefill", "bootstrap_port": port}


def _alias(text: str) -> tuple[str, str]:
    alias, _, model = (part.strip() for part in text.partition("="))
    if not (alias and model):
        raise ConfigError("--model-alias", f"takes ALIAS=MODEL, not {text!r}")
    return alias, model


def _check_aliases(config: Config) -> None:
    for alias, model in config.aliases.items():
        if model in config.aliases:
            raise ConfigError(subkey("aliases", alias), f"{model!r} is an alias too; name a model")
        if alias in config.models:
            raise ConfigError(
                subkey("models", alias), f"is an alias; put its settings under {model!r}"
            )


def _checked_model(model: ModelSettings, key: str) -> ModelSettings:
    if (total := sum(model.shares.values())) > 1 + 1e-9:
        raise ConfigError(f"{key}.shares", f"add up to {total:g}, which is more than 1")
    if REST in model.shares:
        raise ConfigError(f"{key}.shares", f"leave out {REST!r}: the rest get what is left")
    if store := model.shared_cache:
        store = replace(store, url=worker_url(store.url, f"{key}.shared_cache.url", HTTP))
    for name, parsers in (("tool_parser", TOOL_FORMATS), ("reasoning_parser", REASONING_FORMATS)):
        if getattr(model, name) not in (None, OFF, *parsers):
            raise ConfigError(f"{key}.{name}", f"must be one of: {', '.join([*parsers, OFF])}")
    table = _checked_policy_table(model, key)
    return replace(model, policy_settings=table, shared_cache=store, **_policy_names(model))


def _policy_names(owner: Config | ModelSettings) -> dict[str, str]:
    return {
        setting: respelled(name, policy_settings_types())
        for setting in ("policy", "prefill_policy", "decode_policy")
        if (name := getattr(owner, setting))
    }


def _checked_policy_table(owner: Config | ModelSettings, key: str) -> dict[str, Any]:
    return convert_values(owner.policy_settings, policy_settings(), subkey(key, "policy_settings"))


def _indexer_url(text: str) -> str:
    if not text.lower().startswith(("http://", "https://")):
        raise ConfigError("indexer_url", "must start with http:// or https://")
    if "@" in text:
        raise ConfigError("indexer_url", "must not hold credentials; use indexer_token")
    return worker_url(text, "indexer_url", HTTP)


def _check_combinations(config: Config) -> None:
    access.check_access(config, [config.host], [config.admin_host])
    access.check_secrets(config)
    if config.admin_read_token and config.admin_token in (None, config.admin_read_token):
        raise ConfigError("admin_read_token", "needs an admin_token that differs from it")
    if config.port == config.admin_port != 0 and config.host == config.admin_host:
        raise ConfigError("admin_port", f"must differ from port ({config.port})")
    if config.cluster:
        store_address(config.cluster)
    elif config.reuse_port:
        raise ConfigError("reuse_port", "needs [cluster] url, or each process would route alone")
    if config.record_trace and config.record_trace == config.access_log:
        raise ConfigError("record_trace", "must differ from access_log")
    if config.tls_key_path and not config.tls_cert_path:
        raise ConfigError("tls_key_path", "needs tls_cert_path")
    if config.tls_cert_path and not config.tls_key_path:
        raise ConfigError("tls_cert_path", "needs tls_key_path")
    if config.retry_initial_backoff_ms > config.retry_max_backoff_ms:
        raise ConfigError("retry_initial_backoff_ms", "must not exceed retry_max_backoff_ms")
    names, keys = set(), {config.api_key}
    for i, client in enumerate(config.client_keys):
        if client.name in names:
            raise ConfigError(f"client_keys[{i}].name", f"{client.name!r} is used twice")
        if keys.intersection(client.secrets):
            raise ConfigError(f"client_keys[{i}].key", "repeats api_key or an earlier key")
        if client.burst and not client.requests_per_second:
            raise ConfigError(f"client_keys[{i}].burst", "needs requests_per_second")
        if client.queue_class not in (None, DEFAULT_CLASS, *config.queue_classes):
            problem = f"there is no [{subkey('queue_classes', str(client.queue_class))}]"
            raise ConfigError(f"client_keys[{i}].queue_class", problem)
        names.add(client.name)
        keys.update(client.secrets)
