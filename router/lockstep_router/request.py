"""The request that every API translates to, and the output events that it translates from."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep_router.engine.request import FinishReason


@dataclass(frozen=True, slots=True)
class Chat:
    # Each has a "role" and a "content", and may have a "name".
    messages: Sequence[dict[str, str]]


Prompt = str | list[int] | Chat


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """What a client asked for, not yet validated."""

    prompts: Sequence[Prompt]
    # Outputs for each prompt.
    num_choices: int = 1
    # Keep only this many of a prompt's last tokens.
    truncate: int | None = None
    # None: as many as fit in the context.
    max_new_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False

    seed: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    top_logprobs: int = 0
    prompt_logprobs: bool = False
    priority: int = 0
    cache_salt: str = ""


def choose_seed(given: int | None) -> int:
    # 53 bits survive a client that reads JSON numbers as doubles, so it can send the seed back.
    return secrets.randbits(53) if given is None else given


class Piece(NamedTuple):
    """A token out of context."""

    data: bytes
    # Has U+FFFD for the bytes that are only a part of a character.
    text: str
    is_whole: bool
    special: bool


class Token(NamedTuple):
    id: int
    # The characters that this token completes. For a special token, its name.
    text: str
    # None for the first token of a prompt.
    logprob: float | None
    piece: Piece
    # The likeliest (id, logprob) at this position, best first.
    top: Iterable[tuple[int, float]]


class Finish(NamedTuple):
    reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int
    # The stop string that was found. It is not part of any `Output.text`.
    stop: str


class Output(NamedTuple):
    """What is new in one choice. With no tokens of either kind and no finish, a keep-alive."""

    # The prompt's index times `num_choices`, plus the choice's.
    choice: int
    # Can lag behind the tokens, while it might be the start of a stop string.
    text: str = ""
    tokens: Sequence[Token] = ()
    prompt: Sequence[Token] = ()
    finish: Finish | None = None

    @property
    def is_keep_alive(self) -> bool:
        return not (self.tokens or self.prompt or self.finish)
