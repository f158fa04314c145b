"""Turns one choice's updates from the engine into output events."""

from collections.abc import Iterable, Sequence

from lockstep_router.engine.request import FinishReason, ScoredToken, Update
from lockstep_router.request import Finish, Output, Request, Token
from lockstep_router.stop import StopFinder
from lockstep_router.tools.reader import CallReader
from lockstep_router.vocabulary import Detokenizer, Vocabulary


class Transcript:
    """Decides token by token, so the result is the same however the updates group the tokens."""

    def __init__(
        self,
        choice: int,
        request: Request,
        prompt: Sequence[int],
        vocabulary: Vocabulary,
        calls: CallReader | None = None,
    ) -> None:
        self._calls = calls
        self._choice = choice
        self._request = request
        self.prompt = prompt
        self._vocabulary = vocabulary
        self._prompt_text = Detokenizer(vocabulary)
        self._owes_first_prompt_token = request.prompt_logprobs
        self._text = Detokenizer(vocabulary, prompt)
        self._stops = StopFinder(request.stop)
        self.generated = 0

    def record(self, update: Update, cached_tokens: int) -> Output:
        """After an output that has a finish, the rest of the updates are to be dropped."""
        if not (update.tokens or update.prompt or update.finish_reason):
            return Output(self._choice)
        prompt = self._prompt_tokens(update.prompt) if self._request.prompt_logprobs else ()
        # A request that only scores its prompt still samples one token in the engine.
        scored = update.tokens if self._request.max_new_tokens != 0 else ()
        reason = update.finish_reason
        if reason and not scored:
            reason = FinishReason.LENGTH
        text, tokens = "", []
        for count, (id, logprob, top) in enumerate(scored, 1):
            piece = self._vocabulary[id]
            ends = reason if count == len(scored) else None
            is_eos = ends is FinishReason.EOS_TOKEN
            if is_eos and not piece.special:
                piece = piece._replace(special=True)
            # A special token is not in the text, so it is matched by its name.
            stops = piece.special and not is_eos and piece.text in self._request.stop
            new = "" if is_eos else self._text.add(id)
            if self._calls and piece.special and piece.text == self._calls.tag:
                new = piece.text
            if ends or stops:
                new += self._text.flush()
            text += self._stops.add(new)
            shown = piece.text if piece.special else new[: len(new) - self._stops.overrun]
            tokens.append(Token(id, shown, logprob, piece, top))
            if stops or self._stops.found:
                reason = FinishReason.STOP_SEQUENCE
                break
        self.generated += len(tokens)
        finish = None
        if reason:
            found = self._stops.found
            finish = Finish(reason, len(self.prompt), self.generated, cached_tokens, found)
            text += self._stops.flush()
        if self._calls is None:
            return Output(self._choice, text, tokens, prompt, finish)
        text, calls = self._calls.read(text, last=finish is not None)
        return Output(self._choice, text, tokens, prompt, finish, calls)

    def _prompt_tokens(self, scored: Sequence[ScoredToken]) -> list[Token]:
        rows: list[tuple[int, float | None, Iterable[tuple[int, float]]]] = list(scored)
        if self._owes_first_prompt_token:
            rows.insert(0, (self.prompt[0], None, ()))
            self._owes_first_prompt_token = False
        tokens = []
        for id, logprob, top in rows:
            piece = self._vocabulary[id]
            text = piece.text if piece.special else self._prompt_text.add(id)
            tokens.append(Token(id, text, logprob, piece, top))
        return tokens
