"""The translation of lockstep.v1's messages."""

from lockstep_proto.v1 import lockstep_pb2 as pb
from lockstep_router.engine.request import FinishReason
from lockstep_router.errors import InvalidRequest
from lockstep_router.request import Chat, Output, Request, Token, choose_seed
from lockstep_router.service import VERSION, Service
from lockstep_router.validation import check_bias_count, check_message_count
from lockstep_router.vocabulary import Vocabulary

_REASONS = {
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
    FinishReason.EOS_TOKEN: pb.FINISH_REASON_EOS_TOKEN,
    FinishReason.STOP_SEQUENCE: pb.FINISH_REASON_STOP_SEQUENCE,
}


def to_request(message: pb.GenerateRequest) -> Request:
    sampling = message.sampling
    check_bias_count(sampling.logit_bias)
    has_ids, has_penalty = message.HasField("token_ids"), sampling.HasField("repetition_penalty")
    return Request(
        prompts=[list(message.token_ids.ids) if has_ids else to_text_or_chat(message)],
        max_new_tokens=message.max_new_tokens if message.HasField("max_new_tokens") else None,
        stop=list(message.stop),
        ignore_eos=message.ignore_eos,
        seed=choose_seed(sampling.seed if sampling.HasField("seed") else None),
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p if sampling.HasField("top_p") else 1.0,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty if has_penalty else 1.0,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        logit_bias=dict(sampling.logit_bias),
        top_logprobs=message.top_logprobs,
        prompt_logprobs=message.prompt_logprobs,
        priority=message.priority,
        cache_salt=message.cache_salt,
    )


def to_text_or_chat(message: pb.GenerateRequest | pb.TokenizeRequest) -> str | Chat:
    if message.HasField("text"):
        return message.text
    if not message.HasField("chat"):
        raise InvalidRequest("The request has no prompt.")
    check_message_count(message.chat.messages)
    return Chat([{"role": each.role, "content": each.content} for each in message.chat.messages])


def from_output(output: Output, request: Request, service: Service) -> pb.GenerateResponse:
    response = pb.GenerateResponse(text=output.text)
    for token in output.tokens:
        _fill(response.tokens.add(), token, service.vocabulary)
    for token in output.prompt:
        _fill(response.prompt_tokens.add(), token, service.vocabulary)
    if finish := output.finish:
        response.finish.CopyFrom(
            pb.Finish(
                reason=_REASONS[finish.reason],
                prompt_tokens=finish.prompt_tokens,
                generated_tokens=finish.generated_tokens,
                cached_tokens=finish.cached_tokens,
                seed=request.seed,
                fingerprint=service.engine.fingerprint,
            )
        )
    return response


def model_info(service: Service) -> pb.ModelInfo:
    settings = service.settings
    return pb.ModelInfo(
        model_id=settings.model.id,
        model_sha=settings.model.sha,
        dtype=settings.dtype,
        num_shard=settings.num_shard,
        vocab_size=settings.model.vocab_size,
        max_input_tokens=settings.limits.max_input_tokens.value,
        max_total_tokens=settings.limits.max_total_tokens.value,
        fingerprint=service.engine.fingerprint,
        version=VERSION,
        prefix_caching=settings.prefix_caching,
        speculate=settings.speculate,
        draft_model_id=settings.draft_model.id,
    )


def _fill(message: pb.Token, token: Token, vocabulary: Vocabulary) -> None:
    message.id = token.id
    message.text = token.text
    message.special = token.piece.special
    if token.logprob is not None:
        message.logprob = token.logprob
    for id, logprob in token.top:
        piece = vocabulary[id]
        message.top.add(id=id, text=piece.text, logprob=logprob, special=piece.special)
