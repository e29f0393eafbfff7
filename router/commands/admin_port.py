"""How commands find a running router's admin port and its token, and call it."""

import argparse
import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from actors.runtime.snapshots import Published
from messages.admin import ErrorResponse
from messages.config import Config
from router.commands.terminal import printable
from router.config.certificates import load_certificate
from router.config.convert import ConfigError, convert
from router.config.loader import read_toml
from router.config.references import expand
from router.config.workers import HTTP, worker_url
from router.http.client import HttpClient, HttpError
from router.process.listeners import is_loopback, listener_url
from router.storage.admin_token import read_admin_token
from router.storage.state_folder import state_folder

T = TypeVar("T")

TOKEN_VARIABLE = "WARMROUTE_ADMIN_TOKEN"

_UNITS_STATE = "/var/lib/warmroute"
_ANSWER_SECS = 15.0
_MAX_BYTES = 256 * 2**20


def add_admin_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"The admin token is ${TOKEN_VARIABLE}, else the file's admin_token, else the one that "
        "a router on this host has made."
    )
    add = parser.add_argument
    add("--url", help="The admin port; else the file's, else http://127.0.0.1:30001.")
    add("--config", metavar="FILE", type=Path, help="The router's TOML file.")
    add("--ca-cert-path", metavar="PATH", help="Also trust this CA.")


class AdminCallFailed(OSError):
    def __init__(self, message: str, status: int | None, code: str | None) -> None:
        super().__init__(message)
        self.status, self.code = status, code  # None if it did not answer, or not as a router


class AdminPort:
    def __init__(self, arguments: argparse.Namespace) -> None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not token.isprintable():
            raise ConfigError(TOKEN_VARIABLE, "holds a control character")
        config = _admin_settings(arguments.config, has_token=bool(token))
        trusted = arguments.ca_cert_path or config.ca_cert_path or config.tls_cert_path
        self._config = config = replace(config, ca_cert_path=trusted)
        load_certificate(Config(ca_cert_path=trusted))
        self.url = worker_url(arguments.url, "url", HTTP) if arguments.url else _admin_url(config)
        self._given = token or config.admin_token
        self._tokens = [self._given] if self._given else _made_tokens(config, self.url)

    @property
    def made_token(self) -> str | None:
        """The one that the router made, once a call has been accepted with it."""
        return None if self._given else next(iter(self._tokens), None)

    async def call(self, method: str, path: str, kind: type[T], body: object = None) -> T:
        """Raises `AdminCallFailed`."""
        url, tokens, status, code = self.url + path, self._tokens, None, None
        headers = {"connection": "close"}
        if tokens:
            headers["authorization"] = f"Bearer {tokens[0]}"
        data = b"" if body is None else msgspec.json.encode(body)
        try:
            reply = await HttpClient(Published(self._config)).fetch(
                method, url, headers=headers, body=data, timeout=_ANSWER_SECS, max_bytes=_MAX_BYTES
            )
            if (status := reply.status) == 200:
                return msgspec.json.decode(reply.body, type=kind)
            if status == 401 and len(tokens) > 1:
                del tokens[0]
                return await self.call(method, path, kind, body)
            error = msgspec.json.decode(reply.body, type=ErrorResponse).error
            problem, code = error.message, error.code
            if status == 401:
                problem = f"set {TOKEN_VARIABLE} to the admin token, or give --config"
                problem += "; if the router made the token, its log says where that is"
            problem = f"answered {status}: {problem}"
        except HttpError as failure:
            problem = str(failure)
        except (ValueError, RecursionError):
            problem = f"answered {status}, but not as warmroute's admin port does"
        raise AdminCallFailed(printable(f"{url}: {problem[:500]}"), status, code)


def _admin_settings(path: Path | None, has_token: bool) -> Config:
    """Only these: the rest may need the service's secrets, or be what a reload has just refused."""
    names = {"admin_host", "admin_port", "tls_cert_path", "ca_cert_path"}
    if not has_token:
        names.add("admin_token")
    data = read_toml(path) if path else {}
    settings = expand({name: data[name] for name in names & data.keys()}, os.environ)
    with suppress(ConfigError):  # it may name a variable that only the service has
        settings["state_dir"] = expand(data.get("state_dir"), os.environ)
    return convert(settings, Config)


def _made_tokens(config: Config, url: str) -> list[str]:
    """Those that a router on that port may have made, whether a shell or a unit started it."""
    parts = urlsplit(url)
    if not (parts.hostname and parts.port and is_loopback(parts.hostname)):
        return []
    usual = Config(admin_host=parts.hostname, admin_port=parts.port)
    folders = [state_folder(usual), Path(f"{_UNITS_STATE}-{parts.port}")]
    if parts.port == config.admin_port:  # any other port may be another user's program
        folders = [state_folder(config), *folders, Path(_UNITS_STATE)]
    tokens = (read_admin_token(folder) for folder in folders if folder)
    return list(dict.fromkeys(filter(None, tokens)))


def _admin_url(config: Config) -> str:
    return listener_url(config.admin_host, config.admin_port, encrypted=bool(config.tls_cert_path))
