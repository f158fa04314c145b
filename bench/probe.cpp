// Measures what this machine can do at best, and prints it as one line of JSON.
// Compile it for the machine with contraction on, and give it the number of threads.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

// There must be enough independent sums to hide the latency, and few enough to stay in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kSums = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 24;
#else
constexpr int kLanes = 4, kSums = 12;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes)));

// Far more than any cache holds.
constexpr size_t kBytes = size_t{2} << 30;
constexpr size_t kPrefetchBytes = 2048;
constexpr long kRounds = 5'000'000;
constexpr int kTrials = 4;

// Keeps the compiler from knowing the inputs or dropping the results.
thread_local volatile float opaque = 0.5f;

// The least time in which all threads finish `work(thread)`.
template <class Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; ++thread) running.emplace_back(work, thread);
    for (auto& thread : running) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  return best;
}

void consume(const Vector& sum) {
  for (int lane = 0; lane < kLanes; ++lane) opaque = sum[lane];
}

// Some CPUs read fastest from one place at a time, others from several.
template <int kStreams>
double read_rate(const char* memory, int threads) {
  const size_t length = kBytes / threads / kStreams / sizeof(Vector);
  const double seconds = best_seconds(threads, [=](int thread) {
    const Vector* start = reinterpret_cast<const Vector*>(memory) + thread * kStreams * length;
    Vector sums[kStreams] = {};
    for (size_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
      for (int stream = 0; stream < kStreams; ++stream) {
        const Vector* next = start + stream * length + i;
        __builtin_prefetch(next + kPrefetchBytes / sizeof(Vector), 0, 2);
        sums[stream] += *next;
      }
    }
    for (const Vector& sum : sums) consume(sum);
  });
  return threads * kStreams * length * sizeof(Vector) / seconds;
}

double bandwidth(int threads) {
  const size_t size = kBytes + kPrefetchBytes;
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    std::perror("Cannot map the memory to read");
    std::exit(1);
  }
#ifdef MADV_HUGEPAGE
  madvise(mapped, size, MADV_HUGEPAGE);
#endif
  char* memory = static_cast<char*>(mapped);
  // Unwritten pages are all one page of zeros. Each thread writes the part that it will read.
  const size_t part = kBytes / threads;
  best_seconds(threads, [=](int thread) { std::memset(memory + thread * part, 0x3c, part); });
  return std::max({read_rate<1>(memory, threads), read_rate<2>(memory, threads),
                   read_rate<4>(memory, threads), read_rate<8>(memory, threads)});
}

template <class Step>
double flops(int threads, int flops_per_lane, Step step) {
  const double seconds = best_seconds(threads, [=](int) {
    const Vector factor = Vector{} + opaque * 0.f + 0.5f;
    Vector sums[kSums];
#pragma GCC unroll 32
    for (Vector& sum : sums) sum = Vector{} + opaque;
    for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 32
      for (Vector& sum : sums) sum = step(sum, factor);
    }
#pragma GCC unroll 32
    for (const Vector& sum : sums) consume(sum);
  });
  return double(threads) * kRounds * kSums * kLanes * flops_per_lane / seconds;
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::fputs("Usage: probe THREADS\n", stderr);
    return 2;
  }
  std::printf("{\"bytes_per_second\": %.4g", bandwidth(threads));
  std::printf(", \"float32_flops\": %.4g",
              flops(threads, 2, [](Vector sum, Vector x) { return sum * x + x; }));
#ifdef __AVX512BF16__
  std::printf(", \"bfloat16_flops\": %.4g", flops(threads, 4, [](Vector sum, Vector x) {
                return Vector(_mm512_dpbf16_ps(__m512(sum), __m512bh(x), __m512bh(x)));
              }));
#endif
  std::puts("}");
}
