"""How the workers of a pair are told to pass a prompt's KV from one to the other."""

from collections.abc import Callable
from urllib.parse import urlsplit

from messages.routing import Booking
from router.engines.chat_format import Json
from router.engines.client import as_table
from router.http.client import HttpClient

Amend = Callable[[bytes], bytes]  # edits whole events, or a whole body

_DEFAULT_BOOTSTRAP_PORT = 8998
_CONNECTING_FIELDS = (
    *("kv_transfer_params", "ec_transfer_params"),  # vLLM's
    *("kv_hints", "bootstrap_host", "encoder_urls", "encoder_handoff", "http_worker_ipc"),
    "kv_cache_report_mode",  # has vLLM announce blocks that it lacks, which misroutes everyone
)


class Handoff:
    """One is made for each attempt. The fields that it gives go at the top of a body."""

    side_by_side = False  # both legs start at once; otherwise the prefill leg ends first
    takes_several = False  # of prompts, or of answers to one prompt

    def __init__(self, prefill: Booking, batch: int) -> None:
        self.prefill, self.batch = prefill, batch
        self.host = urlsplit(prefill.worker.url).hostname or ""
        self.port = prefill.worker.facts.bootstrap_port or _DEFAULT_BOOTSTRAP_PORT

    async def prefill_fields(self, client: HttpClient, timeout: float) -> Json:
        """Raises `HttpError` if the prefill worker cannot take part."""
        raise NotImplementedError

    def decode_fields(self, prefilled: bytes) -> Json:
        """`prefilled` is the prefill worker's reply; empty if the legs run side by side."""
        raise NotImplementedError

    @staticmethod
    def merges(path: str, body: Json) -> bool:
        """Whether the client wants something that only the prefill worker's reply has."""
        return False

    def merger(self, prefilled: bytes, streamed: bool) -> Amend | None:
        """What adds that to the decode worker's response."""
        return None


def connecting_field(body: Json) -> str | None:
    """A field that would make some engine connect to a client's address, or spoil its feed."""
    tables = [body]
    if "sampling_params" in body or "vllm_xargs" in body:
        sampling = as_table(body.get("sampling_params"))
        tables += sampling, as_table(sampling.get("extra_args")), as_table(body.get("vllm_xargs"))
    for table in tables:
        for field in _CONNECTING_FIELDS:
            if table.get(field) is not None:
                return field
    return None
