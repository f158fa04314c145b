"""Linear layers on tensor cores. Tiles divide rows and columns, and never k."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lockstep_shard.backends.cuda.common import LOG2E, dot, launch, narrow


class Tile(NamedTuple):
    rows: int
    # A gated layer has half of them in its gate.
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def shared_bytes(self) -> int:
        return 2 * self.stages * (self.rows + self.columns) * self.depth


# Its bits are the right ones. Hopper multiplies tiles of 64 rows and more with another instruction
# than smaller ones, so if the two should differ, it is the small tiles that go.
REFERENCE = Tile(64, 32, 128, warps=4, stages=4)
TILES = (
    Tile(16, 32, 128, warps=2, stages=6),
    Tile(16, 64, 128, warps=4, stages=4),
    REFERENCE,
    Tile(64, 128, 64, warps=4, stages=4),
    Tile(128, 128, 64, warps=8, stages=3),
    Tile(128, 256, 64, warps=8, stages=3),
)


def choose(tiles: Sequence[Tile], rows: int, columns: int, processors: int) -> Tile:
    """The largest tile that leaves no processor idle. Only the power of 2 of `rows` counts."""
    rows = triton.next_power_of_2(rows)

    def programs(tile: Tile) -> int:
        return int(triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns))

    # Tiles of 16 rows would each read the weights again.
    fitting = [
        tile for tile in tiles if (tile.rows <= 16) == (rows <= 16) and tile.rows <= max(rows, 64)
    ]
    fitting = fitting or [REFERENCE]
    busy = [tile for tile in fitting if programs(tile) >= 0.9 * processors]
    return (
        max(busy, key=lambda tile: tile.rows * tile.columns) if busy else max(fitting, key=programs)
    )


def linear(tile: Tile, x: Tensor, matrix: Tensor, out: Tensor, rows: int) -> None:
    """`matrix` is [1, columns, depth], or for a gated layer [2, columns, depth]."""
    width = tile.columns // len(matrix)
    launch(
        _linear,
        (triton.cdiv(rows, tile.rows), triton.cdiv(out.shape[1], width)),
        *(x, x.stride(0), matrix, matrix.stride(1), matrix.shape[1], out, out.stride(0)),
        *(rows, out.shape[1], x.shape[1]),
        GATED=len(matrix) == 2,
        ROWS=tile.rows,
        COLUMNS=width,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    first_up: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Rows vary fastest between programs, so those that run together read the same weights.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    k = tl.arange(0, DEPTH)
    # Past the edge, the last row or column is read again and not stored.
    inputs = x + tl.minimum(row, rows - 1)[:, None] * x_stride + k[None, :]
    read = tl.minimum(column, columns - 1)[None, :]
    gates = weights + read * weight_stride + k[:, None]
    ups = weights + (read + first_up) * weight_stride + k[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    up = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        inside = k < depth - start
        a = tl.load(inputs + start, inside[None, :], 0.0)
        sums = dot(a, tl.load(gates + start, inside[:, None], 0.0), sums)
        if GATED:
            up = dot(a, tl.load(ups + start, inside[:, None], 0.0), up)
    if GATED:
        sums = sums / (1 + tl.exp2(-sums * LOG2E)) * up
    stored = (row < rows)[:, None] & (column < columns)[None, :]
    place = out + row[:, None] * out_stride + column[None, :]
    tl.store(place, narrow(sums, out.dtype.element_ty), stored)
