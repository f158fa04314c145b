"""The error that a shard reports to the user as it is, without a traceback."""


class ShardError(Exception):
    """The shard cannot serve. The message names the cause."""
