"""The bridge's settings, and the checks that span several of them."""

import os
import ssl
from typing import Annotated

from msgspec import Meta

from actors.runtime.tls import server_context
from actors.subscriber.normaliser import MAX_BLOCKS
from messages.config import Count, Name, Port, Ranks, Secret, Settings, about
from router.config.references import refuse_unexpanded
from router.process.listeners import is_loopback

TOKEN_VARIABLE = "WARMROUTE_BRIDGE_TOKEN"


class BridgeSettings(Settings, frozen=True, kw_only=True):
    source: Annotated[Name, about("The engine's ZeroMQ publisher: tcp://HOST:PORT or ipc://PATH.")]
    replay: Annotated[Name | None, about("The engine's replay socket, if it has one.")] = None
    ranks: Annotated[Ranks, about("Data-parallel ranks; rank r adds r to both ports.")] = 1
    host: Annotated[Name, about("The address to listen on.")] = "127.0.0.1"
    port: Annotated[Port, about("The port to listen on.")] = 5600
    token: Annotated[
        Secret | None, about(f"A bearer token that routers must present; else ${TOKEN_VARIABLE}.")
    ] = None
    tls_cert_path: Annotated[Name | None, about("Serve over TLS.")] = None
    tls_key_path: Annotated[Name | None, about("The certificate's key.")] = None
    shared_key_path: Annotated[Name | None, about("The routers' file of that name.")] = None
    heartbeat_secs: Annotated[
        Annotated[float, Meta(gt=0, le=300)], about("The longest silence towards a router.")
    ] = 50
    max_blocks: Annotated[Count, about("Blocks mirrored for each rank and tier.")] = MAX_BLOCKS
    max_subscribers: Annotated[Count, about("Routers served at once.")] = 64


def required_token(settings: BridgeSettings) -> str | None:
    token = (settings.token or os.environ.get(TOKEN_VARIABLE, "")).strip()
    refuse_unexpanded(token, "token")
    if not token.isprintable():
        raise ValueError("token: holds a control character, which no header can carry")
    if not token and not is_loopback(settings.host):
        raise ValueError(
            f"host: listening on {settings.host} needs a token; set --token or {TOKEN_VARIABLE}"
        )
    return token or None


def tls_context(settings: BridgeSettings) -> ssl.SSLContext | None:
    if not settings.tls_cert_path:
        if settings.tls_key_path:
            raise ValueError("tls_key_path: needs tls_cert_path")
        return None
    try:
        return server_context(settings.tls_cert_path, settings.tls_key_path)
    except OSError as error:
        raise ValueError(
            f"tls_cert_path: cannot load {settings.tls_cert_path} and its key: {error}"
        ) from None
