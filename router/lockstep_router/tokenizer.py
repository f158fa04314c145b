"""From a prompt to its token ids, exactly as transformers would give them."""

import hashlib
import json
from pathlib import Path
from typing import Any

import tokenizers

from lockstep_router.errors import InvalidRequest
from lockstep_router.request import Chat
from lockstep_router.vocabulary import Vocabulary

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_JSON_BYTES = 16 << 20


class TokenizerError(Exception):
    """The model's tokenizer cannot be used. The message names the folder and the cause."""


class Tokenizer:
    """Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self._pretrained = _load(folder)
        self._backend: tokenizers.Tokenizer = self._pretrained.backend_tokenizer
        # A tokenizer.json keeps these from training. They would cut or pad prompts in silence.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._template = _default_template(self._pretrained.chat_template)
        self.eos_token_ids = _eos_token_ids(folder, self._pretrained.eos_token_id)
        self.vocabulary = Vocabulary(self._backend)

    def digest(self) -> bytes:
        """Covers all that decides a prompt's ids, and where an output ends."""
        parts = [self._template, self._pretrained.special_tokens_map, sorted(self.eos_token_ids)]
        text = json.dumps(parts, sort_keys=True) + self._backend.to_str()
        return hashlib.sha256(text.encode()).digest()

    def encode(self, prompt: str | Chat) -> tokenizers.Encoding:
        # A template writes its own BOS, so the tokenizer must not add another.
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        # Unlike `encode`, this releases the GIL and does not track offsets.
        (encoding,) = self._backend.encode_batch_fast(
            [text], add_special_tokens=isinstance(prompt, str)
        )
        return encoding

    def check_draft(self, folder: Path) -> None:
        """A draft model is of use only if each id means to it what it means to the model."""
        ours, theirs = self._backend.get_vocab(), _load(folder).backend_tokenizer.get_vocab()
        if ours != theirs:
            token = min(token for token, _ in ours.items() ^ theirs.items())
            raise TokenizerError(
                f"The draft model in {folder} has another tokenizer than the model: its "
                f"vocabulary has {len(theirs)} tokens and the model's {len(ours)}, and the id of "
                f"{token!r} is {theirs.get(token, 'missing')} in the draft model and "
                f"{ours.get(token, 'missing')} in the model. Choose a draft model of the same "
                "family, or leave out --draft-model to draft from n-grams."
            )

    def _render(self, chat: Chat) -> str:
        if self._template is None:
            raise InvalidRequest(
                "The model has no chat template. Send a plain prompt, or add a "
                "chat_template.jinja to the model's folder."
            )
        messages = [message | {"role": self._role(message["role"])} for message in chat.messages]
        try:
            text: str = self._pretrained.apply_chat_template(
                messages, chat_template=self._template, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(f"The model's chat template failed: {error!s:.500}") from error
        return text

    def _role(self, role: str) -> str:
        """Many templates skip a message whose role they do not know, so such a role is refused."""
        template = self._template or ""
        if role.isidentifier() and (f"'{role}'" in template or f'"{role}"' in template):
            return role
        if role not in ROLES:
            raise InvalidRequest(f"The role {role!r:.80} is not one of {', '.join(ROLES)}.")
        return "system" if role == "developer" else role


def _load(folder: Path) -> Any:
    # Reading tokenizer.json alone would start sooner, but transformers rebuilds parts of it for
    # some tokenizer classes, Llama 2's among them, and the ids then differ.
    from transformers import AutoTokenizer

    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model")):
        raise TokenizerError(f"{folder} has no tokenizer: tokenizer.json is missing.")
    try:
        pretrained = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:  # The tokenizers library raises Exception itself.
        raise TokenizerError(f"Cannot load the tokenizer in {folder}: {error}") from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise TokenizerError(
            f"The tokenizer in {folder} is a {type(pretrained).__name__}, which is not built on "
            "the tokenizers library. Convert it to a tokenizer.json."
        )
    return pretrained


def _default_template(templates: str | dict[str, str] | None) -> str | None:
    return templates.get("default") if isinstance(templates, dict) else templates


def _eos_token_ids(folder: Path, tokenizers_own: int | None) -> frozenset[int]:
    """Models often list their end-of-turn token in only one of three places."""
    found = set() if tokenizers_own is None else {tokenizers_own}
    for path in (folder / "generation_config.json", folder / "config.json"):
        value = _read_json(path).get("eos_token_id") if path.exists() else None
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(id) is int for id in ids):
            raise TokenizerError(f"{path}: eos_token_id must be an integer or a list of them.")
        found.update(ids)
    return frozenset(found)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise TokenizerError(f"{path} is larger than the limit of {MAX_JSON_BYTES} bytes.")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise TokenizerError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise TokenizerError(f"{path} must hold a JSON object.")
    return content
