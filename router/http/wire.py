"""What the server and the client share: heads, and errors in OpenAI's shape."""

from collections.abc import Mapping

import msgspec

Headers = dict[str, str]  # names in lower case; repeated fields are joined with commas
Body = bytes | tuple[bytes | memoryview, ...]  # in parts, so that a large one need not be copied

JSON = {"content-type": "application/json"}

_HOP_BY_HOP = frozenset(
    {
        "connection",
        "content-length",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)


class RefusalError(Exception):
    """An error of our own. Raised in a handler, it becomes the response."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] = {}
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = {**JSON, **headers}

    @property
    def kind(self) -> str:
        if self.status == 429:
            return "rate_limit_error"
        return "server_error" if self.status >= 500 else "invalid_request_error"

    @property
    def error(self) -> dict[str, str]:
        message = str(self).encode(errors="replace").decode()
        return {"message": message, "type": self.kind, "code": self.code}

    @property
    def body(self) -> bytes:
        return msgspec.json.encode({"error": self.error})


class WorkerError(RefusalError):
    """A worker's error, restated. Its words may quote the prompt, so they are never logged."""


def internal_error() -> RefusalError:
    message = "The request failed inside the server; its log has the cause."
    return RefusalError(500, "internal_error", message)


def add_header(headers: Headers, name: bytes, value: bytes) -> None:
    key, text = name.lower().decode("latin-1"), value.strip(b" \t").decode("latin-1")
    headers[key] = f"{headers[key]}, {text}" if key in headers else text


def end_to_end(headers: Headers, withheld_prefixes: tuple[str, ...] = ()) -> Headers:
    """The fields that a proxy may pass on: not those about one connection or its framing."""
    dropped = _HOP_BY_HOP
    if (named := headers.get("connection", "keep-alive")) != "keep-alive":
        dropped = dropped.union(name.strip() for name in named.lower().split(","))
    return {
        name: value
        for name, value in headers.items()
        if name not in dropped and not name.startswith(withheld_prefixes)
    }


def format_head(first_line: str, headers: Mapping[str, str], framing: str = "") -> bytes:
    """`framing` holds whole lines of our own making."""
    lines = "\r\n".join([first_line, *map(": ".join, headers.items())])
    if not lines.count("\n") == lines.count("\r") == len(headers):
        raise ValueError("a header holds a line break")
    return f"{lines}\r\n{framing}\r\n".encode("latin-1", "replace")
