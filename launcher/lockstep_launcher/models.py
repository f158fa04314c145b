"""Finds the model and the draft model, in a folder or on the Hub, without their weights yet."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep_launcher.errors import LaunchError
from lockstep_launcher.settings import DRAFT_MODEL, MODEL_ID, REVISION
from lockstep_launcher.sources import Choices
from lockstep_shard.checkpoint import weight_files
from lockstep_shard.config import ModelConfig, ModelError, read_config

if TYPE_CHECKING:
    from lockstep_launcher.hub import Snapshot

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Model:
    # As the user named it.
    id: str
    folder: Path
    config: ModelConfig
    # The Hub commit that holds the folder, if one does.
    snapshot: "Snapshot | None" = None

    @property
    def sha(self) -> str:
        return self.snapshot.sha if self.snapshot else ""


def find_models(choices: Choices) -> tuple[Model, Model | None]:
    model = _find(choices[MODEL_ID], [_path(choices[MODEL_ID])], choices[REVISION])
    if REVISION in choices and not model.snapshot:
        log.warning("%s, which has no effect on a local folder.", choices.describe(REVISION))
    if not choices[DRAFT_MODEL]:
        return model, None
    try:
        draft = _find_draft(choices[DRAFT_MODEL], model)
        # The router compares the tokenizers themselves.
        if draft.config.vocab_size != model.config.vocab_size:
            raise ModelError(
                f"Its vocab_size is {draft.config.vocab_size}, but the model's is "
                f"{model.config.vocab_size}. The two need the same tokenizer."
            )
    except (LaunchError, ModelError) as error:
        raise LaunchError(
            f"The draft model cannot be used: {choices.describe(DRAFT_MODEL)}. {error}"
        ) from error
    return model, draft


def fetch_weights(models: Sequence[Model]) -> None:
    """Downloads what is missing of the Hub's models, once it is known that all of it will fit."""
    if remote := [(model.snapshot, model.folder) for model in models if model.snapshot]:
        from lockstep_launcher import hub

        hub.fetch_weights(remote)


def _find(name: str, folders: Sequence[Path], revision: str) -> Model:
    for folder in folders:
        if os.path.isdir(folder):
            return _open_folder(name, folder)
    if not _HUB_ID.fullmatch(name):
        places = " or ".join(dict.fromkeys(map(str, folders)))
        raise LaunchError(f"There is no folder {places}, and {name} is no Hub id (owner/name).")
    # This import takes half a second, which a local model need not wait for.
    from lockstep_launcher import hub

    return _open_snapshot(name, hub.find_snapshot(name, revision))


def _find_draft(name: str, model: Model) -> Model:
    if model.snapshot is None:
        folders = [_path(name), model.folder / name, model.folder.parent / name]
        return _find(name, folders, REVISION.default)
    if not os.path.isdir(_path(name)) and model.snapshot.has(f"{Path(name)}/config.json"):
        return _open_snapshot(name, model.snapshot, subfolder=name)
    return _find(name, [_path(name)], REVISION.default)


def _open_folder(name: str, folder: Path) -> Model:
    config = read_config(folder)
    if missing := [file for file in weight_files(folder) if not (folder / file).is_file()]:
        raise LaunchError(f"The weights in {folder} are incomplete: {missing[0]} is missing.")
    return Model(name, folder, config)


def _open_snapshot(name: str, snapshot: "Snapshot", subfolder: str = "") -> Model:
    folder = snapshot.folder / subfolder
    snapshot.fetch_config(folder)
    config = read_config(folder)
    snapshot.fetch_tokenizer_and_index(folder)
    return Model(name, folder, config, snapshot)


def _path(name: str) -> Path:
    # Links stay as they are, so that "beside" means what the user sees.
    return Path(os.path.abspath(os.path.expanduser(name)))
