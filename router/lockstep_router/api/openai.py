"""What OpenAI's two completion routes share: sampling fields, envelope, usage and errors."""

import abc
import re
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from lockstep_router.api.call import Array, BodyTooLarge, Call, Fields, Json, event, expecting
from lockstep_router.engine.request import FinishReason
from lockstep_router.errors import InvalidRequest, Overloaded, RequestError, Unavailable
from lockstep_router.request import Finish, Output, Piece, Request, choose_seed
from lockstep_router.service import Service
from lockstep_router.validation import check_bias_count

_ERRORS = [
    (BodyTooLarge, 413, "invalid_request_error"),
    (InvalidRequest, 400, "invalid_request_error"),
    (Overloaded, 429, "rate_limit_error"),
    (Unavailable, 503, "service_unavailable_error"),
    (RequestError, 500, "server_error"),
]


class StreamOptions(Fields):
    IGNORED = frozenset({"include_obfuscation"})
    UNSUPPORTED: ClassVar = {"continuous_usage_stats": [False]}

    include_usage: bool = False


class OpenAiFields(Fields):
    IGNORED = frozenset(
        {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
        | {"prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"}
    )
    UNSUPPORTED: ClassVar = {
        "best_of": [1],
        "response_format": [{"type": "text"}],
        "typical_p": [1],
        "min_tokens": [0],
        "stop_token_ids": [[]],
        "use_beam_search": [False],
        "skip_special_tokens": [True],
        "include_stop_str_in_output": [False],
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = 1
    stop: Annotated[str | Array[str], expecting("a string or a list of strings")] = []  # noqa: RUF012
    seed: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[str, Any] = {}  # noqa: RUF012
    # Extensions, under the names that vLLM gave them.
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    priority: int = 0
    cache_salt: str = ""
    return_token_ids: bool = False

    def request(self, **own: Any) -> Request:
        seed = choose_seed(self.seed)
        return Request(
            num_choices=self.n,
            stop=[self.stop] if isinstance(self.stop, str) and self.stop else list(self.stop),
            ignore_eos=self.ignore_eos,
            # OpenAI's seeds are signed.
            seed=seed + 2**64 if -(2**63) <= seed < 0 else seed,
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=_read_biases(self.logit_bias),
            priority=self.priority,
            cache_salt=self.cache_salt,
            **own,
        )


class OpenAiCall(Call):
    END = b"data: [DONE]\n\n"
    ID_PREFIX: ClassVar[str]
    ANSWER_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def _begin(self, fields: OpenAiFields, request: Request, service: Service) -> None:
        self.request = request
        self.streams = fields.stream
        self._engine = service.engine
        self._vocabulary = service.vocabulary
        self._model = service.settings.model.id
        self._include_usage = fields.stream_options.include_usage
        self._return_token_ids = fields.return_token_ids
        self._id = f"{self.ID_PREFIX}-{secrets.token_hex(16)}"
        self._created = int(time.time())
        self._finishes: dict[int, Finish] = {}

    @abc.abstractmethod
    def _content(self, output: Output) -> Json:
        """The route's own part of a choice."""

    def events(self, output: Output) -> bytes:
        chunk = self._envelope(self.CHUNK_OBJECT, [self._choice(output)])
        if not self._include_usage:
            return event(chunk)
        chunk["usage"] = None
        if len(self._finishes) < len(self.request.prompts) * self.request.num_choices:
            return event(chunk)
        return event(chunk) + event(chunk | {"choices": [], "usage": self._usage()})

    def answer(self, outputs: Sequence[Output]) -> Json:
        choices = [self._choice(output) for output in outputs]
        return self._envelope(self.ANSWER_OBJECT, choices) | {"usage": self._usage()}

    @staticmethod
    def error(error: RequestError) -> tuple[int, Json]:
        status, name = next(row[1:] for row in _ERRORS if isinstance(error, row[0]))
        return status, {"error": {"message": str(error), "type": name, "param": None, "code": None}}

    def _choice(self, output: Output) -> Json:
        choice = self._content(output)
        choice["index"] = output.choice
        choice["finish_reason"] = None
        if finish := output.finish:
            choice["finish_reason"] = "length" if finish.reason is FinishReason.LENGTH else "stop"
            self._finishes[output.choice] = finish
        if self._return_token_ids:
            choice["token_ids"] = [token.id for token in output.tokens]
        return choice

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "system_fingerprint": self._engine.fingerprint,
            "seed": self.request.seed,
            "choices": choices,
        }

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        step = self.request.num_choices
        firsts = [finish for choice, finish in self._finishes.items() if choice % step == 0]
        prompt = sum(finish.prompt_tokens for finish in firsts)
        completion = sum(finish.generated_tokens for finish in self._finishes.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(f.cached_tokens for f in firsts)},
        }


def spell(piece: Piece) -> str:
    """A token as OpenAI spells it, which keeps parts of different characters apart."""
    if piece.is_whole:
        return piece.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece.data)


def list_models(service: Service) -> Json:
    model = {
        "id": service.settings.model.id,
        "object": "model",
        "created": 0,
        "owned_by": "lockstep",
        "max_model_len": service.settings.limits.max_total_tokens.value,
    }
    return {"object": "list", "data": [model]}


def _read_biases(biases: dict[str, Any]) -> dict[int, float]:
    check_bias_count(biases)
    for id, bias in biases.items():
        if not re.fullmatch("0|-?[1-9][0-9]{0,18}", id) or type(bias) not in (int, float):
            raise InvalidRequest(
                f"logit_bias must map token ids to numbers, which its entry {id!r:.80} does not."
            )
    return {int(id): bias for id, bias in biases.items()}
