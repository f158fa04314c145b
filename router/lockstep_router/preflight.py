"""What the router reads before it serves. `lockstep check` runs just this."""

from pathlib import Path

from lockstep_proto.settings_pb2 import Settings
from lockstep_router.api.tls import TlsError, http_context
from lockstep_router.engine import probe
from lockstep_router.tokenizer import Tokenizer, TokenizerError


def load_tokenizer(settings: Settings) -> Tokenizer:
    model = settings.model
    tokenizer = Tokenizer(Path(model.path), model.trust_remote_code)
    if settings.HasField("draft_model"):
        tokenizer.check_draft(Path(settings.draft_model.path))
    ids = tokenizer.encode(probe.TEXT)
    if not ids or max(ids) >= model.vocab_size:
        raise TokenizerError(
            f"The tokenizer in {model.path} does not fit the model: for plain English it gives "
            f"{len(ids)} ids of up to {max(ids, default=0)}, and the model's vocab_size is "
            f"{model.vocab_size}."
        )
    return tokenizer


def objection(settings: Settings) -> str:
    """Why the router would not start. Empty if it would."""
    try:
        http_context(settings.api)
        load_tokenizer(settings)
    except (TlsError, TokenizerError) as error:
        return str(error)
    return ""
