"""Reads the settings from flags and the environment, and remembers where each came from."""

import argparse
import difflib
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from lockstep_launcher.errors import LaunchError
from lockstep_launcher.parsers import SWITCH
from lockstep_launcher.settings import ALL, HOSTNAME, MODEL_ID, Setting, show, variable

T = TypeVar("T")

DEFAULT_ORIGIN = "the default"

_quoter = reprlib.Repr()
_quoter.maxstring = 80


@dataclass(frozen=True)
class Given:
    """A setting's text, before it is parsed."""

    text: str
    # Completes "it comes from ...".
    origin: str
    # If the text does not parse, warn and carry on with the default.
    lenient: bool = False


Source = dict[Setting[Any], Given]


@dataclass
class Choices:
    """The value of every setting, and its origin."""

    _chosen: dict[Setting[Any], tuple[Any, str]] = field(default_factory=dict)
    # The settings whose defaults had to be worked out.
    computed: list[Setting[Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __getitem__(self, setting: Setting[T]) -> T:
        return cast(T, self._chosen[setting][0]) if setting in self else setting.default

    def __contains__(self, setting: Setting[Any]) -> bool:
        return setting in self._chosen

    def origin(self, setting: Setting[Any]) -> str:
        return self._chosen[setting][1] if setting in self else DEFAULT_ORIGIN

    def describe(self, setting: Setting[Any]) -> str:
        return f"{setting.flag} is {show(self[setting])} (from {self.origin(setting)})"

    def set(self, setting: Setting[Any], value: object, origin: str) -> None:
        self._chosen[setting] = (value, origin)

    def fill(self, setting: Setting[int | None], value: int, origin: str = DEFAULT_ORIGIN) -> int:
        """Supplies a default that had to be worked out. Returns the value that is in force."""
        if setting not in self:
            self.set(setting, value, origin)
            self.computed.append(setting)
        return cast(int, self[setting])


def read_choices(argv: Sequence[str], environ: Mapping[str, str]) -> Choices:
    """Raises a LaunchError that names every bad value."""
    flags, problems = _from_flags(argv)
    # Later sources win.
    given = _from_environment(environ) | flags
    if MODEL_ID not in given:
        problems.append(f"Name the model with {MODEL_ID.flag} or {MODEL_ID.env}.")
    choices = Choices()
    for setting, entry in given.items():
        try:
            choices.set(setting, setting.parse(entry.text), entry.origin)
        except ValueError as error:
            fault = f"{setting.flag} is {_quoter.repr(entry.text)} (from {entry.origin})"
            if entry.lenient:
                choices.warnings.append(f"{fault}, but {error}. Using {setting.default_text}.")
            else:
                problems.append(f"{fault}, but {error}.")
    if problems:
        raise LaunchError(*problems)
    return choices


def _from_environment(environ: Mapping[str, str]) -> Source:
    return {
        # Docker and Kubernetes put the container's name in HOSTNAME.
        setting: Given(text, f"the environment variable {env}", lenient=setting is HOSTNAME)
        for setting in ALL
        for env in map(variable, reversed(setting.names))
        if (text := environ.get(env, "")).strip()
    }


def _from_flags(argv: Sequence[str]) -> tuple[Source, list[str]]:
    parsed, unknown = _argument_parser().parse_known_args(argv)
    source = {
        setting: Given(show(value), f"the flag {_flag_for(setting, value)}")
        for setting in ALL
        if (value := getattr(parsed, setting.name)) is not None
    }
    # A word after an unknown flag is probably its value, and needs no complaint of its own.
    strays = [
        word
        for before, word in zip(["", *unknown], unknown, strict=False)
        if word.startswith("--") or not before.startswith("--")
    ]
    return source, [_complain_about(word) for word in strays]


def _flag_for(setting: Setting[Any], value: object) -> str:
    return f"--no-{setting.name}" if value is False else setting.flag


def _complain_about(word: str) -> str:
    if not word.startswith("-"):
        return f"{_quoter.repr(word)} belongs to no flag. See lockstep serve --help."
    flag = word.partition("=")[0]
    similar = difflib.get_close_matches(flag[:80], [setting.flag for setting in ALL], n=1)
    advice = f"Did you mean {similar[0]}?" if similar else "See lockstep serve --help."
    return f"There is no flag {_quoter.repr(flag)}. {advice}"


def _argument_parser() -> argparse.ArgumentParser:
    """It only collects text, so that all bad values can be reported together."""
    parser = argparse.ArgumentParser(
        prog="lockstep serve",
        usage="%(prog)s --model-id ID_OR_FOLDER [flags]",
        description="Serve a model over HTTP and gRPC. A flag overrides its environment variable.",
        allow_abbrev=False,
    )
    for setting in ALL:
        how: dict[str, Any] = {"metavar": setting.parse.placeholder}
        if setting.parse is SWITCH:
            how = {"action": argparse.BooleanOptionalAction}
        values = f" It is {setting.parse.accepts}." if setting.parse.placeholder == "NAME" else ""
        text = f"{setting.help}{values} [env: {setting.env}] [default: {setting.default_text}]"
        flags = [f"--{name}" for name in setting.names]
        parser.add_argument(*flags, dest=setting.name, help=text, **how)
    return parser
