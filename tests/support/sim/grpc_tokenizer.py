"""The tokenizer that a simulated gRPC engine hands out: a token for each byte, and a few words."""

import json
from functools import cache
from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

from tokenizers import CompiledTokenizer, Tokenizer

from router.sim.tokenizer import OUTPUT_TEXT, OUTPUT_TOKEN, unpack

EOS_TOKEN = 256
VOCABULARY = 2**17
START_TOKEN = 130_049  # as Qwen's are, it is above the size that SGLang's servicer makes up

_SPECIAL = {"<|end|>": EOS_TOKEN, "<|start|>": START_TOKEN, "<tool_call>": 258, "</tool_call>": 259}
_WORDS = {OUTPUT_TEXT: unpack(OUTPUT_TOKEN)[0]}
_TEMPLATE = (
    "{% if tools %}<|start|>tools, each to be called in <tool_call>\n{{ tools | tojson }}<|end|>"
    "{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def _definition() -> str:
    # Byte-level BPE writes the bytes that are not printable as the characters from U+0100 on.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = (chr(256 + n) for n in range(256))
    letters = {chr(byte) if byte in printable else next(others): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = _SPECIAL | _WORDS
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": id, "content": text, "special": text in _SPECIAL, **off}
                for text, id in added.items()
            ],
            "pre_tokenizer": byte_level | {"use_regex": True},
            "decoder": byte_level | {"use_regex": True},
            "model": {"type": "BPE", "merges": [], "vocab": letters | added},
        }
    )


@cache
def tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_str(_definition()).compile()


def archive(template: str = _TEMPLATE) -> bytes:
    with ZipFile(buffer := BytesIO(), "w", ZIP_DEFLATED) as files:
        files.writestr("tokenizer.json", _definition())
        files.writestr("tokenizer_config.json", json.dumps({"eos_token": "<|end|>"}))
        files.writestr("chat_template.jinja", template)
    return buffer.getvalue()
