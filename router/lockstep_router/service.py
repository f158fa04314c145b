"""What the APIs have in common: the way from a `Request` to the engine and back."""

import contextlib
import importlib.metadata
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

from prometheus_client import CollectorRegistry

from lockstep_proto.settings_pb2 import Settings
from lockstep_router import validation
from lockstep_router.admission import Admission, Ticket
from lockstep_router.engine.engine import Engine
from lockstep_router.errors import Unavailable
from lockstep_router.generation import Choice, Generation
from lockstep_router.lanes import Lanes
from lockstep_router.request import Chat, Output, Prompt, Request
from lockstep_router.tokenizer import Tokenizer
from lockstep_router.transcript import Transcript

T = TypeVar("T")

VERSION = importlib.metadata.version("lockstep")
# What a template adds to each message, roughly.
_MESSAGE_CHARACTERS = 32
# Parsing this many bytes takes about as long as tokenizing one character, or less.
_PARSED_BYTES_PER_CHARACTER = 16


class Service:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, engine: Engine, registry: CollectorRegistry
    ) -> None:
        self.settings = settings
        self.engine = engine
        self.registry = registry
        self.vocabulary = tokenizer.vocabulary
        self.admission = Admission(settings.limits.max_concurrent_requests, registry)
        self._tokenizer = tokenizer
        self._lanes = Lanes()
        self._aborted = False

    @property
    def ready(self) -> bool:
        return self.engine.ready and not self.admission.refusal

    @contextlib.asynccontextmanager
    async def generate(self, request: Request, ticket: Ticket) -> AsyncIterator[Generation]:
        """Raises whatever refuses the request on entry. Leaving the block cancels the request."""
        validation.check_parameters(request, self.settings)
        self.admission.grow(ticket, len(request.prompts) * request.num_choices)
        token_requests = await self._lanes.run(
            sum(map(_size, request.prompts)),
            lambda: validation.token_requests(request, self._tokenizer, self.settings),
        )
        if self._aborted:
            raise Unavailable(self.admission.refusal)
        transcripts = [
            Transcript(index, request, token_request.prompt, self.vocabulary)
            for index, token_request in enumerate(token_requests)
        ]
        with contextlib.closing(Generation()) as generation:
            generation.choices += map(Choice, self.engine.submit(token_requests), transcripts)
            yield generation

    async def tokenize(self, prompt: str | Chat) -> list[int]:
        if isinstance(prompt, Chat):
            validation.check_prompt(prompt)
        return await self._lanes.run(_size(prompt), lambda: self._tokenizer.encode(prompt))

    async def parse(self, body: bytes, job: Callable[[], T]) -> T:
        """Runs a job that parses this body, which is slow if it has very many parts."""
        return await self._lanes.run(len(body) // _PARSED_BYTES_PER_CHARACTER, job)

    async def render(self, request: Request, outputs: Sequence[Output], job: Callable[[], T]) -> T:
        """Runs a job that turns whole outputs into an answer, which is slow if they are long."""
        size = sum(len(output.tokens) + len(output.prompt) for output in outputs)
        return await self._lanes.run(size * (1 + request.top_logprobs), job)

    async def close(self, reason: str, grace_seconds: float) -> None:
        """Refuses new requests, and after the grace time fails those that are still open."""
        self.admission.refusal = reason
        await self.admission.wait_idle(grace_seconds)
        self._aborted = True
        self.engine.abort(Unavailable(reason))
        # Time for the errors to go out.
        await self.admission.wait_idle(1)


def _size(prompt: Prompt) -> int:
    if not isinstance(prompt, Chat):
        return len(prompt)
    return sum(_MESSAGE_CHARACTERS + sum(map(len, each.values())) for each in prompt.messages)
