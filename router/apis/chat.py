"""OpenAI's chat and completions, with its embeddings, audio and images."""

import re
from collections.abc import Iterator
from functools import partial

from router.apis.api import Api, Endpoint


class Chat(Api):
    finish = re.compile(
        rb'"finish_reason": ?["{]|"(?:transcript\.text|speech\.audio)\.done"|"image_\w+\.completed"'
    )

    def endpoints(self) -> Iterator[Endpoint]:
        generating = partial(
            Endpoint,
            api=self,
            generates=True,
            takes_sampling_defaults=True,
            hands_over=True,
            usage_on_request=True,
        )
        yield generating(
            "/v1/chat/completions",
            aliases=("/chat/completions",),
            turns_field="messages",
            output_limits=("max_tokens", "max_completion_tokens"),
        )
        yield generating("/v1/completions")
        yield Endpoint("/v1/embeddings", self)
        yield Endpoint("/v1/audio/speech", self, ("/audio/speech",))
        yield Endpoint("/v1/audio/transcriptions", self, ("/audio/transcriptions",), body="form")
        yield Endpoint("/v1/images/generations", self)
        for path in ("/v1/audio/translations", "/v1/images/edits", "/v1/images/variations"):
            yield Endpoint(path, self, body="form")
