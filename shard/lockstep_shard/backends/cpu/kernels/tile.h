// The one routine that multiplies: a few rows times 32 columns. Linear layers and both of
// attention's products use it.
//
// Each output is one float32 accumulation over k in the order 1, 0, 3, 2, ..., which is the order
// of the bfloat16 dot instruction. Rows and columns are spread over registers and lanes; k never
// is. So an output's bits cannot depend on the tile that it falls in.
#pragma once

#include <type_traits>

#include "functions.h"

namespace lockstep {
namespace {

constexpr int kPairs = kBlock / 2;

// bfloat16 keeps k and k + 1 in one 32-bit lane, which a mask and a shift take apart.
template <Format F>
INLINE int block_index(int k, int column) {
  return F == Format::bfloat16 ? (k / 2 * kBlock + column) * 2 + k % 2 : k * kBlock + column;
}

template <Format F>
constexpr bool kUsesPairDot = kHasPairDot&& F == Format::bfloat16;

// The left-hand side holds 16-bit values, widened beforehand unless the processor takes them as is.
template <Format F>
using Operand = std::conditional_t<kUsesPairDot<F>, Half, float>;

template <Format F>
INLINE void store_operands(Operand<F>* to, Halves values) {
  if constexpr (kUsesPairDot<F>) {
    store(to, values);
  } else {
    store(to, widen<F>(values));
  }
}

// Splits rows into tiles of nearly equal height.
struct Tiling {
  int rows, count = divide_up(rows, kTileRows);
  int least = rows / count, taller = rows % count;
  int start(int tile) const { return tile * least + min(tile, taller); }
  int height(int tile) const { return least + (tile < taller); }
};

// A tile's operands are in the order [k / 32][row][k % 32].
INLINE unsigned operand_index(unsigned height, unsigned row, unsigned k) {
  return (k / kBlock * height + row) * kBlock + k % kBlock;
}

INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// A block of the right-hand side, and memory to prefetch while it is read: 128 bytes for each pair
// of k, starting at `ahead` and then `ahead_step` bytes further each time.
struct Source {
  const Half* block;
  const void* ahead;
  int ahead_step;
};

template <Format F, int Height, int Vectors>
INLINE void accumulate_pair(Floats (&sums)[Height][Vectors], const Operand<F>* x, const Half* w) {
  if constexpr (kUsesPairDot<F>) {
    UNROLL for (int row = 0; row < Height; ++row) {
      const Words pair = Words{} + load<uint32_t>(x + row * kBlock);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = pair_dot(pair, load<Words>(w + 2 * v * kLanes), sums[row][v]);
      }
    }
  } else {
    UNROLL for (int k = 1; k >= 0; --k) {
      Floats weights[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        if constexpr (F == Format::bfloat16) {
          const Words pairs = load<Words>(w + 2 * v * kLanes);
          weights[v] = k ? upper_halves(pairs) : (Floats)(pairs << 16);
        } else {
          weights[v] = widen<F>(load<Halves>(w + k * kBlock + v * kLanes));
        }
      }
      UNROLL for (int row = 0; row < Height; ++row) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          add_product(sums[row][v], x[row * kBlock + k], weights[v], row % 3 == 0);
        }
      }
    }
  }
}

// As many of the 32 columns as the registers hold at once, in vectors.
constexpr int vectors_for(int height) {
  int vectors = kBlock / kLanes;
  while (vectors * height > kAccumulators) vectors /= 2;
  return vectors;
}

template <Format F, int Height, class SourceOf>
[[gnu::noinline]] void multiply_rows(const Operand<F>* x, int pairs, SourceOf source_of, float* out,
                                     int out_stride, bool resume) {
  constexpr int kVectors = vectors_for(Height);
  for (int column = 0; column < kBlock; column += kVectors * kLanes) {
    Floats sums[Height][kVectors];
    UNROLL for (int row = 0; row < Height; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = resume ? load(out + row * out_stride + column + v * kLanes) : Floats{};
      }
    }
    for (int chunk = 0; chunk * kPairs < pairs; ++chunk) {
      const Source source = source_of(chunk);
      const Half* w = source.block + block_index<F>(0, column);
      const char* ahead = static_cast<const char*>(source.ahead);
      const Operand<F>* pair = x + chunk * Height * kBlock;
      const Operand<F>* end = pair + 2 * min(kPairs, pairs - chunk * kPairs);
      const Operand<F>* next_chunk = pair + Height * kBlock;
      for (; pair != end; pair += 2, w += 2 * kBlock, ahead += source.ahead_step) {
        prefetch_to_l2(ahead);
        prefetch_to_l2(ahead + 64);
        // A tall tile's operands outgrow the L1 cache.
        if (Height > 2) __builtin_prefetch(next_chunk);
        if (Height * sizeof(Operand<F>) > 32) __builtin_prefetch(next_chunk + Height);
        next_chunk += 2 * Height;
        accumulate_pair<F>(sums, pair, w);
      }
    }
    UNROLL for (int row = 0; row < Height; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out + row * out_stride + column + v * kLanes, sums[row][v]);
      }
    }
  }
}

// out[height][32] = x times the blocks source_of(0), source_of(1), ..., over `pairs` pairs of k.
// With `resume`, the accumulations go on from the values in `out`.
template <Format F, int Height = kTileRows, class SourceOf>
INLINE void multiply_tile(int height, const Operand<F>* x, int pairs, SourceOf source_of,
                          float* out, int out_stride, bool resume) {
  if (height == Height) {
    multiply_rows<F, Height>(x, pairs, source_of, out, out_stride, resume);
  } else if constexpr (Height > 1) {
    multiply_tile<F, Height - 1>(height, x, pairs, source_of, out, out_stride, resume);
  }
}

}  // namespace
}  // namespace lockstep
