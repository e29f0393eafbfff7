"""OpenAI's chat and completions, with its embeddings and audio."""

import re
from collections.abc import Iterator

from router.apis.api import Api, Endpoint


class Chat(Api):
    finish = re.compile(rb'"finish_reason": ?["{]|"(?:transcript\.text|speech\.audio)\.done"')

    def endpoints(self) -> Iterator[Endpoint]:
        for path, turns in (("/v1/chat/completions", "messages"), ("/v1/completions", None)):
            yield Endpoint(
                path,
                self,
                turns_field=turns,
                generates=True,
                takes_sampling_defaults=True,
                hands_over=True,
                usage_on_request=True,
            )
        yield Endpoint("/v1/embeddings", self)
        yield Endpoint("/v1/audio/speech", self)
        yield Endpoint("/v1/audio/transcriptions", self, body="form")
        yield Endpoint("/v1/audio/translations", self, body="form")
