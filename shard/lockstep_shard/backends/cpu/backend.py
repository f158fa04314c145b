"""The CPU back end's layouts, and the recording of its ops into programs that C++ replays."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lockstep_proto.shard_pb2 import Sampling, ScoredToken
from lockstep_shard.backends.base import Batch, Draw, Pending, Replay
from lockstep_shard.backends.cpu import _kernels
from lockstep_shard.backends.cpu.collectives import Collectives
from lockstep_shard.errors import ShardError
from lockstep_shard.footprint import CPU_LOGIT_ROWS

# Weights, K and V are stored in square blocks of this size, and buffers are padded to it.
BLOCK = 32


class CpuBackend:
    name = "cpu"
    logit_rows = CPU_LOGIT_ROWS

    def __init__(
        self,
        dtype: torch.dtype,
        kernels: str,
        threads: int = 1,
        spin: bool = False,
        peers: Collectives | None = None,
    ) -> None:
        self.dtype = dtype
        self.kernels = kernels
        self._device = _kernels.Device(kernels, dtype == torch.float16, threads, spin)
        self._peers = peers

    def progress(self) -> int:
        return self._device.progress()

    def waiting_for_peers(self) -> bool:
        return self._peers is not None and self._peers.waiting()

    def collective_seconds(self) -> float:
        return self._peers.seconds() if self._peers else 0.0

    def warm_up_rows(self, most: int) -> list[int]:
        return []

    def constant(self, values: Tensor) -> Tensor:
        return values

    def buffer(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(rows, _blocks(width) * BLOCK, dtype=dtype)[:, :width]

    def matrix(self, columns: int, depth: int, gated: bool = False) -> Tensor:
        return self._allocate(_blocks(columns * (1 + gated)), _blocks(depth), BLOCK * BLOCK)

    def write_columns(self, matrix: Tensor, first: int, values: Tensor, half: int | None) -> None:
        columns = torch.arange(first, first + len(values), dtype=torch.int32)
        if half is not None:
            # A panel holds 16 gate columns and their 16 up columns, so one tile has both.
            run = BLOCK // 2
            columns += (columns // run + half) * run
        assert values.dtype == self.dtype and _blocks(values.shape[1]) == matrix.shape[1]
        assert (columns < len(matrix) * BLOCK).all()
        self._device.pack(matrix, columns, values.contiguous())

    def kv_cache(self, layers: int, pages: int, heads: int, head_dim: int) -> list[Tensor]:
        return list(self._allocate(layers, pages, heads, 2, _blocks(head_dim), BLOCK * BLOCK))

    def pages_equal(self, cache: Sequence[Tensor], first: int, second: int) -> bool:
        layers = (layer.view(torch.int16) for layer in cache)
        return all(torch.equal(layer[first], layer[second]) for layer in layers)

    def _allocate(self, *shape: int) -> Tensor:
        """Zeros that take memory only once written, in huge pages where the system has them."""
        size = math.prod(shape) * self.dtype.itemsize
        if size == 0:
            return torch.zeros(shape, dtype=self.dtype)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=self.dtype).view(shape)

    def record(self, ops: Callable[[], None]) -> Replay:
        self._program = program = _kernels.Program(self._device)
        try:
            ops()
        finally:
            del self._program
        return program

    def clear(self, buffer: Tensor) -> None:
        assert buffer.stride(0) == _blocks(buffer.shape[1]) * BLOCK
        self._program.clear(buffer)

    def select_rows(self, source: Tensor, indices: Tensor, out: Tensor) -> None:
        assert source.dtype == out.dtype and source.shape[1] == out.shape[1]
        self._program.select_rows(source, indices, out)

    def embed(self, tokens: Tensor, table: Tensor, ids: range, out: Tensor) -> None:
        assert table.shape[:2] == (_blocks(len(ids)), _blocks(out.shape[1]))
        self._program.embed(tokens, table, ids.start, len(ids), out)

    def add_norm(
        self, residual: Tensor, delta: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        assert residual.dtype == weight.dtype == torch.float32
        assert delta.dtype == out.dtype == self.dtype
        self._program.add_norm(residual, delta, weight, eps, out)

    def linear(self, x: Tensor, matrix: Tensor, out: Tensor) -> None:
        self._linear(x, matrix, False, out)

    def gated_linear(self, x: Tensor, matrix: Tensor, out: Tensor) -> None:
        self._linear(x, matrix, True, out)

    def _linear(self, x: Tensor, matrix: Tensor, gated: bool, out: Tensor) -> None:
        assert x.dtype == self.dtype
        assert matrix.shape[:2] == (_blocks(out.shape[1] * (1 + gated)), _blocks(x.shape[1]))
        # Whole panels are written, so `out` must end at a panel's edge or in the padding.
        assert int(out.storage_offset()) % BLOCK == 0 or len(matrix) == 0
        if len(matrix):
            self._program.linear(x, matrix, gated, out)

    def rope(self, heads: Tensor, table: Tensor, positions: Tensor) -> None:
        assert heads.dtype == table.dtype == torch.float32
        self._program.rope(heads, table, positions)

    def store_kv(
        self, keys: Tensor, values: Tensor, cache: Tensor, head_dim: int, batch: Batch
    ) -> None:
        assert keys.shape[1] == values.shape[1] == cache.shape[1] * head_dim
        self._program.store_kv(keys, values, cache, head_dim, batch)

    def attention(
        self,
        queries: Tensor,
        cache: Tensor,
        head_dim: int,
        batch: Batch,
        group: int,
        first_head: int,
        out: Tensor,
    ) -> None:
        assert queries.shape[1] == out.shape[1]
        self._program.attention(queries, cache, head_dim, batch, group, first_head % group, out)

    def all_gather(self, buffer: Tensor, columns: Sequence[range]) -> None:
        if self._peers is not None:
            edges = [0, *(part.stop * buffer.itemsize for part in columns)]
            self._peers.all_gather(self._program, buffer, edges)

    def all_merge(self, buffer: Tensor) -> None:
        if self._peers is not None:
            self._peers.all_merge(self._program, buffer)

    def sampler(self, sampling: Sampling, prompt_length: int) -> object:
        return _kernels.Sampler(
            sampling.temperature,
            sampling.top_k,
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
            sampling.seed,
            sampling.choice_index,
            prompt_length,
            sampling.typical_p,
            dict(sampling.logit_bias),
        )

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Pending:
        assert len(draws) <= len(logits)
        scored = [
            ScoredToken(id=token, logprob=logprob, top_ids=top_ids, top_logprobs=top_logprobs)
            for token, logprob, top_ids, top_logprobs in self._device.sample(logits, draws)
        ]
        return lambda: scored

    def finish(self) -> None:
        """Every op has finished when it returns."""


def choose_kernels(wanted: str, dtype: torch.dtype) -> str:
    """The fastest kernels, or the wanted ones, if this processor gives them the portable bits.

    The bfloat16 dot instruction matches plain multiply-adds only where it follows Intel's
    specification to the letter, so that is checked, not assumed.
    """
    expected = _sample_product("portable", dtype)
    usable = [
        name
        for name in _kernels.instruction_sets()
        if torch.equal(_sample_product(name, dtype), expected)
    ]
    if wanted not in ("auto", *usable):
        raise ShardError(
            f"This processor cannot run the {wanted} kernels with the right bits. "
            f"Set --cpu-kernels to one of: auto, {', '.join(usable)}."
        )
    return usable[0] if wanted == "auto" else wanted


def _sample_product(kernels: str, dtype: torch.dtype) -> Tensor:
    backend, size = CpuBackend(dtype, kernels), 4 * BLOCK
    x, weight = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    matrix, out = backend.matrix(size, size), backend.buffer(size, size, torch.float32)
    backend.write_columns(matrix, 0, weight, None)
    backend.record(lambda: backend.linear(x, matrix, out))(size)
    return out


def _blocks(size: int) -> int:
    return -(-size // BLOCK)
