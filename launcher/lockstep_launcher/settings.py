"""Every setting of `lockstep serve`, declared once. Flags, help and the manual come from here."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from lockstep_launcher.parsers import IP_ADDRESS, SWITCH, Parser, integer, name, one_of, seconds

T_co = TypeVar("T_co", covariant=True)

DEFAULT_BATCH_SIZE = 128
DEFAULT_SPECULATE = 4
DEFAULT_QUEUED_TOKENS = 1 << 20


@dataclass(frozen=True, eq=False)
class Setting(Generic[T_co]):
    name: str
    parse: Parser[T_co]
    default: T_co
    help: str
    # Where the default is None: how the launcher works the value out.
    computed: str = ""
    # An older name that is still read, as a flag and as a variable.
    alias: str = ""

    @property
    def flag(self) -> str:
        return f"--{self.name}"

    @property
    def env(self) -> str:
        return variable(self.name)

    @property
    def names(self) -> list[str]:
        return [self.name, self.alias] if self.alias else [self.name]

    @property
    def default_text(self) -> str:
        return self.computed or show(self.default)


def variable(name: str) -> str:
    return name.upper().replace("-", "_")


def show(value: object) -> str:
    """A value as the user would type it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "" if value is None else str(value)


_PORT = integer(0, 65535)
_REQUESTS = integer(1, 1 << 16)
_MAX_TOKENS = (1 << 31) - 1

