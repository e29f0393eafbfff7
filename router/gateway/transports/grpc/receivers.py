"""Reads the messages of one call, which is one prompt's, into the request's reply."""

from typing import Any

from router.engines.grpc.sampling import Generation
from router.engines.grpc.service import DecodeError, Service
from router.gateway.transports.grpc.response import GrpcResponse
from router.grpc.wire import Status
from router.http.client import HttpError
from router.outputs.reply import Completions, Embeddings


class Receiver:
    """Implements `router.grpc.connection.Receiver`."""

    def __init__(self, response: GrpcResponse, service: Service, prompt: int) -> None:
        self.response = response
        self._service = service
        self._prompt = prompt

    def received(self, messages: list[bytes]) -> None:
        if messages:
            try:
                data = b"".join(map(self._read, messages))
            except DecodeError:
                raise HttpError("it sent a message that cannot be read") from None
            self.response.add(data, self._prompt)

    def ended(self, end: Status | HttpError) -> None:
        if isinstance(end, Status) and end.code:
            message = end.detail or f"The worker answered {end.code.name}."
            self.response.refuse(self._service.http_status(end), message)
        elif self.response.reply.wants_more(self._prompt):
            early = HttpError("the call ended before its answer")
            self.response.fail(end if isinstance(end, HttpError) else early)

    def _read(self, message: bytes) -> bytes:
        raise NotImplementedError


class EmbedReceiver(Receiver):
    def __init__(
        self, response: GrpcResponse, service: Service, reply: Embeddings, prompt: int
    ) -> None:
        super().__init__(response, service, prompt)
        self._reply = reply

    def _read(self, message: bytes) -> bytes:
        embedded = self._service.messages.EmbedResponse.FromString(message)
        self._reply.add(self._prompt, embedded.embedding[:], embedded.prompt_tokens)
        return b""


class GenerateReceiver(Receiver):
    def __init__(
        self,
        response: GrpcResponse,
        service: Service,
        reply: Completions,
        asked: Generation,
        hands_over: bool,
        prompt: int,
    ) -> None:
        super().__init__(response, service, prompt)
        self._reply, self._hands_over = reply, hands_over
        self._n, self._streamed = asked.n, asked.streamed
        self._parse = service.messages.GenerateResponse.FromString
        self._completed: set[int] = set()

    def _read(self, message: bytes) -> bytes:
        parsed = self._parse(message)
        chunk = parsed.chunk
        if tokens := chunk.token_ids[:]:
            if (copy := chunk.index) >= self._n:
                raise HttpError("it sent a choice that was not asked for")
            return self._reply.add(self._prompt, copy, tokens, chunk) if self._streamed else b""
        return self._complete(parsed.complete) if parsed.HasField("complete") else b""

    def _complete(self, complete: Any) -> bytes:
        reply, prompt, copy = self._reply, self._prompt, complete.index
        if not self._streamed and copy in self._completed:  # some servers number them all 0
            copy = len(self._completed)
        if copy >= self._n:
            raise HttpError("it sent a choice that was not asked for")
        if (reason := complete.finish_reason or "stop") == "error":
            self.response.refuse(500, "The engine failed while it generated.")
            return b""
        self._completed.add(copy)
        data = b""
        # In a stream, it only repeats tokens that have come, if any have.
        if not reply.has_tokens(prompt, copy):
            data = reply.add(prompt, copy, complete.output_ids[:], complete)
        if self._hands_over:
            reply.more_fields = self._service.handed_over(complete)
        matched = complete.WhichOneof("matched_stop")
        stop_reason = getattr(complete, matched) if matched else None
        return data + reply.finish(prompt, copy, reason, stop_reason, complete)
