"""Joins a second worker's output to a stream that another began, in that stream's own API.

The second worker always answers a chat or a completion, since only those can take a prefill.
"""

from router.apis.splices.chat import ChatSplice, CompletionSplice
from router.apis.splices.messages import MessagesSplice
from router.apis.splices.responses import ResponsesSplice
from router.apis.splices.splice import Splice

SPLICES: dict[str, type[Splice]] = {
    "/v1/chat/completions": ChatSplice,
    "/v1/completions": CompletionSplice,
    "/v1/messages": MessagesSplice,
    "/v1/responses": ResponsesSplice,
}
