"""The kernels that give each row a program of its own, whose shape the model alone decides."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep_shard.backends.cuda.common import launch, narrow


def embed(tokens: Tensor, table: Tensor, ids: range, out: Tensor, rows: int) -> None:
    arguments = tokens, table, table.stride(1), ids.start, len(ids), out, out.stride(0)
    launch(_embed, (rows,), *arguments, **_whole_row(out))


def add_norm(
    residual: Tensor, delta: Tensor, weight: Tensor, eps: float, out: Tensor, rows: int
) -> None:
    arguments = residual, delta, weight, eps, out, out.stride(0)
    assert residual.stride(0) == delta.stride(0) == out.stride(0)
    launch(_add_norm, (rows,), *arguments, **_whole_row(out))


def rope(heads: Tensor, table: Tensor, positions: Tensor, rows: int) -> None:
    half, pairs = table.shape[1] // 2, heads.shape[1] // 2
    grid = (rows, triton.cdiv(pairs, 512))
    launch(_rope, grid, heads, heads.stride(0), table, positions, pairs, HALF=half, BLOCK=512)


def _whole_row(buffer: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(buffer.shape[1])
    return {"WIDTH": buffer.shape[1], "BLOCK": block, "num_warps": min(16, max(1, block // 512))}


@triton.jit
def _embed(
    tokens: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    first_id: tl.tensor,
    num_ids: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    local = tl.load(tokens + row).to(tl.int64) - first_id
    mine = (local >= 0) & (local < num_ids)
    found = tl.load(table + local * table_stride + i, (i < WIDTH) & mine, 0.0)
    tl.store(out + row * out_stride + i, found, i < WIDTH)


@triton.jit
def _add_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * stride + i, i < WIDTH
    x = tl.load(residual + at, inside, 0.0) + tl.load(delta + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, x, inside)
    scale = 1 / tl.sqrt(tl.sum(x * x) / WIDTH + eps)
    normed = x * scale * tl.load(weight + i, inside, 0.0)
    tl.store(out + at, narrow(normed, out.dtype.element_ty), inside)


@triton.jit
def _rope(
    heads: tl.tensor,
    stride: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    pairs: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, pair = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < pairs
    angle = table + tl.load(positions + row).to(tl.int64) * 2 * HALF + pair % HALF
    cos, sin = tl.load(angle), tl.load(angle + HALF)
    at = heads + row * stride + pair // HALF * 2 * HALF + pair % HALF
    low, high = tl.load(at, inside), tl.load(at + HALF, inside)
    tl.store(at, low * cos - high * sin, inside)
    tl.store(at + HALF, high * cos + low * sin, inside)
