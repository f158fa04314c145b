"""From a prompt to its token ids, exactly as transformers would give them."""

import codecs
import contextlib
import copy
import hashlib
import importlib.metadata
import json
import tempfile
import threading
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from lockstep_router.errors import InvalidRequest
from lockstep_router.request import Chat, Json
from lockstep_router.tools import formats
from lockstep_router.vocabulary import Vocabulary

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_JSON_BYTES = 16 << 20


class TokenizerError(Exception):
    """The model's tokenizer cannot be used. The message names the folder and the cause."""


class Spans(NamedTuple):
    text: str
    # Each token's id, and where it starts and stops in the text's UTF-8.
    tokens: list[tuple[int, int, int]]


class Tokenizer:
    """Any thread may call it."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self._trust_remote_code = trust_remote_code
        self._pretrained = _load(folder, trust_remote_code)
        self._backend: tokenizers.Tokenizer = self._pretrained.backend_tokenizer
        # A tokenizer.json keeps these from training. They would cut or pad prompts in silence.
        self._backend.no_truncation()
        self._backend.no_padding()
        templates = self._pretrained.chat_template
        named = templates if isinstance(templates, dict) else {"default": templates}
        self._template: str | None = named.get("default")
        self._tool_template: str | None = named.get("tool_use", self._template)
        self.tool_format = formats.for_template(self._tool_template or "")
        # Such a model wants a control token in a message to be read as plain text.
        self._sanitizes = bool(getattr(self._pretrained, "sanitize_control_tokens", False))
        self._per_thread = threading.local()
        self.eos_token_ids = _eos_token_ids(folder, self._pretrained.eos_token_id)
        self.vocabulary = Vocabulary(self._backend)

    def digest(self) -> bytes:
        """Covers all that decides a prompt's ids, and where an output ends."""
        parts = [self._template, self._tool_template, self._pretrained.special_tokens_map]
        parts += [self._sanitizes, self._backend.encode_special_tokens, sorted(self.eos_token_ids)]
        # It decides which tokens a grammar allows.
        parts.append(importlib.metadata.version("llguidance"))
        text = json.dumps(parts, sort_keys=True) + self.to_json()
        return hashlib.sha256(text.encode()).digest()

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def added_tokens(self) -> dict[str, int]:
        return {token.content: id for id, token in self._backend.get_added_tokens_decoder().items()}

    def encode(self, prompt: str | Chat) -> list[int]:
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=True)
        if self._sanitizes:
            # transformers switches the tokenizer's settings to and fro for this.
            if not hasattr(self._per_thread, "pretrained"):
                self._per_thread.pretrained = copy.deepcopy(self._pretrained)
            return list(self._apply_template(self._per_thread.pretrained, prompt, tokenize=True))
        text = self._apply_template(self._pretrained, prompt)
        # A template writes its own BOS, so the tokenizer must not add another.
        return self._encode(text, add_special_tokens=False)

    def spans(self, prompt: str | Chat) -> Spans:
        plain = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self._apply_template(self._pretrained, prompt)
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=plain)
        # The library's offsets count characters.
        at = [0, *accumulate(len(character.encode()) for character in text)]
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return Spans(text, [(id, at[start], at[stop]) for id, (start, stop) in pairs])

    def check_draft(self, folder: Path) -> None:
        """A draft model is of use only if each id means to it what it means to the model."""
        ours = self._backend.get_vocab()
        theirs = _load(folder, self._trust_remote_code).backend_tokenizer.get_vocab()
        if ours != theirs:
            token = min(token for token, _ in ours.items() ^ theirs.items())
            raise TokenizerError(
                f"The draft model in {folder} has another tokenizer than the model: its "
                f"vocabulary has {len(theirs)} tokens and the model's {len(ours)}, and the id of "
                f"{token!r} is {theirs.get(token, 'missing')} in the draft model and "
                f"{ours.get(token, 'missing')} in the model. Choose a draft model of the same "
                "family, or leave out --draft-model to draft from n-grams."
            )

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL and does not track offsets.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def _apply_template(self, pretrained: Any, chat: Chat, *, tokenize: bool = False) -> Any:
        template = self._tool_template if formats.involves_tools(chat) else self._template
        if template is None:
            raise InvalidRequest(
                "The model has no chat template. Send a plain prompt, or add a "
                "chat_template.jinja to the model's folder."
            )
        messages, tools = self.tool_format.present(chat)
        messages = [_with_known_role(message, template) for message in messages]
        try:
            return pretrained.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                add_generation_prompt=not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                tokenize=tokenize,
                return_dict=False,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(f"The model's chat template failed: {error!s:.500}") from error


def _with_known_role(message: Json, template: str) -> Json:
    """Many templates skip a message whose role they do not know, so such a role is refused."""
    role = message["role"]
    if role.isidentifier() and (f"'{role}'" in template or f'"{role}"' in template):
        return message
    if role not in ROLES:
        raise InvalidRequest(f"The role {role!r:.80} is not one of {', '.join(ROLES)}.")
    return message | {"role": "system"} if role == "developer" else message


def _load(folder: Path, trust_remote_code: bool) -> Any:
    # Reading tokenizer.json alone would start sooner, but transformers rebuilds parts of it for
    # some tokenizer classes, Llama 2's among them, and the ids then differ.
    from transformers import AutoTokenizer

    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model")):
        raise TokenizerError(f"{folder} has no tokenizer: tokenizer.json is missing.")
    try:
        with _as_plain_utf8(folder) as readable:
            pretrained = AutoTokenizer.from_pretrained(
                readable, local_files_only=True, trust_remote_code=trust_remote_code
            )
    except Exception as error:  # The tokenizers library raises Exception itself.
        raise TokenizerError(f"Cannot load the tokenizer in {folder}: {error}") from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise TokenizerError(
            f"The tokenizer in {folder} is a {type(pretrained).__name__}, which is not built on "
            "the tokenizers library. Convert it to a tokenizer.json."
        )
    return pretrained


@contextlib.contextmanager
def _as_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a copy without the byte order marks that Windows editors write.

    transformers refuses one in a JSON file, and would put a template's into every prompt.
    """
    texts = [path for path in folder.iterdir() if path.suffix in (".json", ".jinja")]
    marked = {path: encoding for path in texts if (encoding := _marked_encoding(path))}
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="lockstep-tokenizer-") as plain:
        for path in folder.iterdir():
            if path in marked:
                Path(plain, path.name).write_text(path.read_text(marked[path]), "utf-8")
            else:
                Path(plain, path.name).symlink_to(path.absolute())
        yield Path(plain)


def _marked_encoding(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(3)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if start == codecs.BOM_UTF8 else None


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
