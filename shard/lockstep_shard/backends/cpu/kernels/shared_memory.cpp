#include "shared_memory.h"

#include <signal.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

namespace lockstep {

SharedMemoryGroup::SharedMemoryGroup(char* memory, size_t bytes, int rank, std::vector<int> pids,
                                     bool spin)
    : rank_(rank),
      pids_(std::move(pids)),
      spin_(spin),
      published_(reinterpret_cast<Counter*>(memory)),
      slots_(memory + pids_.size() * sizeof(Counter)),
      slot_bytes_(int((memory + bytes - slots_) / (2 * pids_.size()) / 64 * 64)) {}

// Each rank writes its two slots in turn. It can start on piece n + 2 only after every rank has
// published piece n + 1, and so has finished reading piece n.
char* SharedMemoryGroup::slot(int rank) const {
  return slots_ + size_t(2 * rank + piece_ % 2) * slot_bytes_;
}

void SharedMemoryGroup::wait_for(int rank) {
  waiting_ = true;
  while (!published_[rank].wait_past(piece_, spin_)) {
    if (kill(pids_[rank], 0) != 0 && errno == ESRCH) {
      throw std::runtime_error("rank " + std::to_string(rank) + " died during a collective");
    }
  }
  waiting_ = false;
}

// Cuts rows of up to `width` bytes into pieces that fit a slot. write(row, offset, size, to) and
// read(rank, row, offset, size, from) each move one row's part of a piece.
template <class Write, class Read>
void SharedMemoryGroup::exchange(int rows, int width, Write write, Read read) {
  const auto started = std::chrono::steady_clock::now();
  const int ranks = int(pids_.size());
  for (int offset = 0; offset < width; offset += slot_bytes_) {
    const int size = std::min(slot_bytes_, width - offset), piece_rows = slot_bytes_ / size;
    for (int first = 0; first < rows; first += piece_rows, ++piece_) {
      const int count = std::min(piece_rows, rows - first);
      for (int i = 0; i < count; ++i) write(first + i, offset, size, slot(rank_) + i * size);
      published_[rank_].add(1);
      for (int step = 1; step < ranks; ++step) {
        const int rank = (rank_ + step) % ranks;
        wait_for(rank);
        for (int i = 0; i < count; ++i) read(rank, first + i, offset, size, slot(rank) + i * size);
      }
    }
  }
  spent_ += std::chrono::steady_clock::now() - started;
}

void SharedMemoryGroup::all_gather(Rows<char> buffer, int rows, const std::vector<int>& edges) {
  int widest = 0;
  for (size_t rank = 0; rank < pids_.size(); ++rank) {
    widest = std::max(widest, edges[rank + 1] - edges[rank]);
  }
  auto owned = [&](int rank, int offset, int size) {
    return std::clamp(edges[rank + 1] - edges[rank] - offset, 0, size);
  };
  exchange(
      rows, widest,
      [&](int row, int offset, int size, char* to) {
        std::memcpy(to, buffer[row] + edges[rank_] + offset, owned(rank_, offset, size));
      },
      [&](int rank, int row, int offset, int size, const char* from) {
        std::memcpy(buffer[row] + edges[rank] + offset, from, owned(rank, offset, size));
      });
}

void SharedMemoryGroup::all_merge(Rows<char> buffer, int rows) {
  exchange(
      rows, buffer.width,
      [&](int row, int offset, int size, char* to) { std::memcpy(to, buffer[row] + offset, size); },
      [&](int, int row, int offset, int size, const char* from) {
        char* to = buffer[row] + offset;
        for (int i = 0; i < size; ++i) to[i] |= from[i];
      });
}

}  // namespace lockstep
