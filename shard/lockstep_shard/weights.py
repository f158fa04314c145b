"""One rank's slice of a Llama checkpoint, in the back end's layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep_shard.backends.base import Backend
from lockstep_shard.config import ModelConfig, ModelError
from lockstep_shard.reader import CheckpointReader
from lockstep_shard.split import Slice


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Weights:
    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        slices: list[Slice],
        rank: int,
        reader: CheckpointReader,
    ) -> None:
        self._backend, self._config, self._share, self._rank = backend, config, slices[rank], rank
        self._reader = reader
        # A KV head that several ranks hold is counted by the first of them.
        self._first_counted_kv_head = slices[rank - 1].kv_heads.stop if rank else 0

        # Matrices that are all allocated before any is filled can share huge pages.
        hidden, vocab = config.hidden_size, self._share.vocab
        self.layers = [self._allocate_layer() for _ in range(config.num_layers)]
        self.embedding = backend.matrix(len(vocab), hidden)
        self.head = self.embedding if config.tied_head else backend.matrix(len(vocab), hidden)
        self.norm = backend.buffer(1, hidden, torch.float32)

        shape = (config.vocab_size, hidden)
        self._fill(self.embedding, "model.embed_tokens", shape, vocab)
        if not config.tied_head:
            self._fill(self.head, "lm_head", shape, vocab)
        elif self._reader.differs("lm_head.weight", "model.embed_tokens.weight", shape, vocab):
            raise ModelError(
                f"The weights in {reader.folder} have an lm_head of their own, but config.json "
                "says that it is the embedding. Set tie_word_embeddings to false there."
            )
        self._fill_norm(self.norm, "model.norm")
        for index, layer in enumerate(self.layers):
            self._fill_attention(layer, f"model.layers.{index}")
            self._fill_mlp(layer, f"model.layers.{index}")
        self.digest = self._reader.digest % 2**128

    def _allocate_layer(self) -> LayerWeights:
        backend, config, share = self._backend, self._config, self._share
        hidden, heads = config.hidden_size, len(share.heads) + 2 * len(share.kv_heads)
        return LayerWeights(
            attention_norm=backend.buffer(1, hidden, torch.float32),
            qkv=backend.matrix(heads * config.head_dim, hidden),
            output=backend.matrix(len(share.hidden), config.num_heads * config.head_dim),
            mlp_norm=backend.buffer(1, hidden, torch.float32),
            gate_up=backend.matrix(len(share.intermediate), hidden, gated=True),
            down=backend.matrix(len(share.hidden), config.intermediate_size),
        )

    def _fill_attention(self, layer: LayerWeights, prefix: str) -> None:
        config, share = self._config, self._share
        hidden, width = config.hidden_size, config.num_heads * config.head_dim
        queries, keys = config.columns(share.heads), config.columns(share.kv_heads)
        counted = config.columns(range(self._first_counted_kv_head, share.kv_heads.stop))
        self._fill_norm(layer.attention_norm, f"{prefix}.input_layernorm")
        self._fill(layer.qkv, f"{prefix}.self_attn.q_proj", (width, hidden), queries)
        shape = (config.num_kv_heads * config.head_dim, hidden)
        for name, first in [("k_proj", len(queries)), ("v_proj", len(queries) + len(keys))]:
            self._fill(layer.qkv, f"{prefix}.self_attn.{name}", shape, keys, first, counted)
        self._fill(layer.output, f"{prefix}.self_attn.o_proj", (hidden, width), share.hidden)

    def _fill_mlp(self, layer: LayerWeights, prefix: str) -> None:
        hidden, inner, share = self._config.hidden_size, self._config.intermediate_size, self._share
        self._fill_norm(layer.mlp_norm, f"{prefix}.post_attention_layernorm")
        for half, name in enumerate([f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"]):
            self._fill(layer.gate_up, name, (inner, hidden), share.intermediate, half=half)
        self._fill(layer.down, f"{prefix}.mlp.down_proj", (hidden, inner), share.hidden)

    def _fill(
        self,
        matrix: Tensor,
        name: str,
        shape: tuple[int, int],
        rows: range,
        first_column: int = 0,
        counted: range | None = None,
        half: int | None = None,
    ) -> None:
        """A checkpoint's rows are a linear layer's output columns."""
        for offset, values in self._reader.rows(f"{name}.weight", shape, rows, counted):
            self._backend.write_columns(matrix, first_column + offset, values, half)

    def _fill_norm(self, norm: Tensor, name: str) -> None:
        shape, counted = (self._config.hidden_size,), range(self._rank == 0)
        for _, values in self._reader.rows(f"{name}.weight", shape, range(1), counted):
            norm.copy_(self._backend.constant(values.float()))
