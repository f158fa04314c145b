"""A model's shape, read from its config.json. Needs no torch, so the launcher can plan with it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ARCHITECTURES = ("LlamaForCausalLM",)
ROPE_TYPES = ("default", "llama3")
MAX_JSON_BYTES = 16 << 20
MAX_SIZE = 1 << 24
MAX_LAYERS = 1024


class ModelError(Exception):
    """The model's files cannot be served. The message names the file and the cause."""


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_position_embeddings: int
    tied_head: bool
    rope_theta: float
    rope_scaling: Llama3Scaling | None

    def columns(self, heads: range) -> range:
        """The columns of a projection that these heads take."""
        return range(heads.start * self.head_dim, heads.stop * self.head_dim)


def read_json(path: Path) -> dict[str, Any]:
    """Reads an object from one of a model's JSON files, in any Unicode encoding."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
        if len(data) > MAX_JSON_BYTES:
            raise ModelError(f"{path} is larger than the limit of {MAX_JSON_BYTES} bytes.")
        content = json.loads(data)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return content


def read_config(folder: Path) -> ModelConfig:
    """Refuses, by name, whatever the shards would not compute as the model's authors meant it."""
    path = folder / "config.json"
    fields = read_json(path)
    try:
        _check_supported(fields)
        return _parse(fields)
    except ValueError as error:
        raise ModelError(f"{path}: {error}.") from error


def _check_supported(fields: dict[str, Any]) -> None:
    named = fields.get("architectures") or fields.get("model_type")
    if named != "llama" and not any(named == [name] for name in ARCHITECTURES):
        raise ValueError(f"the architecture is {named!r}; Lockstep has {', '.join(ARCHITECTURES)}")
    if fields.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act is {fields['hidden_act']!r}; Lockstep has 'silu'")
    for feature in ("attention_bias", "mlp_bias", "quantization_config", "rope_interleaved"):
        if fields.get(feature):
            raise ValueError(f"{feature} is set, which Lockstep does not support")


def _parse(fields: dict[str, Any]) -> ModelConfig:
    hidden_size, num_heads = _size(fields, "hidden_size"), _size(fields, "num_attention_heads")
    num_kv_heads = _size(fields, "num_key_value_heads", num_heads)
    head_dim = _size(fields, "head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads:
        raise ValueError(f"{num_heads} attention heads do not divide among {num_kv_heads} KV heads")
    if head_dim % 2:
        raise ValueError(f"head_dim is {head_dim}, but rope needs an even number")
    tied_head = fields.get("tie_word_embeddings", False)
    if not isinstance(tied_head, bool):
        raise ValueError(f"tie_word_embeddings must be true or false, not {tied_head!r}")
    rope = _rope_fields(fields)
    return ModelConfig(
        vocab_size=_size(fields, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_size(fields, "intermediate_size"),
        num_layers=_size(fields, "num_hidden_layers", most=MAX_LAYERS),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_eps=_positive(fields, "rms_norm_eps", 1e-6),
        max_position_embeddings=_size(fields, "max_position_embeddings", 2048),
        tied_head=tied_head,
        rope_theta=_positive(rope, "rope_theta", 10_000.0),
        rope_scaling=_rope_scaling(rope),
    )


def _rope_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Transformers 4 writes rope_theta beside rope_scaling; 5 writes both in rope_parameters."""
    rope = {name: fields.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    for name in ("rope_parameters", "rope_scaling"):
        part = fields.get(name) or {}
        if not isinstance(part, dict):
            raise ValueError(f"{name} must be an object, not {part!r}")
        if "type" in part:
            rope["rope_type"] = part["type"]
        rope |= part
    if rope["partial_rotary_factor"] not in (None, 1):
        raise ValueError("partial_rotary_factor is set, which Lockstep does not support")
    return rope


def _rope_scaling(rope: dict[str, Any]) -> Llama3Scaling | None:
    kind = rope.get("rope_type", "default")
    if kind not in ROPE_TYPES:
        raise ValueError(f"the rope type is {kind!r}; Lockstep has {', '.join(ROPE_TYPES)}")
    if kind == "default":
        return None
    scaling = Llama3Scaling(
        factor=_positive(rope, "factor"),
        low_freq_factor=_positive(rope, "low_freq_factor"),
        high_freq_factor=_positive(rope, "high_freq_factor"),
        original_context=_size(rope, "original_max_position_embeddings"),
    )
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise ValueError("high_freq_factor must be greater than low_freq_factor")
    return scaling


def _positive(fields: dict[str, Any], name: str, default: float | None = None) -> float:
    value = default if fields.get(name) is None else fields[name]
    if value is None:
        raise ValueError(f"{name} is missing")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return float(value)


def _size(
    fields: dict[str, Any], name: str, default: int | None = None, most: int = MAX_SIZE
) -> int:
    value = _positive(fields, name, default)
    if value != math.floor(value) or value > most:
        raise ValueError(f"{name} must be a whole number up to {most}, not {value:g}")
    return int(value)
