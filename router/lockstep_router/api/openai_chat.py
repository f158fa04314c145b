"""OpenAI's /v1/chat/completions."""

from typing import Annotated, ClassVar, Literal

import pydantic

from lockstep_router.api.call import Array, Fields, Json, expecting, read_fields
from lockstep_router.api.openai import OpenAiCall, OpenAiFields, spell
from lockstep_router.errors import InvalidRequest
from lockstep_router.request import Chat, Output, Piece, Token
from lockstep_router.service import Service
from lockstep_router.validation import check_message_count


class TextPart(Fields):
    IGNORED = frozenset({"cache_control"})
    UNSUPPORTED: ClassVar = {"image_url": [], "input_audio": [], "file": []}

    type: Literal["text"]
    text: str


class Message(Fields):
    # Clients send an answer's message back as they got it.
    IGNORED = frozenset({"annotations", "refusal"})
    UNSUPPORTED: ClassVar = {"tool_calls": [[]], "tool_call_id": [], "function_call": []}

    role: str
    content: Annotated[str | Array[TextPart], expecting("a string or a list of text parts")]
    name: str = ""

    def plain(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        return {"role": self.role, "content": text} | ({"name": self.name} if self.name else {})


class ChatFields(OpenAiFields):
    UNSUPPORTED: ClassVar = OpenAiFields.UNSUPPORTED | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "tool_prompt": [""],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "reasoning_effort": ["none"],
        "add_generation_prompt": [True],
        "continue_final_message": [False],
        "chat_template_kwargs": [{}],
        "echo": [False],
    }

    messages: Array[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @pydantic.field_validator("messages", mode="before")
    @classmethod
    def _count_messages(cls, messages: object) -> object:
        if isinstance(messages, list):
            check_message_count(messages)
        return messages


class ChatCall(OpenAiCall):
    ID_PREFIX = "chatcmpl"
    ANSWER_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: bytes, service: Service) -> None:
        fields = read_fields(ChatFields, body)
        if fields.top_logprobs and not fields.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.")
        lengths = {fields.max_tokens, fields.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise InvalidRequest("max_tokens and max_completion_tokens differ. Give only one.")
        request = fields.request(
            prompts=[Chat([message.plain() for message in fields.messages])],
            max_new_tokens=next(iter(lengths), None),
            top_logprobs=fields.top_logprobs,
        )
        self._begin(fields, request, service)
        self._logprobs = fields.logprobs
        self._begun: set[int] = set()

    def _content(self, output: Output) -> Json:
        message = {"content": output.text}
        # Only once: clients join the strings of a stream's deltas, the role too.
        if output.choice not in self._begun:
            self._begun.add(output.choice)
            message["role"] = "assistant"
        logprobs = {"content": list(map(self._scores, output.tokens))} if self._logprobs else None
        return {"delta" if self.streams else "message": message, "logprobs": logprobs}

    def _scores(self, token: Token) -> Json:
        scores = _score(token.piece, token.logprob)
        scores["top_logprobs"] = [_score(self._vocabulary[id], value) for id, value in token.top]
        return scores


def _score(piece: Piece, logprob: float | None) -> Json:
    return {"token": spell(piece), "logprob": logprob, "bytes": list(piece.data)}
