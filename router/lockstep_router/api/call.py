"""What the HTTP APIs share: the shape of a translation, and the reading of a JSON body."""

import abc
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import orjson
import pydantic

from lockstep_router.errors import InvalidRequest, RequestError
from lockstep_router.request import Output, Request
from lockstep_router.service import Service

Json = dict[str, Any]
T = TypeVar("T")
F = TypeVar("F", bound="Fields")

# Stops at the first wrong item: describing a million of them would hold up every other client.
Array = Annotated[list[T], pydantic.Field(fail_fast=True)]


class BodyTooLarge(InvalidRequest):
    """HTTP has a status of its own for this."""


class Call(abc.ABC):
    """One HTTP call: its request, and how its outputs are written."""

    request: Request
    streams: bool
    # The bytes that close a stream, after an error too.
    END: ClassVar[bytes] = b""

    @abc.abstractmethod
    def __init__(self, body: bytes, service: Service) -> None:
        """Raises InvalidRequest for a body of the wrong shape. Values are checked later."""

    @abc.abstractmethod
    def events(self, output: Output) -> bytes:
        """The server-sent events for the next output."""

    @abc.abstractmethod
    def answer(self, outputs: Sequence[Output]) -> object:
        """The unstreamed answer, from one output for each choice."""

    @staticmethod
    @abc.abstractmethod
    def error(error: RequestError) -> tuple[int, Json]:
        """The status and the body."""


def event(content: Json) -> bytes:
    # A logprob is a float32 held in a double, and orjson writes the digits that give it back.
    return b"data: %b\n\n" % orjson.dumps(content)


class Fields(pydantic.BaseModel):
    """A JSON object in which null means "not given", and no field is ignored by accident."""

    model_config = pydantic.ConfigDict(strict=True, frozen=True)

    # Fields that have no bearing on the answer.
    IGNORED: ClassVar[frozenset[str]] = frozenset()
    # Fields that are not supported, each with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, list[object]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _screen(cls, content: object) -> object:
        if not isinstance(content, dict):
            raise ValueError("must be a JSON object")
        given = {name: value for name, value in content.items() if value is not None}
        known = cls.model_fields
        for name, value in given.items():
            if name in cls.UNSUPPORTED:
                if value not in cls.UNSUPPORTED[name]:
                    raise InvalidRequest(f"{name} is not supported. Leave it out.")
            elif name not in known and name not in cls.IGNORED:
                raise InvalidRequest(f"The field {name!r:.80} is not known. Leave it out.")
        return given


def read_fields(kind: type[F], body: bytes) -> F:
    try:
        # orjson refuses lone surrogates, NaN, and nesting beyond 1024 levels.
        content = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from error
    try:
        return kind.model_validate(content)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        where = ".".join(f"{part!s:.80}" for part in first["loc"]) or "The body"
        cause = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        raise InvalidRequest(f"{where}: {cause}.") from error


def expecting(shape: str) -> pydantic.WrapValidator:
    """Gives a union one error that says what is allowed, in place of one for each member."""

    def validate(value: object, handler: pydantic.ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except pydantic.ValidationError as error:
            raise ValueError(f"must be {shape}") from error

    return pydantic.WrapValidator(validate)
