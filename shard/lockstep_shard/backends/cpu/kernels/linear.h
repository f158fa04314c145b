// Linear layers. A task is a band of rows times a few panels of columns.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace lockstep {
namespace {

// A band's operands for one stretch of k stay in the L2 cache while the weights stream past them.
// Between stretches the sums rest in memory, which changes no bit.
constexpr int kBandTiles = 96 / kTileRows;
constexpr int kStretchChunks = 32;
constexpr int kTaskPanels = 4;

template <Format F>
void pack(Matrix matrix, const int32_t* columns, Rows<Half> source, int rows) {
  for (int row = 0; row < rows; ++row) {
    Half* block = matrix.blocks + ptrdiff_t(columns[row] / kBlock) * matrix.chunks * kBlockSize +
                  block_index<F>(0, columns[row] % kBlock);
    const Half* from = source[row];
    int k = 0;
    for (; k + kBlock <= source.width; k += kBlock, block += kBlockSize) {
      UNROLL for (int i = 0; i < kBlock; ++i) block[block_index<F>(i, 0)] = from[k + i];
    }
    for (; k < source.width; ++k) block[block_index<F>(k % kBlock, 0)] = from[k];
  }
}

template <Format F>
void write_output(const Linear& op, int row, int panel, const float* sums) {
  constexpr int kGates = kBlock / 2;
  Half* halves = reinterpret_cast<Half*>(op.out[row]);
  switch (op.output) {
    case Linear::Output::float32:
      std::memcpy(op.out[row] + panel * kBlock * sizeof(float), sums, kBlock * sizeof(float));
      break;
    case Linear::Output::half:
      for (int i = 0; i < kBlock; i += kLanes) {
        store(halves + panel * kBlock + i, narrow<F>(load(sums + i)));
      }
      break;
    case Linear::Output::gated:
      for (int i = 0; i < kGates; i += kLanes) {
        store(halves + panel * kGates + i,
              narrow<F>(silu(load(sums + i)) * load(sums + kGates + i)));
      }
      break;
  }
}

// One tile of rows waits for memory, which is faster when read in many places at once. So while
// one window of the weights is multiplied, the next is prefetched in 16 streams.
template <Format F>
void lone_tile_task(const Linear& op, const Operand<F>* x, int height, int panel) {
  alignas(64) float sums[kTileRows][kBlock];
  const int chunks = op.weight.chunks;
  const Half* blocks = op.weight.blocks + ptrdiff_t(panel) * chunks * kBlockSize;
  const uintptr_t window = height <= 6 ? 64 << 10 : 32 << 10;
  auto source_of = [=](int chunk) {
    const Half* block = blocks + chunk * kBlockSize;
    const uintptr_t offset = uintptr_t(block) & (window - 1);
    const uintptr_t next = uintptr_t(block) - offset + window;
    return Source{block, reinterpret_cast<void*>(next + offset / kPairs), int(window / kPairs)};
  };
  multiply_tile<F>(height, x, chunks * kPairs, source_of, sums[0], kBlock, false);
  for (int row = 0; row < height; ++row) write_output<F>(op, row, panel, sums[row]);
}

template <Format F>
void band_task(const Linear& op, const Operand<F>* x, Tiling tiling, int first_tile, int end_tile,
               int first_panel, int end_panel) {
  alignas(64) float sums[kTaskPanels][kBandTiles * kTileRows][kBlock];
  const int chunks = op.weight.chunks, tiles = end_tile - first_tile;
  const int first_row = tiling.start(first_tile);
  const int stretch = divide_up(chunks, divide_up(chunks, kStretchChunks));
  const int share = divide_up(2 * kBlock, tiles);
  auto blocks_at = [&](int panel, int chunk) {
    return op.weight.blocks + (ptrdiff_t(panel) * chunks + chunk) * kBlockSize;
  };

  for (int start = 0; start < chunks; start += stretch) {
    const int length = min(stretch, chunks - start);
    const bool last = start + length == chunks;
    for (int panel = first_panel; panel < end_panel; ++panel) {
      const Half* blocks = blocks_at(panel, start);
      const Half* next = panel + 1 < end_panel ? blocks_at(panel + 1, start)
                         : last                ? blocks_at(end_panel, 0)
                                               : blocks_at(first_panel, start + length);
      for (int tile = first_tile; tile < end_tile; ++tile) {
        const int row = tiling.start(tile), height = tiling.height(tile);
        // The tiles each prefetch a share of the blocks that come next.
        const Half* ahead = next + (tile - first_tile) * length * kPairs * share;
        auto source_of = [=](int chunk) {
          return Source{blocks + chunk * kBlockSize, ahead + chunk * kPairs * share,
                        share * int(sizeof(Half))};
        };
        auto* tile_sums = &sums[panel - first_panel][row - first_row];
        multiply_tile<F>(height, x + (ptrdiff_t(row) * chunks + start * height) * kBlock,
                         length * kPairs, source_of, tile_sums[0], kBlock, start > 0);
        for (int i = 0; last && i < height; ++i) write_output<F>(op, row + i, panel, tile_sums[i]);
      }
    }
  }
}

template <Format F>
void linear(ThreadPool& pool, const Linear& op, int rows) {
  const int depth = op.weight.chunks * kBlock, panels = op.weight.panels;
  const Tiling tiling{rows};
  auto* x = static_cast<Operand<F>*>(pool.scratch(size_t(rows) * depth * sizeof(Operand<F>)));
  pool.parallel_for(tiling.count, [&](int tile) {
    const int first_row = tiling.start(tile), height = tiling.height(tile);
    Operand<F>* operands = x + ptrdiff_t(first_row) * depth;
    for (int row = 0; row < height; ++row) {
      const Half* from = op.x[first_row + row];
      for (int k = 0; k < depth; k += kLanes) {
        store_operands<F>(operands + operand_index(height, row, k), load<Halves>(from + k));
      }
    }
  });

  if (tiling.count == 1) {
    pool.parallel_for(panels, [&](int panel) { lone_tile_task<F>(op, x, rows, panel); });
    return;
  }
  // Small tasks even out the threads' loads. Larger ones pay only where a task must reload its
  // band's operands, because they do not all fit in the cache.
  const int bands = divide_up(tiling.count, kBandTiles);
  const bool reloads =
      min(rows, kBandTiles * kTileRows) * depth > kBandTiles * kTileRows * kStretchChunks * kBlock;
  const int width = reloads ? max(1, min(kTaskPanels, bands * panels / (6 * pool.size()))) : 1;
  const int groups = divide_up(panels, width);
  pool.parallel_for(bands * groups, [&](int task) {
    const int band = task / groups, panel = task % groups * width;
    band_task<F>(op, x, tiling, band * tiling.count / bands, (band + 1) * tiling.count / bands,
                 panel, min(panels, panel + width));
  });
}

}  // namespace
}  // namespace lockstep
