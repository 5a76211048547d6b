// Measures this machine's limits on all its threads: multiply-adds a second, and the bytes a
// second that an update in place reads and writes, for each buffer size in MiB that is given.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 8;
#elif defined(__AVX__)
constexpr int kLanes = 4;
#else
constexpr int kLanes = 2;
#endif
typedef double Vector __attribute__((vector_size(8 * kLanes)));

template <class Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int round = 0; round < 7; ++round) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; ++thread) running.emplace_back(work, thread);
    for (std::thread& thread : running) thread.join();
    best = std::min(
        best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main(int count, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  volatile double factor = 0.999, sink = 0;
  constexpr long kSteps = 5'000'000, kChains = 12;
  double seconds = best_seconds(threads, [&](int) {
    Vector chains[kChains], a = factor - Vector{};
    for (int i = 0; i < kChains; ++i) chains[i] = a * double(i);
    for (long step = 0; step < kSteps; ++step) {
      for (Vector& chain : chains) chain = chain * a + a;
    }
    for (Vector& chain : chains) sink = sink + chain[0];
  });
  std::printf("%g\n", double(threads) * kSteps * kChains * kLanes / seconds);

  for (int i = 2; i < count; ++i) {
    const size_t bytes = std::atof(arguments[i]) * (1 << 20), share = bytes / 8 / threads;
    const size_t sweeps = std::max<size_t>(1, (256 << 20) / bytes);
    std::vector<double> buffer(bytes / 8, 1);
    seconds = best_seconds(threads, [&](int thread) {
      for (size_t sweep = 0; sweep < sweeps; ++sweep) {
        const double a = factor;
        for (size_t at = thread * share; at < (thread + 1) * share; ++at) buffer[at] *= a;
      }
    });
    std::printf("%g\n", 2.0 * bytes * sweeps / seconds);
  }
}
