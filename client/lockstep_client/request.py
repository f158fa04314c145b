"""Turns Python arguments into the messages of lockstep.v1."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from lockstep_client.errors import InvalidRequest
from lockstep_proto.v1.lockstep_pb2 import GenerateRequest, Sampling, TokenizeRequest

# Each message has a "role" and a "content".
Messages = Sequence[Mapping[str, str]]
# Text, token ids or chat messages.
Prompt = str | Sequence[int] | Messages


class Options(TypedDict, total=False):
    """The fields of GenerateRequest and its Sampling. Without any, decoding is greedy."""

    max_new_tokens: int | None
    stop: str | Sequence[str]
    ignore_eos: bool
    top_logprobs: int
    prompt_logprobs: bool
    priority: int
    cache_salt: str
    temperature: float
    top_k: int
    top_p: float | None
    min_p: float
    repetition_penalty: float | None
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    seed: int | None


def generate_request(prompt: Prompt, options: Options) -> GenerateRequest:
    request = GenerateRequest()
    _set_prompt(request, prompt)
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"{name!r} is not one of {', '.join(Options.__annotations__)}.")
        if name == "stop" and isinstance(value, str):
            value = [value]
        part = request.sampling if name in Sampling.DESCRIPTOR.fields_by_name else request
        _set(part, name, value)
    return request


def tokenize_request(prompt: str | Messages) -> TokenizeRequest:
    request = TokenizeRequest()
    _set_prompt(request, prompt)
    return request


def _set_prompt(request: GenerateRequest | TokenizeRequest, prompt: Prompt) -> None:
    if isinstance(prompt, str):
        _set(request, "text", prompt)
    elif isinstance(prompt, bytes | bytearray | Mapping):
        raise InvalidRequest(
            "A prompt is a str, a list of token ids or a list of chat messages, "
            f"not {type(prompt).__name__}."
        )
    elif len(prompt) and isinstance(prompt[0], Mapping):
        _set(request, "chat", {"messages": prompt})
    else:
        _set(request, "token_ids", {"ids": prompt})


def _set(message: GenerateRequest | TokenizeRequest | Sampling, name: str, value: Any) -> None:
    """One field at a time, because protobuf's errors do not say which field was wrong."""
    try:
        message.MergeFromString(type(message)(**{name: value}).SerializeToString())
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{name} is not valid: {error}") from None
