"""Downloads from the Hub into its standard cache: one commit, and only the files needed."""

import contextlib
import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from lockstep_launcher.errors import LaunchError
from lockstep_launcher.settings import REVISION
from lockstep_launcher.units import size
from lockstep_shard.checkpoint import INDEX_FILE, weight_files

log = logging.getLogger(__name__)

LOOKUP_TIMEOUT_SECONDS = 10
PROGRESS_LINE_SECONDS = 5

_SMALL_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    INDEX_FILE,
)
# Needed only where there is no tokenizer.json.
_OLDER_TOKENIZER_FILES = ("merges.txt", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. Methods that take a folder take this one or one inside it."""

    repo_id: str
    revision: str
    sha: str
    # Paths in the repository.
    files: frozenset[str]
    # Why the cache stands in for the Hub, if it does. Then `files` are the cached ones.
    offline_because: str = ""

    @property
    def folder(self) -> Path:
        return _repo_cache(self.repo_id) / "snapshots" / self.sha

    def has(self, name: str) -> bool:
        return name in self.files

    def fetch_config(self, folder: Path) -> None:
        self.download(self._require(folder, ["config.json"]))

    def fetch_tokenizer_and_index(self, folder: Path) -> None:
        names = list(_SMALL_FILES)
        if not self.has(self._name(folder, "tokenizer.json")):
            names += _OLDER_TOKENIZER_FILES
        self.download(filter(self.has, (self._name(folder, name) for name in names)))

    def weights(self, folder: Path) -> list[str]:
        return self._require(folder, weight_files(folder))

    def bytes_to_download(self, name: str) -> int:
        """Asks about the file itself: mirrors list no sizes, and another commit may share it."""
        with self._explained(name):
            file = hf_hub_download(self.repo_id, name, revision=self.sha, dry_run=True)
        return (file.file_size or 0) if file.will_download else 0

    def download(self, names: Iterable[str]) -> None:
        progress = None if sys.stderr.isatty() else _LoggedProgress
        for name in names:
            with self._explained(name):
                hf_hub_download(self.repo_id, name, revision=self.sha, tqdm_class=progress)

    def remember_revision(self) -> None:
        """Points the cache's branch or tag at this commit, for starts without the Hub.

        The library does so only when it is given the branch, which may move between two files.
        """
        ref = _repo_cache(self.repo_id) / "refs" / self.revision
        if self.revision == self.sha or self.offline_because:
            return
        # A cache that is complete may be read-only.
        with contextlib.suppress(OSError):
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = ref.with_name(f"{ref.name}.{os.getpid()}.tmp")
            draft.write_text(self.sha)
            draft.replace(ref)

    @contextlib.contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library's transports have no exception in common.
            reason = _explain(error, self.revision)
            raise LaunchError(f"Cannot download {name} of {self.repo_id}: {reason}.") from error

    def _name(self, folder: Path, file: str) -> str:
        return (folder / file).relative_to(self.folder).as_posix()

    def _require(self, folder: Path, files: Sequence[str]) -> list[str]:
        names = [self._name(folder, file) for file in files]
        absent = next((name for name in names if not self.has(name)), None)
        if absent and self.offline_because:
            raise LaunchError(
                f"The cached copy of {self.repo_id} lacks {absent}, and {self.offline_because}."
            )
        if absent:
            raise LaunchError(
                f"{self.repo_id} has no {absent} at revision {self.revision}. Lockstep needs a "
                "config.json, and weights in the safetensors format."
            )
        return names


def find_snapshot(repo_id: str, revision: str) -> Snapshot:
    """The Hub's commit for this revision, or the cached one if the Hub does not answer with one."""
    try:
        info = HfApi().model_info(repo_id, revision=revision, timeout=LOOKUP_TIMEOUT_SECONDS)
    except Exception as error:  # The HTTP library's errors differ between the Hub's versions.
        return _cached_snapshot(repo_id, revision, _explain(error, revision))
    if not info.sha:
        return _cached_snapshot(repo_id, revision, f"{constants.ENDPOINT} named no commit")
    files = frozenset(file.rfilename for file in info.siblings or ())
    return Snapshot(repo_id, revision, info.sha, files)


def fetch_weights(models: Sequence[tuple[Snapshot, Path]]) -> None:
    wanted = [(snapshot, snapshot.weights(folder)) for snapshot, folder in models]
    needed = sum(snapshot.bytes_to_download(name) for snapshot, names in wanted for name in names)
    free = shutil.disk_usage(constants.HF_HUB_CACHE).free
    if needed > free:
        raise LaunchError(
            f"The weights need {size(needed)} of disk, but {constants.HF_HUB_CACHE} has "
            f"{size(free)} free. Make room, or move the cache with HF_HOME."
        )
    if needed:
        log.info("Downloading %s of weights to %s.", size(needed), constants.HF_HUB_CACHE)
    for snapshot, names in wanted:
        snapshot.download(names)
    for snapshot, _ in wanted:
        snapshot.remember_revision()


def _cached_snapshot(repo_id: str, revision: str, reason: str) -> Snapshot:
    config = try_to_load_from_cache(repo_id, "config.json", revision=revision)
    if not isinstance(config, str):
        raise LaunchError(
            f"{repo_id} is not a local folder, revision {revision} of it is not in the cache at "
            f"{constants.HF_HUB_CACHE}, and {reason}."
        )
    level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
    log.log(level, "Using the cached copy of %s, because %s.", repo_id, reason)
    folder = Path(config).parent
    paths = filter(Path.is_file, folder.rglob("*"))
    files = frozenset(path.relative_to(folder).as_posix() for path in paths)
    return Snapshot(repo_id, revision, folder.name, files, offline_because=reason)


def _repo_cache(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo_id.replace('/', '--')}"


def _explain(error: Exception, revision: str) -> str:
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, GatedRepoError):
        return "the model is gated: accept its terms on the Hub, and set HF_TOKEN"
    if isinstance(error, RepositoryNotFoundError):
        return "the Hub has no such model, or it is private and needs HF_TOKEN"
    if isinstance(error, RevisionNotFoundError):
        return f"the Hub has no revision {revision}; check {REVISION.flag}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename} cannot be used ({error.strerror}); move the cache with HF_HOME"
    detail = " ".join(str(error.__cause__ or error).split()).rstrip(".")
    return f"the request to {constants.ENDPOINT} failed ({detail or type(error).__name__})"


class _LoggedProgress(tqdm):
    """A line every few seconds, for a log, where a bar cannot be redrawn."""

    def __init__(self, **options: Any) -> None:
        pace = dict.fromkeys(("delay", "mininterval"), PROGRESS_LINE_SECONDS)
        options |= pace | {"disable": False, "leave": False, "miniters": 1}
        super().__init__(**options)  # type: ignore[no-untyped-call]

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            # The description is the file's name, or else the end of its URL.
            name = self.desc.rpartition("/")[2]
            log.info("Downloading %s: %s of %s.", name, size(self.n), size(self.total or 0))
