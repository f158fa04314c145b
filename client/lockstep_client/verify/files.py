"""The two files of `lockstep verify`: a user's prompts, and a saved baseline."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import orjson
from pydantic import TypeAdapter, ValidationError

from lockstep_client.errors import InvalidRequest
from lockstep_client.load.command import MAX_CLIENTS, MAX_TOKENS, write_atomically
from lockstep_client.load.target import Answer, Request

MAX_PROMPTS = 10_000
MAX_PROMPT_FILE_BYTES = 64 << 20
MAX_BASELINE_BYTES = 512 << 20
BASELINE_FORMAT = "lockstep-verify-baseline"
BASELINE_VERSION = 1

_PROMPT_FIELDS = {"prompt", "messages", "max_tokens", "temperature", "seed"}
_BLANK = re.compile(r"[\s\ufeff\x1a]*")


@dataclass(frozen=True)
class Job:
    title: str
    clients: int
    requests: list[Request]
    # What the report calls each request.
    labels: list[str]


@dataclass(frozen=True)
class Baseline:
    """A job, and the answers that one server gave to its requests when they were sent alone."""

    model: str
    fingerprint: str
    job: Job
    answers: list[Answer]


def read_prompts(path: Path, max_tokens: int, temperature: float) -> tuple[Job, list[str]]:
    """Also returns the names of the fields that were not used."""
    requests: list[Request] = []
    labels, unused = [], set[str]()
    for line, value in _json_values(path):
        for entry in value if isinstance(value, list) else [value]:
            if len(requests) == MAX_PROMPTS:
                raise InvalidRequest(f"{path} has over {MAX_PROMPTS} prompts. Split it.")
            fields = {"prompt": entry} if isinstance(entry, str) else entry
            try:
                requests.append(_request(fields, max_tokens, temperature, seed=len(requests) + 1))
            except ValueError as error:
                raise InvalidRequest(f"{path}, line {line}: {error}.") from None
            labels.append(f"prompt {len(requests)} (line {line})")
            unused |= fields.keys() - _PROMPT_FIELDS
    if not requests:
        raise InvalidRequest(f"{path} holds no prompts.")
    return Job(path.name, 1, requests, labels), sorted(unused)


def save_baseline(path: Path, baseline: Baseline) -> None:
    content = {"format": BASELINE_FORMAT, "version": BASELINE_VERSION} | asdict(baseline)
    data = json.dumps(content).encode() + b"\n"
    if len(data) > MAX_BASELINE_BYTES:
        raise InvalidRequest(
            f"The baseline would take {len(data)} bytes, over the limit of {MAX_BASELINE_BYTES}. "
            "Use fewer prompts."
        )
    write_atomically(path, data)


def read_baseline(path: Path) -> Baseline:
    text = _read_text(path, MAX_BASELINE_BYTES)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not a baseline, or is damaged: {error}.") from None
    if not isinstance(content, dict) or content.get("format") != BASELINE_FORMAT:
        raise InvalidRequest(f"{path} is not a baseline. `lockstep verify --save` writes one.")
    if content.get("version") != BASELINE_VERSION:
        raise InvalidRequest(
            f"{path} is a baseline of version {content.get('version')!r}, "
            f"but this Lockstep reads version {BASELINE_VERSION}."
        )
    try:
        baseline = TypeAdapter(Baseline).validate_python(content)
        _check_baseline(baseline)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InvalidRequest(f"{path} is damaged at {place}: {first['msg']}.") from None
    except ValueError as error:
        raise InvalidRequest(f"{path} is damaged: {error}.") from None
    return baseline


def _check_baseline(baseline: Baseline) -> None:
    job = baseline.job
    if not 0 < len(job.requests) == len(job.labels) == len(baseline.answers):
        raise ValueError(f"it has {len(job.requests)} requests and {len(baseline.answers)} answers")
    _check_number("clients", job.clients, 1, MAX_CLIENTS)
    for request in job.requests:
        _check_request(request)


def _read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise InvalidRequest(f"{path} is larger than the limit of {most_bytes} bytes.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{path}, line {line}: not Unicode text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value with the line on which it starts. A value may span several lines."""
    text, decoder = _read_text(path, MAX_PROMPT_FILE_BYTES), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (blank := _BLANK.match(text, end)) and blank.end() < len(text):
        line += text.count("\n", start, blank.end())
        start = blank.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(
                f"{path}, line {line}: not valid JSON ({error}). "
                'Write each prompt as "text", {"prompt": ...} or {"messages": [...]}.'
            ) from None
        yield line, value


def _request(fields: Any, max_tokens: int, temperature: float, seed: int) -> Request:
    if not isinstance(fields, dict):
        raise ValueError("a prompt must be a string or an object")
    given = {name: value for name, value in fields.items() if value is not None}
    if ("prompt" in given) == ("messages" in given):
        raise ValueError('an object must have either "prompt" or "messages"')
    if "messages" in given and not _is_chat(given["messages"]):
        raise ValueError('"messages" must be a list of objects, each with a "role"')
    request = Request(
        prompt=given["prompt" if "prompt" in given else "messages"],
        max_tokens=_whole(given.get("max_tokens", max_tokens)),
        temperature=given.get("temperature", temperature),
        seed=_whole(given.get("seed", seed)),
    )
    _check_request(request)
    return request


def _check_request(request: Request) -> None:
    prompt = request.prompt
    ids = isinstance(prompt, list) and all(type(i) is int and 0 <= i < 2**32 for i in prompt)
    if not prompt or not (isinstance(prompt, str) or ids or _is_chat(prompt)):
        raise ValueError("the prompt must be text, token ids or chat messages, and not empty")
    try:
        # With the levels that a request's body will add.
        orjson.dumps([[prompt]])
    except TypeError as error:
        raise ValueError(f"the prompt cannot be sent: {error}") from None
    _check_number("max_tokens", request.max_tokens, 1, MAX_TOKENS)
    _check_number("seed", request.seed, 0, 2**63 - 1)
    _check_number("temperature", request.temperature, 0.0, 2.0)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(m, dict) and m.get("role") for m in value)


def _whole(value: Any) -> Any:
    """Data frames write 64 as 64.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_number(name: str, value: Any, least: float, most: float) -> None:
    if type(value) not in (int, type(least)) or not least <= value <= most:
        kind = "a whole number" if isinstance(least, int) else "a number"
        raise ValueError(f"{name} must be {kind} from {least} to {most}, not {value!r:.40}")
