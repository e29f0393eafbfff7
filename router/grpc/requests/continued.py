"""An answer whose beginning is in the prompt."""

from msgspec.structs import replace

from router.apis.body import Table
from router.engines.chat_format import texts_of
from router.grpc.replies.parser import AnswerReading, Parser
from router.grpc.requests.carried import NotCarried
from router.process.threads import checkpoint

_STRIDE = 256  # characters
_MOST_READ_AGAIN = 2**16  # characters, over all of a request's choices


def continued_text(body: Table) -> str:
    if (
        not body.get("continue_final_message")
        or (final := body["messages"][-1]).get("role") != "assistant"
    ):
        return ""
    return "\n".join(texts_of(final.get("content")))


def after_written(reading: AnswerReading, written: str, choices: int = 1) -> AnswerReading:
    """For a prompt that has `written` after the point where `reading` starts. It blocks.

    Each choice's parser reads again only what follows the last plain stretch.
    """
    written = reading.written + written
    parser, start, settled = Parser(replace(reading, written="")), reading.start, 0
    for at in range(0, len(written), _STRIDE):
        checkpoint()
        parser.feed(written[at : at + _STRIDE])
        if state := parser.settled_in:
            start, settled = state, at + _STRIDE
    if len(written) - settled > (most := _MOST_READ_AGAIN // choices):
        raise NotCarried(
            f"a continued message that ends in over {most} characters of calls or JSON"
        )
    return replace(reading, start=start, written=written[settled:])
