"""vLLM's legs run in turn, and meet through `kv_transfer_params`, over NIXL or Mooncake."""

import secrets

import msgspec
from msgspec import UNSET, Raw, Struct

from router.engines.chat_format import Json
from router.engines.handoff import Handoff
from router.http.client import HttpClient, HttpError


class _Prefilled(Struct):
    kv_transfer_params: Raw = Raw(b"null")


class _MooncakeRank(Struct):
    engine_id: str


class VllmHandoff(Handoff):
    _mooncake: Json | None = None

    async def prefill_fields(self, client: HttpClient, timeout: float) -> Json:
        offer: Json = {"do_remote_decode": True, "do_remote_prefill": False}
        if self.prefill.worker.spec.kv_connector == "mooncake":
            self._mooncake = await self._ask_mooncake(client, timeout)
            offer["transfer_id"] = self._mooncake["transfer_id"]
        return {"kv_transfer_params": offer}

    def decode_fields(self, prefilled: bytes) -> Json:
        return {"kv_transfer_params": self._mooncake or _nixl_params(prefilled)}

    async def _ask_mooncake(self, client: HttpClient, timeout: float) -> Json:
        host = f"[{self.host}]" if ":" in self.host else self.host
        address, rank = f"http://{host}:{self.port}", self.prefill.rank
        try:
            # Asked every time, since an engine that restarts has a new id.
            reply = await client.fetch("GET", f"{address}/query", timeout=timeout)
            engine = msgspec.json.decode(reply.body, type=dict[int, _MooncakeRank])[rank]
        except HttpError as error:
            raise type(error)(f"its bootstrap server {address} gave no answer: {error}") from None
        except (ValueError, KeyError, RecursionError):
            raise HttpError(f"{address}/query names no engine for rank {rank}") from None
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": f"xfer-{secrets.token_hex(16)}",
            "remote_engine_id": engine.engine_id,
            "remote_bootstrap_addr": address,
        }


def _nixl_params(reply: bytes) -> object:
    """Without them, the decode worker computes the prompt itself."""
    try:
        params = msgspec.json.decode(reply, type=_Prefilled).kv_transfer_params
    except (ValueError, RecursionError):
        return UNSET
    return params if memoryview(params)[0] == ord("{") else UNSET
