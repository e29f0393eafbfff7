"""A stand-in tokenizer: four bytes of text are one token. Tokens are packed uint32."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from actors.blockkeys import TOKEN_BYTES

OUTPUT_TEXT = " sim"  # every generated token

_SCRAMBLE = np.uint32(2654435761)
_VOCABULARY_BITS = 17


def encode(text: str) -> bytes:
    return _fold(_padded(text))


def encode_chat(messages: Iterable[dict[str, Any]], tools: Any = None) -> bytes:
    """Each piece starts on a token boundary, so a reply sent back is the tokens generated."""
    pieces = ["<|tools|>", _as_text(tools)] if tools else []
    for message in messages:
        pieces += [f"<|{message.get('role', 'user')}|>", _as_text(message.get("content"))]
        pieces += [_as_text(message.get("tool_calls")), "<|end|>"]
    return _fold(b"".join(map(_padded, [*pieces, "<|assistant|>"])))


def unpack(tokens: bytes) -> list[int]:
    token_ids: list[int] = np.frombuffer(tokens, "<u4").tolist()
    return token_ids


def _as_text(content: Any) -> str:
    match content:
        case None:
            return ""
        case str(text) | {"text": str(text)}:
            return text
        case list():
            return "\n".join(map(_as_text, content))
    return msgspec.json.encode(content).decode()


def _padded(text: str) -> bytes:
    data = text.encode("utf-8", "replace")
    return data + bytes(-len(data) % TOKEN_BYTES)


def _fold(data: bytes) -> bytes:
    words = np.frombuffer(data, "<u4")
    return bytes(((words * _SCRAMBLE) >> (32 - _VOCABULARY_BITS)).astype("<u4").data)


OUTPUT_TOKEN = encode(OUTPUT_TEXT)
