// Each thread has a slot in the last buffer, which is its workspace.
DEVICE char* workspace_of(void* const* buffers, i64 slot) {
  return (char*)buffers[kBuffers - 1] + slot * kWorkspaceBytes;
}

#ifdef __CUDACC__
struct Buffers {
  void* pointers[kBuffers];
};

extern "C" __global__ void run_samples(const __grid_constant__ Buffers buffers, i64 samples,
                                       i64 slots) {
  i64 slot = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (slot >= slots) return;
  for (i64 sample = slot; sample < samples; sample += slots) {
    run_sample(buffers.pointers, sample, workspace_of(buffers.pointers, slot));
  }
}
#else
extern "C" __attribute__((visibility("default"))) void run_samples(void* const* buffers, i64 first,
                                                                   i64 stop, i64 slot) {
  for (i64 sample = first; sample < stop; ++sample) {
    run_sample(buffers, sample, workspace_of(buffers, slot));
  }
}
#endif
