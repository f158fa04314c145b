"""The bounds on JSON that a request hands on to a chat template or to the grammar compiler."""

import orjson

from lockstep_proto.settings_pb2 import Limit
from lockstep_router.errors import InvalidRequest, explain
from lockstep_router.request import Json

MAX_DEPTH = 64


def check_schemas(what: str, value: object, limit: Limit) -> None:
    try:
        size = len(orjson.dumps(value))
    except orjson.JSONEncodeError:
        # orjson stops at a few hundred levels.
        size = None
    if size is not None and size > limit.value:
        raise InvalidRequest(
            f"The request has {size} bytes of {what}, but at most {limit.value} are allowed. "
            f"{explain(limit)}"
        )
    if size is None or is_too_deep(value):
        raise InvalidRequest(f"The JSON of the {what} is nested more than {MAX_DEPTH} levels deep.")


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return False
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    return True


def read_schema(what: str, schema: object) -> Json:
    """Takes a schema, or its JSON text."""
    if isinstance(schema, str):
        try:
            schema = orjson.loads(schema)
        except orjson.JSONDecodeError as error:
            raise InvalidRequest(f"{what} is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise InvalidRequest(f"{what} must be a JSON schema, which is an object.")
    return schema
