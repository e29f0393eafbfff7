"""A model's own tokenizer and chat template. Everything here blocks, and runs in a thread."""

import json
import secrets
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from xxhash import xxh3_128_digest

from actors.blockkeys import pack_tokens
from messages.fleet import ANONYMOUS
from router.engines.chat_format import Json
from router.process.threads import checkpoint
from router.prompts.exact.markers import choose_marker, cut
from router.prompts.exact.template import ChatTemplate
from router.prompts.turn_cache import Memo

_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]
_SAMPLE_CHAT = {"messages": [{"role": r, "content": "a"} for r in ("user", "assistant") * 3]}


class LocalTokenizer:
    def __init__(self, name: str, chat_template: str | None = None) -> None:
        """`name` is a folder or a hub name; `chat_template` is a file that replaces its own."""
        self._folder = folder = _folder(name)
        self._template_files = [Path(chat_template).expanduser()] if chat_template else []
        self._read_as = self._stamps()
        if not (folder / "tokenizer.json").is_file():
            raise FileNotFoundError(f"{name} has no tokenizer.json")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        settings = _json(folder / "special_tokens_map.json") | _json(
            folder / "tokenizer_config.json"
        )
        sources = (
            {"default": _text(self._template_files[0])}
            if chat_template
            else _template_sources(folder, settings)
        )
        special_tokens = _special_tokens(settings)
        self._templates: dict[str, ChatTemplate] = {
            use: ChatTemplate(sources[use], special_tokens)
            for use in ("default", "tool_use")
            if use in sources
        }
        self._sample_chat = self._sample()
        self._marker = choose_marker(self.tokenizer.added_tokens.values(), self._sample_chat)
        self._seed = secrets.randbits(64)  # keeps its pieces apart from other tokenizers'

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    @property
    def has_own_template(self) -> bool:
        """One that came with the tokenizer, and that the operator did not choose."""
        return self.has_template and not self._template_files

    def check_can_replace(self, old: "LocalTokenizer | None") -> None:
        """A template may compile and still be of no use, as an emptied file is."""
        if old and old._sample_chat and self.has_template and not self._sample_chat:
            raise ValueError("its chat template makes nothing of a plain chat")

    def is_outdated(self) -> bool:
        """Whether its files have changed since they were read."""
        try:
            return self._stamps() != self._read_as
        except OSError:
            return True

    def encode(self, text: str, add_special_tokens: bool) -> bytes:
        checkpoint()
        encoding = self.tokenizer.encode(
            text, add_special_tokens=add_special_tokens, padding=None, truncation=None
        )
        return pack_tokens(encoding.ids)

    def template_for(self, request: Json) -> ChatTemplate:
        use = "tool_use" if request.get("tools") and "tool_use" in self._templates else "default"
        return self._templates[use]

    def render(self, chat: Json, framework: str) -> str:
        return "".join(self.template_for(chat).render(chat, framework))

    def encode_chat(
        self, template: ChatTemplate, chat: Json, framework: str, memo: Memo, root: int
    ) -> list[bytes]:
        """Its tokens, in pieces. `root` keeps salts apart, so that timing tells nothing of them."""
        text, appended = template.render(chat, framework)
        if chat.get("add_special_tokens"):
            pieces = [self.encode(text, add_special_tokens=True)]
        else:
            seed = self._seed ^ root
            pieces = [
                memo.get(xxh3_128_digest(piece.encode(), seed), self.encode, piece, False)
                for piece in cut(text, self._marker)
            ]
        return [*pieces, self.encode(appended, add_special_tokens=False)] if appended else pieces

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        files = [file for pattern in _FILES for file in self._folder.glob(pattern)]
        stats = {file: file.stat() for file in files + self._template_files}
        return {file: (stat.st_ctime_ns, stat.st_size) for file, stat in stats.items()}

    def _sample(self) -> str:
        try:
            return self.render(_SAMPLE_CHAT, ANONYMOUS) if self.has_template else ""
        except Exception:  # a template can raise anything
            return ""  # its chats are then tokenized whole


def _folder(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file() and path.name == "tokenizer.json":
        return path.parent
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"{name} is not a folder")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=_FILES))


def _template_sources(folder: Path, settings: Json) -> dict[str, str]:
    listed = settings.get("chat_template") or _json(folder / "chat_template.json").get(
        "chat_template", []
    )
    if isinstance(listed, str):
        sources = {"default": listed}
    else:
        sources = {entry["name"]: entry["template"] for entry in listed}
    for use, file in (
        ("default", folder / "chat_template.jinja"),
        ("tool_use", folder / "additional_chat_templates" / "tool_use.jinja"),
    ):
        if file.is_file():
            sources[use] = _text(file)
    return sources


def _special_tokens(settings: Json) -> dict[str, str]:
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    return {key: value for key, value in tokens.items() if isinstance(value, str)}


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8")


def _json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}
