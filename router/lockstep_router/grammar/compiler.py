"""From a request's schema, regex or tools to guides, away from the event loop."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lockstep_proto.settings_pb2 import Settings
from lockstep_router.grammar import lark, trial
from lockstep_router.grammar.guide import Guide, Ids, refusal
from lockstep_router.request import Request
from lockstep_router.tokenizer import Tokenizer

log = logging.getLogger(__name__)

THREADS = 8
# A state takes 1 to 2 KB.
MAX_LEXER_STATES = 50_000


class Compiler:
    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._format = tokenizer.tool_format
        self._ids = Ids(settings.model.vocab_size, tokenizer.eos_token_ids)
        self._threads = ThreadPoolExecutor(THREADS, "grammars")
        self._tokenizer: LLTokenizer | None = None
        if settings.api.refuse_grammars:
            return
        try:
            # Now, since this holds the GIL for up to a second or two.
            self._tokenizer = LLTokenizer(tokenizer.to_json(), eos_token=sorted(self._ids.eos))
        except ValueError as error:
            log.warning("Structured output and tools cannot work with this tokenizer: %s", error)
            return
        ours = (self._format.opening, self._format.closing, self._format.optional_token)
        self._tokens_by_id = {
            text: id
            for text, id in tokenizer.added_tokens().items()
            if self._tokenizer.is_special_token(id)
            and (text in ours or not tokenizer.vocabulary[id].special)
            and id not in self._ids.eos
        }

    async def guides(self, request: Request, count: int) -> list[Guide]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._compile, request, count)

    def _compile(self, request: Request, count: int) -> list[Guide]:
        if self._tokenizer is None:
            raise refusal("llguidance cannot read this model's tokenizer")
        if choice := request.tool_choice:
            grammar = lark.for_tools(choice, request.grammar, self._format, self._tokens_by_id)
        else:
            assert request.grammar is not None
            grammar = lark.for_text(request.grammar)
        if not trial.survives(grammar):
            raise refusal(
                f"compiling takes more than {trial.CPU_SECONDS} seconds, too much memory, or too "
                "long a chain of references"
            )
        limits = LLParserLimits(max_lexer_states=MAX_LEXER_STATES, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        return [Guide(matcher.deep_copy(), self._ids) for _ in range(count)]
