"""The bodies of replies, whole and as the chunks of a stream."""

import abc
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from dspark._generation.answers import Answer
from dspark._generation.pipeline import Pipeline
from dspark._generation.results import Delta
from dspark._server import translation
from dspark._server.choices import Choice, ScoredToken
from dspark._server.protocol import ChatRequest, CompletionRequest, GenerationRequest, StreamOptions
from dspark._server.settings import ServerSettings

Json = dict[str, Any]


class Reply(abc.ABC):
    """The reply to one request. `prepare` it, `add` deltas, and take either `chunks` as they come or the `whole`."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, pipeline: Pipeline, settings: ServerSettings, body: GenerationRequest) -> None:
        self.body, self.id = body, f"{self.ID_PREFIX}-{secrets.token_hex(12)}"
        self._pipeline, self._settings = pipeline, settings
        self._envelope = {"id": self.id, "created": int(time.time()), "model": settings.served_model_name}
        self._stream_options = body.stream_options or StreamOptions()
        self._choices: list[Choice] = []

    def prepare(self) -> list[Answer]:
        answers = self._answers()
        self._choices = [Choice(self._pipeline, index, each.request.token_ids) for index, each in enumerate(answers)]
        return answers

    def add(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self._choices[delta.index].add(delta)

    def usage(self) -> dict[str, int]:
        """A prompt counts once, however many answers it has."""
        prompt = sum(len(choice.prompt) for choice in self._choices[:: self.body.n or 1])
        completion = sum(choice.token_count for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def whole(self) -> Json:
        choices = [self._entry(choice, is_chunk=False) for choice in self._choices]
        return self._envelope | {"object": self.OBJECT, "choices": choices, "usage": self.usage()}

    def chunks(self) -> Iterator[Json]:
        """Yields a chunk for each choice that has something new."""
        for choice in self._choices:
            if choice.unsent:
                yield self._chunk([self._entry(choice, is_chunk=True)], self._stream_options.continuous_usage_stats)
                choice.mark_sent()

    def last_chunks(self) -> list[Json]:
        return [self._chunk([], has_usage=True)] if self._stream_options.include_usage else []

    def _chunk(self, choices: list[Json], has_usage: bool | None) -> Json:
        usage: Json = {"usage": self.usage() if has_usage else None} if self.body.stream_options else {}
        return self._envelope | {"object": self.CHUNK_OBJECT, "choices": choices} | usage

    def _entry(self, choice: Choice, *, is_chunk: bool) -> Json:
        entry = {"index": choice.index, **self._content(choice, is_chunk), "finish_reason": choice.finish_reason}
        return entry | {"speculation": choice.speculation()} if self.body.return_speculation else entry

    @abc.abstractmethod
    def _answers(self) -> list[Answer]: ...

    @abc.abstractmethod
    def _content(self, choice: Choice, is_chunk: bool) -> Json:
        """Returns the fields of a choice that differ between the endpoints, for its unsent deltas."""


class ChatReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatRequest

    def _answers(self) -> list[Answer]:
        return translation.chat_answers(self._pipeline, self.body, self._settings.chat_template_kwargs)

    def _content(self, choice: Choice, is_chunk: bool) -> Json:
        text = "".join(delta.text for delta in choice.unsent)
        calls: list[Json] = [{**call} for delta in choice.unsent for call in delta.tool_calls]
        message: Json = {} if choice.has_begun else {"role": "assistant"}
        if is_chunk:
            message |= {"content": text} if text or not choice.has_begun else {}
            calls = [{"index": index, **call} for index, call in enumerate(calls, choice.sent_calls)]
        else:
            message |= {"content": text if text or not calls else None, "refusal": None}
        if reasoning := "".join(delta.reasoning for delta in choice.unsent):
            # Clients are split between vLLM's name and DeepSeek's.
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            message["tool_calls"] = calls
        return {"delta" if is_chunk else "message": message, "logprobs": self._logprobs(choice)}

    def _logprobs(self, choice: Choice) -> Json | None:
        def entry(piece: bytes, logprob: float | None) -> Json:
            return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

        def with_likeliest(token: ScoredToken) -> Json:
            return entry(token.piece, token.logprob) | {"top_logprobs": [entry(*each) for each in token.likeliest]}

        if (count := self.body.wanted_logprobs) is None:
            return None
        return {"content": list(map(with_likeliest, choice.scored_tokens(count))), "refusal": None}


class CompletionReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"
    body: CompletionRequest

    def _answers(self) -> list[Answer]:
        return translation.completion_answers(self._pipeline, self.body)

    def add(self, deltas: Sequence[Delta]) -> None:
        if self.body.max_tokens == 0:  # The engine writes a token all the same.
            deltas = [replace(delta, text="", token_ids=[], finish_reason="length") for delta in deltas]
        super().add(deltas)

    def _content(self, choice: Choice, is_chunk: bool) -> Json:
        text = "".join(delta.text for delta in choice.unsent)
        if not choice.has_begun:
            given = self.body.prompts[choice.index // (self.body.n or 1)]
            prompt = given if isinstance(given, str) else self._pipeline.tokenizer.decode(given)
            text, choice.sent_characters = (prompt + text, 0) if self.body.echo else (text, len(prompt))
        return {"text": text, "logprobs": self._logprobs(choice)}

    def _logprobs(self, choice: Choice) -> Json | None:
        if (count := self.body.wanted_logprobs) is None:
            return None
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for piece, logprob, likeliest in choice.scored_tokens(count, with_prompt=bool(self.body.echo)):
            top = None if logprob is None else {_name(each): value for each, value in [*likeliest, (piece, logprob)]}
            columns["tokens"].append(_name(piece))
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(choice.sent_characters)
            # Each character has one byte that is no continuation byte.
            choice.sent_characters += sum(byte >> 6 != 0b10 for byte in piece)
        return columns


def _name(piece: bytes) -> str:
    """Spells a part of a character as OpenAI does, so that two such tokens are not one key."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
