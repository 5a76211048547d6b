// The FFI handlers that launch any generated kernel. A kernel is registered under a key, and takes
// a pointer to each operand and each result. The last result holds the threads' workspaces.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define ADJOINT_EXPORT extern "C" __attribute__((visibility("default")))

namespace ffi = xla::ffi;

namespace {

using HostKernel = void (*)(void* const* buffers, int64_t first, int64_t stop, int64_t slot);
// The driver's cuLaunchKernel. It is handed in, so that this builds with no CUDA toolkit.
using LaunchKernel = int (*)(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned,
                             unsigned, unsigned shared_bytes, void* stream, void** arguments,
                             void** extra);

struct Entry {
  void* kernel = nullptr;
  LaunchKernel launch = nullptr;
};

std::mutex registry_lock;
std::unordered_map<int64_t, Entry> registry;

Entry find(int64_t key) {
  std::lock_guard guard(registry_lock);
  auto found = registry.find(key);
  return found == registry.end() ? Entry() : found->second;
}

ffi::Error unknown_kernel() {
  return ffi::Error::Internal(
      "adjoint: this program was compiled by another process, which built a kernel for it. Compile "
      "it again, save it with jax.export, or solve with Options(backend=\"xla\")");
}

std::vector<void*> pointers(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<void*> found;
  for (size_t i = 0; i < operands.size(); ++i) {
    found.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    found.push_back((*results.get<ffi::AnyBuffer>(i))->untyped_data());
  }
  return found;
}

// XLA maps a large result afresh at each call. In small pages, the faults can outlast the work.
void prefer_huge_pages(ffi::RemainingRets results) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  for (size_t i = 0; i < results.size(); ++i) {
    ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    auto start = reinterpret_cast<uintptr_t>(result.untyped_data());
    uintptr_t first = (start + kPage - 1) & -kPage, stop = (start + result.size_bytes()) & -kPage;
    if (first < stop) madvise(reinterpret_cast<void*>(first), stop - first, MADV_HUGEPAGE);
  }
#endif
}

// Samples differ in cost, so each worker takes a few at a time.
struct Queue {
  HostKernel kernel;
  std::vector<void*> buffers;
  int64_t samples, share;
  std::atomic<int64_t> taken{0}, done{0};

  void work(int64_t slot) {
    for (int64_t first; (first = taken.fetch_add(share)) < samples;) {
      int64_t stop = std::min(first + share, samples);
      kernel(buffers.data(), first, stop, slot);
      done += stop - first;
    }
  }
};

// The caller works too, and waits for samples and not for workers, so a busy pool cannot block it.
ffi::Error on_host(ffi::ThreadPool pool, int64_t key, int64_t samples, int64_t slots,
                   ffi::RemainingArgs operands, ffi::RemainingRets results) {
  auto queue = std::make_shared<Queue>();
  queue->kernel = reinterpret_cast<HostKernel>(find(key).kernel);
  if (!queue->kernel) return unknown_kernel();
  int64_t workers = std::clamp<int64_t>(pool.num_threads(), 1, slots);
  prefer_huge_pages(results);
  queue->buffers = pointers(operands, results);
  queue->samples = samples;
  queue->share = std::max<int64_t>(samples / (64 * workers), 1);
  for (int64_t slot = 1; slot < workers; ++slot) pool.Schedule([queue, slot] { queue->work(slot); });
  queue->work(0);
  while (queue->done.load() < samples) std::this_thread::yield();
  return ffi::Error::Success();
}

// One warp, so that a few thousand samples spread over all of a card's multiprocessors.
constexpr unsigned kBlock = 32;

}  // namespace

ADJOINT_EXPORT void adjoint_register(int64_t key, void* kernel, LaunchKernel launch) {
  std::lock_guard guard(registry_lock);
  registry[key] = {kernel, launch};
}

// Returns the driver's status, or -1 if the key is not known.
ADJOINT_EXPORT int adjoint_launch(int64_t key, void* stream, void** buffers, int64_t samples,
                                  int64_t slots) {
  Entry entry = find(key);
  if (!entry.launch) return -1;
  void* arguments[] = {buffers, &samples, &slots};
  unsigned blocks = (slots + kBlock - 1) / kBlock;
  return entry.launch(entry.kernel, blocks, 1, 1, kBlock, 1, 1, 0, stream, arguments, nullptr);
}

static ffi::Error on_card(void* stream, int64_t key, int64_t samples, int64_t slots,
                          ffi::RemainingArgs operands, ffi::RemainingRets results) {
  int status = adjoint_launch(key, stream, pointers(operands, results).data(), samples, slots);
  if (status < 0) return unknown_kernel();
  if (status == 0) return ffi::Error::Success();
  return ffi::Error::Internal("adjoint: a kernel's launch failed with CUDA error " +
                              std::to_string(status));
}

template <class Context>
static auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .template Attr<int64_t>("key")
      .template Attr<int64_t>("samples")
      .template Attr<int64_t>("slots")
      .RemainingArgs()
      .RemainingRets();
}

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(adjoint_samples_cpu, on_host, binding<ffi::ThreadPool>());
// It only queues a launch, so it may join XLA's CUDA graphs.
XLA_FFI_DEFINE_HANDLER_SYMBOL(adjoint_samples_cuda, on_card, binding<ffi::PlatformStream<void*>>(),
                              {ffi::Traits::kCmdBufferCompatible});
#pragma GCC visibility pop
