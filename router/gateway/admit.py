"""Phase one: parse the body and find its model, or refuse the request."""

import re
from collections.abc import Container
from typing import Any

from messages.fleet import Fleet, ModelPools
from router.gateway.body import abridged, decoded
from router.gateway.endpoints import Endpoint
from router.http.wire import Headers, Rejection

MAX_JSON_DEPTH = 128

_FORM_MODEL = re.compile(
    rb'; name="?model"?\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{1,512})\r\n'
)


def parse_body(endpoint: Endpoint, headers: Headers, body: bytes) -> dict[str, Any]:
    """For routing only: long base64 strings are abridged."""
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise Rejection(415, "unsupported_encoding", "Send the request's body uncompressed.")
    if endpoint.body == "form":
        field = _FORM_MODEL.search(body)
        return {"model": field[1].decode(errors="replace")} if field else {}
    body = abridged(body)
    try:
        parsed = decoded(body)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Rejection(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise Rejection(400, "invalid_json", "The body must be a JSON object.")
    if _could_be_too_deep(body):
        _check_depth(parsed)
    return parsed


def _could_be_too_deep(body: bytes) -> bool:
    brackets = 0
    for bracket in b"{[":
        at = -1
        # `find` scans many times faster than `count`, and stops early.
        while brackets <= MAX_JSON_DEPTH and (at := body.find(bracket, at + 1)) >= 0:
            brackets += 1
    return brackets > MAX_JSON_DEPTH


def _check_depth(parsed: dict[str, Any]) -> None:
    level: list[Any] = [parsed]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> Rejection:
    return Rejection(400, "json_too_deep", f"The body nests over {MAX_JSON_DEPTH} levels deep.")


def find_model(
    parsed: dict[str, Any], fleet: Fleet, configured: Container[str] = ()
) -> tuple[ModelPools, str | None]:
    """The pools that serve a request, and the adapter that it names."""
    name, lora_path = parsed.get("model"), parsed.get("lora_path")
    adapter = lora_path if lora_path and isinstance(lora_path, str) else None
    if name is None or name == "":
        if adapter is not None and adapter in fleet.adapters:
            name = adapter
        elif len(fleet.models) > 1:
            raise Rejection(400, "model_required", "Several models are served: name one.")
        else:
            name = next(iter(fleet.models), "")
    elif not isinstance(name, str):
        raise Rejection(400, "invalid_model", "The field 'model' must be a string.")
    if name not in fleet.models and name in fleet.adapters:
        name, adapter = fleet.adapters[name]
    if pools := fleet.models.get(name):
        return pools, adapter
    if not fleet.models:
        raise Rejection(503, "no_available_workers", "No worker has reported a model yet.")
    if name in configured:
        raise Rejection(503, "no_available_workers", f"No worker serves {name!r} at present.")
    message = f"The model {name[:200]!r} is not served here; /v1/models lists those that are."
    if any(w.discovered is None and not w.facts.models for w in fleet.workers.values()):
        message += " Some workers have not reported their models yet."
    raise Rejection(404, "model_not_found", message)