MODEL_ID = Setting(
    "model-id", name("ID_OR_FOLDER"), "", "A Hub id or a local folder.", "none; it is required"
)
REVISION = Setting("revision", name("REVISION"), "main", "A branch, tag or commit of a Hub model.")
DTYPE = Setting(
    "dtype", one_of("bfloat16", "float16"), "bfloat16", "The precision of weights and KV cache."
)
ALLOW_UNTRAINED_MODEL = Setting(
    "allow-untrained-model",
    SWITCH,
    False,
    "Serve a model that scores English no better than chance, as random weights do.",
)
HOSTNAME = Setting("hostname", IP_ADDRESS, "0.0.0.0", "The address to listen on.")
PORT = Setting("port", _PORT, 3000, "The HTTP port; 0 picks a free one.")
GRPC_PORT = Setting(
    "grpc-port",
    _PORT,
    50051,
    "The gRPC port; 0 picks a free one. So does the default, if it is taken.",
)
NUM_SHARD: Setting[int | None] = Setting(
    "num-shard",
    integer(1, 1024),
    None,
    "The processes that the model is split over, at most one for each attention head.",
    "one for each visible GPU, else for each NUMA node",
)
NUM_THREADS: Setting[int | None] = Setting(
    "num-threads",
    integer(1, 1024),
    None,
    "The threads of each shard.",
    "an equal share of the usable cores",
)
CPU_KERNELS = Setting(
    "cpu-kernels",
    one_of("auto", "avx512_bf16", "avx512", "avx2", "portable"),
    "auto",
    "The instruction set of the kernels. All give the same bits.",
)
TRANSPORT = Setting(
    "transport",
    one_of("shared-memory", "gloo"),
    "shared-memory",
    "How the shards exchange their slices.",
)
MAX_TOTAL_TOKENS: Setting[int | None] = Setting(
    "max-total-tokens",
    integer(2, _MAX_TOKENS),
    None,
    "The tokens of one request, prompt and output together.",
    "the model's context, or what the KV pool holds if that is less",
)
MAX_INPUT_TOKENS: Setting[int | None] = Setting(
    "max-input-tokens",
    integer(1, _MAX_TOKENS),
    None,
    "The tokens of one prompt.",
    "one less than --max-total-tokens",
    alias="max-input-length",
)
MAX_BATCH_SIZE: Setting[int | None] = Setting(
    "max-batch-size",
    _REQUESTS,
    None,
    "The requests that run at once.",
    f"{DEFAULT_BATCH_SIZE}, or --max-concurrent-requests if that is less",
)
MAX_BATCH_PREFILL_TOKENS = Setting(
    "max-batch-prefill-tokens",
    integer(1, 1 << 24),
    512,
    "The prompt tokens in one step. Longer prompts are computed in chunks.",
)
MAX_BATCH_TOTAL_TOKENS: Setting[int | None] = Setting(
    "max-batch-total-tokens",
    integer(2, _MAX_TOKENS),
    None,
    "The tokens in the KV pool, which running requests and the prefix cache share.",
    "what fits in memory",
)
MAX_CONCURRENT_REQUESTS: Setting[int | None] = Setting(
    "max-concurrent-requests",
    _REQUESTS,
    None,
    "The requests queued or running. Further ones are refused as overload.",
    f"{DEFAULT_BATCH_SIZE}, or --max-batch-size if that is more",
)
MAX_QUEUED_TOKENS: Setting[int | None] = Setting(
    "max-queued-tokens",
    integer(1, _MAX_TOKENS),
    None,
    "The prompt tokens of all queued requests. Further requests are refused as overload.",
    f"{DEFAULT_QUEUED_TOKENS}, or --max-input-tokens if that is more",
)
PAYLOAD_LIMIT = Setting(
    "payload-limit", integer(1, 1 << 30), 2_000_000, "The bytes in a request body or gRPC message."
)
MAX_STOP_SEQUENCES = Setting(
    "max-stop-sequences", integer(0, 1024), 16, "The stop strings of one request."
)
MAX_TOP_N_TOKENS = Setting(
    "max-top-n-tokens", integer(0, 1024), 20, "The likeliest tokens reported for each position."
)
MAX_CLIENT_BATCH_SIZE = Setting(
    "max-client-batch-size", _REQUESTS, 32, "The prompts times the choices in one call."
)
PREFIX_CACHING = Setting(
    "prefix-caching", SWITCH, True, "Reuse the KV pages of prefixes that were computed before."
)
SPECULATE: Setting[int | None] = Setting(
    "speculate",
    integer(0, 32),
    None,
    "The most tokens drafted in a step, by the draft model or else from the request's n-grams.",
    f"0, or {DEFAULT_SPECULATE} with --draft-model",
)
DRAFT_MODEL = Setting(
    "draft-model",
    name("ID_OR_FOLDER"),
    "",
    "A small model with the same tokenizer: a path, a folder inside or beside the model's, "
    "or a Hub id.",
    "none",
)
TARGET_STEP_TIME = Setting(
    "target-step-time",
    seconds(0.001),
    0.5,
    "The time that a step should take at most, so that prefill does not hold up streams.",
)
GRACEFUL_TERMINATION_TIMEOUT = Setting(
    "graceful-termination-timeout",
    seconds(0),
    90.0,
    "How long open requests may take to finish after SIGTERM or Ctrl-C.",
)
FREEZE_TIMEOUT = Setting(
    "freeze-timeout",
    seconds(1),
    20.0,
    "How long a shard may be silent, or a step make no progress, before the shards restart.",
)
RECOVERY_TIMEOUT = Setting(
    "recovery-timeout",
    seconds(0),
    600.0,
    "How long requests are held while the shards restart, before a retryable error.",
)
KEEP_ALIVE_INTERVAL = Setting(
    "keep-alive-interval",
    seconds(0.001),
    10.0,
    "How long a stream may be silent before it sends a keep-alive.",
)
AUDIT_INTERVAL = Setting(
    "audit-interval", seconds(0.001), 60.0, "The least time between two self-audits."
)
LOG_LEVEL = Setting(
    "log-level",
    one_of("debug", "info", "warning", "error", trace="debug", warn="warning"),
    "info",
    "The least severity that is logged.",
)

ALL: tuple[Setting[Any], ...] = tuple(
    value for value in globals().values() if isinstance(value, Setting)
)
