// Makes a kernel of each job, in both precisions, for a card or for the emulation.
#include <stdexcept>
#include <string>

#include "fusion.h"
#include "pauli.h"
#include "sweep.h"

namespace adjoint {
namespace {

void require_room(Grid grid, size_t limit) {
  if (grid.shared_bytes <= limit) return;
  throw std::runtime_error("a tile needs " + std::to_string(grid.shared_bytes) +
                           " bytes of shared memory, and this card gives a block " +
                           std::to_string(limit) + ". Pass backend=\"xla\"");
}

}  // namespace

#ifdef ADJOINT_EMULATE

template <class Job>
void launch(Stream, Grid grid, const Job& job) {
  require_room(grid, emulation::shared_bytes());
  emulation::Block(grid, [&] { run(job); }).run_grid(grid.blocks);
}

void clear(Stream, void* data, size_t bytes) { std::memset(data, 0, bytes); }
void copy(Stream, void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

#else

namespace {

// Every card gives a block this much. More must be asked for, up to a limit of the card's own.
constexpr size_t kUsualSharedBytes = 48 << 10;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// At most 128 registers: two blocks of 256 threads then share a multiprocessor, and one computes
// while the other waits for memory.
template <class Job>
__global__ void __launch_bounds__(1 << kMaxThreadBits, 1) kernel(const __grid_constant__ Job job) {
  run(job);
}

}  // namespace

template <class Job>
void launch(Stream stream, Grid grid, const Job& job) {
  if (grid.shared_bytes > kUsualSharedBytes) {
    int device, limit;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    require_room(grid, limit);
    // Always the card's limit, so that launches from several threads cannot undercut each other.
    check(cudaFuncSetAttribute(kernel<Job>, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  }
  void* arguments[] = {const_cast<Job*>(&job)};
  check(cudaLaunchKernel(kernel<Job>, dim3(unsigned(grid.blocks)), dim3(grid.threads), arguments,
                         grid.shared_bytes, stream));
}

void clear(Stream stream, void* data, size_t bytes) { check(cudaMemsetAsync(data, 0, bytes, stream)); }

void copy(Stream stream, void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
}

#endif

#define ADJOINT_KERNELS(T)                                    \
  template void launch(Stream, Grid, const Fuse<T>&);         \
  template void launch(Stream, Grid, const Sweep<T, false>&); \
  template void launch(Stream, Grid, const Sweep<T, true>&);  \
  template void launch(Stream, Grid, const Gather<T>&);       \
  template void launch(Stream, Grid, const PullBack<T>&);     \
  template void launch(Stream, Grid, const PauliApply<T>&);   \
  template void launch(Stream, Grid, const PauliOverlap<T>&);

ADJOINT_KERNELS(float)
ADJOINT_KERNELS(double)

}  // namespace adjoint
