"""Text Generation Inference's own routes: /, /generate, /generate_stream and /info."""

from collections.abc import Sequence
from typing import ClassVar

from lockstep_router.api.call import Array, BodyTooLarge, Call, Fields, Json, event, read_fields
from lockstep_router.errors import InvalidRequest, Overloaded, RequestError, Unavailable
from lockstep_router.request import Finish, Output, Request, Token, choose_seed
from lockstep_router.service import VERSION, Service

_ERRORS = [
    (BodyTooLarge, 413, "validation"),
    (InvalidRequest, 422, "validation"),
    (Overloaded, 429, "overloaded"),
    # Of the types that TGI's clients know, this is the one that means "try again".
    (Unavailable, 503, "overloaded"),
    (RequestError, 424, "generation"),
]


class Parameters(Fields):
    UNSUPPORTED: ClassVar = {
        "best_of": [1],
        "typical_p": [1],
        "watermark": [False],
        "grammar": [],
        "adapter_id": [],
    }

    max_new_tokens: int | None = None
    stop: Array[str] = []  # noqa: RUF012
    truncate: int | None = None
    do_sample: bool = False
    seed: int | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0
    # Extensions.
    ignore_eos: bool = False
    priority: int = 0
    cache_salt: str = ""

    def request(self, prompt: str) -> Request:
        filters = self.top_k is not None or self.top_p is not None
        samples = self.do_sample or self.temperature != 1 or filters
        return Request(
            prompts=[prompt],
            truncate=self.truncate,
            max_new_tokens=self.max_new_tokens,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            seed=choose_seed(self.seed),
            temperature=self.temperature if samples else 0.0,
            top_k=self.top_k or 0,
            top_p=1.0 if self.top_p is None else self.top_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            top_logprobs=self.top_n_tokens,
            prompt_logprobs=self.decoder_input_details,
            priority=self.priority,
            cache_salt=self.cache_salt,
        )


class GenerateFields(Fields):
    IGNORED = frozenset({"model", "options"})

    inputs: str
    # As in TGI, a request with no parameters samples, and one with empty parameters does not.
    parameters: Parameters = Parameters(do_sample=True)
    stream: bool | None = None


class GenerateCall(Call):
    """/generate."""

    # Whether the route streams. None: the request decides.
    STREAMS: ClassVar[bool | None] = False
    FULL_TEXT_BY_DEFAULT = False

    def __init__(self, body: bytes, service: Service) -> None:
        fields = read_fields(GenerateFields, body)
        parameters = fields.parameters
        if fields.stream and self.STREAMS is False:
            raise InvalidRequest("/generate does not stream. Use /generate_stream.")
        self.streams = bool(self.STREAMS or fields.stream)
        if self.streams and parameters.decoder_input_details:
            raise InvalidRequest("decoder_input_details is not supported in a stream.")
        self.request = parameters.request(fields.inputs)
        self._vocabulary = service.vocabulary
        self._details = parameters.details or parameters.decoder_input_details
        full_text = parameters.return_full_text
        if full_text is None:
            full_text = self.FULL_TEXT_BY_DEFAULT
        self._texts = [fields.inputs] if full_text else []
        self._count = 0

    def events(self, output: Output) -> bytes:
        self._texts.append(output.text)
        events = []
        for token in output.tokens:
            self._count += 1
            content = {"index": self._count, "token": _token(token)}
            if self.request.top_logprobs:
                content["top_tokens"] = self._top(token)
            events.append(content | {"generated_text": None, "details": None})
        if finish := output.finish:
            events[-1]["generated_text"] = self._text(finish)
            if self._details:
                events[-1]["details"] = self._ending(finish)
        return b"".join(map(event, events))

    def answer(self, outputs: Sequence[Output]) -> object:
        (output,) = outputs
        assert output.finish
        self._texts.append(output.text)
        answer: Json = {"generated_text": self._text(output.finish)}
        if self._details:
            answer["details"] = details = self._ending(output.finish)
            details["prefill"] = [
                {"id": token.id, "text": token.text, "logprob": token.logprob}
                for token in output.prompt
            ]
            details["tokens"] = list(map(_token, output.tokens))
            if self.request.top_logprobs:
                details["top_tokens"] = list(map(self._top, output.tokens))
        return answer

    @staticmethod
    def error(error: RequestError) -> tuple[int, Json]:
        status, name = next(row[1:] for row in _ERRORS if isinstance(error, row[0]))
        return status, {"error": str(error), "error_type": name}

    def _text(self, finish: Finish) -> str:
        # TGI keeps the stop string.
        return "".join(self._texts) + finish.stop

    def _ending(self, finish: Finish) -> Json:
        return {
            "finish_reason": finish.reason.value,
            "generated_tokens": finish.generated_tokens,
            "input_length": finish.prompt_tokens,
            "seed": self.request.seed if self.request.temperature else None,
        }

    def _top(self, token: Token) -> list[Json]:
        pieces = [(id, logprob, self._vocabulary[id]) for id, logprob in token.top]
        return [_token(Token(id, piece.text, logprob, piece, ())) for id, logprob, piece in pieces]


class StreamCall(GenerateCall):
    """/generate_stream."""

    STREAMS = True


class RootCall(GenerateCall):
    """/, which is where TGI's clients post."""

    STREAMS = None
    FULL_TEXT_BY_DEFAULT = True

    def answer(self, outputs: Sequence[Output]) -> object:
        return [super().answer(outputs)]


def info(service: Service) -> Json:
    settings = service.settings
    limits = {field.name: limit.value for field, limit in settings.limits.ListFields()}
    drafts = "draft-model" if settings.HasField("draft_model") else "n-gram"
    return {
        "model_id": settings.model.id,
        "model_sha": settings.model.sha or None,
        "model_pipeline_tag": "text-generation",
        "router": "lockstep",
        "version": VERSION,
        "fingerprint": service.engine.fingerprint or None,
        "dtype": settings.dtype,
        "vocab_size": settings.model.vocab_size,
        "num_shard": settings.num_shard,
        "prefix_caching": settings.prefix_caching,
        "speculate": settings.speculate,
        "speculation": drafts if settings.speculate else None,
        "draft_model_id": settings.draft_model.id or None,
        "max_best_of": 1,
        **limits,
        "settings": {
            setting.name: {"value": setting.value, "origin": setting.origin}
            for setting in settings.in_force
        },
    }


def _token(token: Token) -> Json:
    special = token.piece.special
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": special}
