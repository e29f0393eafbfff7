"""Reads the messages of one call, which is one prompt's, into the request's reply."""

from typing import Any

import structlog

from router.grpc.client.wire import Status
from router.grpc.replies.reply import CompletionsWriter, EmbeddingsWriter
from router.grpc.services.sampling import Generation
from router.grpc.services.service import DecodeError, Service
from router.grpc.transport.response import GrpcResponse
from router.http.client import HttpError

log = structlog.get_logger()


class ReplyReceiver:
    """Implements `router.grpc.client.connection.Receiver`."""

    _cut_short = False  # the reply needs no more of it, though the engine is still generating

    def __init__(self, response: GrpcResponse, service: Service, prompt: int) -> None:
        self.response = response
        self._service = service
        self._prompt = prompt

    def received(self, messages: list[bytes]) -> None:
        if not messages or self._cut_short:
            return
        try:
            data = (
                self._read(messages[0])
                if len(messages) == 1
                else b"".join(map(self._read, messages))
            )
            self.response.add(data, self._cut_short)
        except DecodeError:
            raise HttpError("it sent a message that cannot be read") from None
        except HttpError:
            raise
        except Exception as error:
            self._fail_alone(error)

    def ended(self, end: Status | HttpError) -> None:
        if isinstance(end, Status):  # else the engine may still be generating
            self.response.aborts.pop(self._prompt, None)
        if self._cut_short:
            return
        if isinstance(end, HttpError):
            self.response.fail(end)
        elif end.code:
            message = end.detail or f"The worker answered {end.code.name}."
            self.response.refuse(self._service.http_status(end), message)
        elif self.response.reply.wants_more(self._prompt):
            self.response.fail(HttpError("the call ended before its answer"))
        else:
            try:
                self.response.add(b"", last=True)
            except Exception as error:
                self._fail_alone(error)

    def _fail_alone(self, error: Exception) -> None:
        """Raising would end the other calls on the connection."""
        log.error("reply failed", cause=type(error).__name__)  # its words may quote the text
        self.response.refuse(500, "The router failed to write the reply.")

    def _read(self, message: bytes) -> bytes:
        raise NotImplementedError


class EmbedReceiver(ReplyReceiver):
    def __init__(
        self, response: GrpcResponse, service: Service, reply: EmbeddingsWriter, prompt: int
    ) -> None:
        super().__init__(response, service, prompt)
        self._reply = reply

    def _read(self, message: bytes) -> bytes:
        embedded = self._service.messages.EmbedResponse.FromString(message)
        self._reply.add(self._prompt, embedded.embedding[:], embedded.prompt_tokens)
        return b""


class GenerateReceiver(ReplyReceiver):
    def __init__(
        self,
        response: GrpcResponse,
        service: Service,
        reply: CompletionsWriter,
        asked: Generation,
        hands_over: bool,
        prompt: int,
    ) -> None:
        super().__init__(response, service, prompt)
        self._reply, self._hands_over = reply, hands_over
        self._n, self._streamed = asked.n, asked.streamed
        self._has_stops = bool(asked.sampling.get("stop"))
        self._parse = service.messages.GenerateResponse.FromString
        self._completed: set[int] = set()

    def _read(self, message: bytes) -> bytes:
        parsed = self._parse(message)
        chunk = parsed.chunk
        if tokens := chunk.token_ids[:]:
            if (copy := chunk.index) >= self._n:
                raise HttpError("it sent a choice that was not asked for")
            if not self._streamed:
                return b""
            data = self._reply.add(self._prompt, copy, tokens, chunk)
            if self._has_stops:
                self._cut_short = not self._reply.wants_more(self._prompt)
            return data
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
