"""Finds out which of the kernels' faster variants give the right bits on this GPU."""

import logging

import numpy as np
import torch
from torch import Tensor

from lockstep_shard.backends.cuda import attention, linear
from lockstep_shard.backends.cuda.gpu import Gpu
from lockstep_shard.footprint import PAGE_SIZE

log = logging.getLogger(__name__)


def usable_tiles(gpu: Gpu, depth: int, halves: int, dtype: torch.dtype) -> list[linear.Tile]:
    """`halves` is 2 for a gated layer. Outputs are float32, in which any difference shows."""
    tiles = [tile for tile in linear.TILES if tile.shared_bytes <= gpu.shared_bytes]
    rows, columns = max(t.rows for t in tiles), max(t.columns for t in tiles) // halves
    x, matrix = _random(gpu, dtype, rows, depth), _random(gpu, dtype, halves, columns, depth)

    def product(tile: linear.Tile, rows: int, columns: int) -> Tensor:
        out = torch.zeros(rows, columns, device=gpu.device)
        linear.linear(tile, x, matrix, out, rows)
        return out

    expected, usable = product(linear.REFERENCE, rows, columns), []
    for tile in tiles:
        out = product(tile, tile.rows, tile.columns // halves)
        if torch.equal(out, expected[: len(out), : out.shape[1]]):
            usable.append(tile)
        else:
            log.warning(
                "%s changes the bits at a depth of %d on this GPU, and is not used.", tile, depth
            )
    return usable


def can_split(gpu: Gpu, dim: int, group: int, dtype: torch.dtype) -> bool:
    """Whether attention gives the same bits when other programs take other splits."""
    context = 2 * attention.SPLIT.value + PAGE_SIZE
    pages = context // PAGE_SIZE
    cache = _random(gpu, dtype, pages, 1, 2, PAGE_SIZE, -(-dim // 32) * 32)
    queries = _random(gpu, torch.float32, 1, group * dim)
    arrays = [context - 1], [0], range(pages), [0, 1]
    where = attention.Where(*(gpu.upload(np.array(array, np.int32)) for array in arrays))
    partials = torch.zeros(1, *attention.partials_shape(group, dim, context), device=gpu.device)
    whole, split = torch.zeros_like(queries), torch.zeros_like(queries)
    heads = attention.Heads(dim, group, 0)
    attention.attention(queries, cache, heads, where, whole, rows=1, runs=1)
    attention.attention(
        queries, cache, heads, where, split, rows=1, runs=1, partials=partials, parts=2
    )
    if not (same := torch.equal(whole, split)):
        log.warning("Split attention changes the bits on this GPU, and is not used.")
    return same


def _random(gpu: Gpu, dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator(gpu.device).manual_seed(shape[0])
    return torch.randn(shape, generator=generator, device=gpu.device).to(dtype)
