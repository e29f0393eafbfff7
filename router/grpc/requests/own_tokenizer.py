"""The tokenizer that the router keeps for a gRPC worker, asked as an HTTP worker's would be."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from messages.fleet import ANONYMOUS
from router.apis.body import Table
from router.engines import engine_for
from router.engines.client import Declined
from router.process.threads import in_thread

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer


class OwnTokenizer(NamedTuple):
    """Implements the gateway's `WorkerTokenizer`."""

    local: "LocalTokenizer"
    framework: str

    async def tokens(self, request: Table) -> list[int]:
        try:
            return await in_thread(self._tokens, request, abandon_on_cancel=True)
        except Exception as error:  # a template can raise anything
            raise Declined(type(error).__name__) from None

    async def text(self, tokens: list[int]) -> str:
        return str(self.local.tokenizer.decode(tokens, skip_special_tokens=False))

    def _tokens(self, request: Table) -> list[int]:
        text, special = request.get("prompt"), bool(request.get("add_special_tokens"))
        if "messages" in request:
            # Not every engine's format can show a finished turn, but a template can.
            is_finished = request.get("add_generation_prompt") is False
            framework = ANONYMOUS if is_finished else self.framework
            traits = self.local.template_for(request).traits
            chat = engine_for(framework).chat_format.restate("chat", request, traits)
            text = self.local.render(chat, framework)
        ids: list[int] = np.frombuffer(self.local.encode(str(text), special), "<u4").tolist()
        return ids
