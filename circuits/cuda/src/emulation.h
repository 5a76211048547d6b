// Runs a grid on the host, for tests. Each thread of a block is a coroutine.
//
// A warp runs as far as it can before the next one starts, and so does each thread within it.
// No card would let one get further ahead, so a missing barrier changes the result.
//
//   ADJOINT_THREAD_ORDER   0 takes blocks, warps and threads upward, 1 downward, others shuffle
//   ADJOINT_SKIP_BARRIER   "file.h:line" leaves that barrier out, to test the tests
//   ADJOINT_SHARED_BYTES   the shared memory that the card gives a block; by default an H100's
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

#define DEVICE inline
#define UNROLL
#define NO_UNROLL

namespace adjoint {
namespace emulation {

inline size_t shared_bytes() {
  const char* given = getenv("ADJOINT_SHARED_BYTES");
  return given ? atol(given) : 227 << 10;
}

inline constexpr size_t kStackBytes = 64 << 10;

enum class Waits { kNothing, kWarp, kBlock, kFinished };

struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Waits waits;
  int line;  // of the barrier that it waits at
  double sent, received;
  int mask;
};

class Block {
 public:
  Block(Grid grid, std::function<void()> body)
      : threads(grid.threads), shared(grid.shared_bytes), body_(std::move(body)) {
    const char *order = getenv("ADJOINT_THREAD_ORDER"), *skip = getenv("ADJOINT_SKIP_BARRIER");
    random_.seed(order_ = order ? atoi(order) : 0);
    if (skip) skipped = skip;
  }

  void run_grid(int64_t blocks) {
    running = this;
    for (uint32_t block : in_order(blocks)) index = block, run();
  }

  void wait(Waits what) {
    Thread& own = threads[thread];
    own.waits = what;
    [[maybe_unused]] void* frames = nullptr;
    __sanitizer_start_switch_fiber(what == Waits::kFinished ? nullptr : &frames, home_stack_,
                                   home_bytes_);
    swapcontext(&own.context, &home_);
    __sanitizer_finish_switch_fiber(frames, &home_stack_, &home_bytes_);
  }

  static inline thread_local Block* running;
  std::vector<Thread> threads;
  std::vector<char> shared;
  uint32_t index, thread;
  std::string skipped;

 private:
  static void start() {
    __sanitizer_finish_switch_fiber(nullptr, &running->home_stack_, &running->home_bytes_);
    running->body_();
    running->wait(Waits::kFinished);
  }

  std::vector<uint32_t> in_order(size_t count) {
    std::vector<uint32_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    if (order_ == 1) std::reverse(numbers.begin(), numbers.end());
    if (order_ > 1) std::shuffle(numbers.begin(), numbers.end(), random_);
    return numbers;
  }

  void run() {
    std::fill(shared.begin(), shared.end(), char(-1));  // NaN, in either precision
    for (Thread& one : threads) {
      getcontext(&one.context);
      one.context.uc_stack = {one.stack.get(), 0, kStackBytes};
      makecontext(&one.context, start, 0);
    }
    do {
      for (uint32_t warp : in_order(threads.size() / kWarp)) run_warp(warp * kWarp);
      require_together(0, threads.size());
    } while (threads[0].waits != Waits::kFinished);
  }

  void run_warp(uint32_t first) {
    std::vector<uint32_t> order = in_order(kWarp);
    do {
      for (uint32_t member : order) resume(first + member);
      require_together(first, kWarp);
      if (threads[first].waits != Waits::kWarp) return;
      for (uint32_t i = first; i < first + kWarp; ++i) {
        threads[i].received = threads[i ^ threads[i].mask].sent;
      }
    } while (true);
  }

  void resume(uint32_t number) {
    Thread& one = threads[thread = number];
    one.line = 0;
    [[maybe_unused]] void* frames = nullptr;
    __sanitizer_start_switch_fiber(&frames, one.stack.get(), kStackBytes);
    swapcontext(&home_, &one.context);
    __sanitizer_finish_switch_fiber(frames, nullptr, nullptr);
  }

  // On a card this would hang, or be undefined.
  void require_together(size_t first, size_t count) const {
    for (size_t i = first; i < first + count; ++i) {
      if (threads[i].waits != threads[first].waits || threads[i].line != threads[first].line) {
        throw std::runtime_error("threads wait at different barriers or exchanges");
      }
    }
  }

  std::function<void()> body_;
  int order_;
  std::mt19937 random_;
  ucontext_t home_{};
  const void* home_stack_ = nullptr;
  size_t home_bytes_ = 0;
};

}  // namespace emulation

inline uint32_t thread_index() { return emulation::Block::running->thread; }
inline uint32_t thread_count() { return emulation::Block::running->threads.size(); }
inline uint32_t block_index() { return emulation::Block::running->index; }
inline char* shared_memory() { return emulation::Block::running->shared.data(); }
inline int lowest_bit(uint32_t bits) { return __builtin_ffs(bits) - 1; }
inline bool parity(uint64_t bits) { return __builtin_parityll(bits); }
inline uint32_t opaque(uint32_t value) { return value; }

inline void barrier(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulation::Block& block = *emulation::Block::running;
  if (!block.skipped.empty()) {
    const char* slash = strrchr(file, '/');
    if (block.skipped == (slash ? slash + 1 : file) + (":" + std::to_string(line))) return;
  }
  block.threads[block.thread].line = line;
  block.wait(emulation::Waits::kBlock);
}

template <class T>
T exchange(T value, int mask, int line = __builtin_LINE()) {
  emulation::Block& block = *emulation::Block::running;
  emulation::Thread& own = block.threads[block.thread];
  own.sent = value, own.mask = mask, own.line = line;
  block.wait(emulation::Waits::kWarp);
  return T(own.received);
}

template <class T>
Complex<T> load_once(const Complex<T>* from) {
  return *from;
}

}  // namespace adjoint
