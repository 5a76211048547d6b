// Sums over a state, in a fixed order: in a thread, over its warp, over tiles, warps and blocks.
// Every sum in memory has one owner, so nothing is atomic.
#pragma once

#include "tile.h"

namespace adjoint {

// Each warp's running sums, in shared memory.
template <class T>
class WarpSums {
 public:
  DEVICE WarpSums(char* memory, uint32_t room) : all_(reinterpret_cast<T*>(memory)), room_(room) {}

  // A barrier must come between this and the first addition.
  DEVICE void clear(uint32_t count) const {
    NO_UNROLL for (uint32_t i = thread_index() % kWarp; i < count; i += kWarp) own()[i] = 0;
  }

  DEVICE void add(uint32_t place, T value) const {
    UNROLL for (int mask = 1; mask < kWarp; mask *= 2) value += exchange(value, mask);
    if (thread_index() % kWarp == 0) own()[place] += value;
  }

  // Four sums take six exchanges, not twenty: at first, each thread hands over half of its sums.
  DEVICE void add(uint32_t place, const T (&values)[4]) const {
    uint32_t member = thread_index() % kWarp;
    T first = fold(values[0], values[1], member, 1), second = fold(values[2], values[3], member, 1);
    T value = fold(first, second, member, 2);
    UNROLL for (int mask = 4; mask < kWarp; mask *= 2) value += exchange(value, mask);
    if (member < 4) own()[place + member] += value;
  }

  // A barrier must come between the last addition and this.
  DEVICE void write(T* partials, uint32_t count) const {
    NO_UNROLL for (uint32_t i = thread_index(); i < count; i += thread_count()) {
      T sum = 0;
      NO_UNROLL for (uint32_t warp = 0; warp < thread_count() >> kWarpBits; ++warp) {
        sum += all_[warp * room_ + i];
      }
      partials[i] = sum;
    }
  }

 private:
  DEVICE T* own() const { return all_ + (thread_index() >> kWarpBits) * room_; }

  static DEVICE T fold(T even, T odd, uint32_t member, int mask) {
    return (member & mask ? odd : even) + exchange(member & mask ? even : odd, mask);
  }

  T* all_;
  uint32_t room_;
};

// A block takes 32 sums of one row. Each warp adds its share of the parts, and the first adds those.
template <class T>
DEVICE void run(const Gather<T>& job) {
  const Share& share = job.share;
  const Tile& tile = *records<Tile>(share.plan, share.tile);
  uint32_t columns = (share.partial_room + kWarp - 1) / kWarp, warps = thread_count() / kWarp;
  uint32_t member = thread_index() % kWarp, warp = thread_index() / kWarp;
  int64_t number = block_index() / columns;
  uint32_t i = block_index() % columns * kWarp + member;
  if (i - member >= tile.partial_count) return;
  double sum = 0;
  if (i < tile.partial_count) {
    const T* first = row(job.partials, number << share.part_bits) + i;
    // A block that had no tile wrote no sums.
    uint32_t parts = tile.count >> share.part_bits ? 1u << share.part_bits : tile.count;
    for (uint32_t part = warp; part < parts; part += warps) {
      sum += first[part * job.partials.stride];
    }
  }
  double* shares = reinterpret_cast<double*>(shared_memory());
  shares[thread_index()] = sum;
  barrier();
  if (warp || i >= tile.partial_count) return;
  NO_UNROLL for (uint32_t other = 1; other < warps; ++other) sum += shares[other * kWarp + member];
  if (i < tile.sum_count) {
    row(job.totals, number)[tile.first_total + i] = T(sum);
    return;
  }
  const MatrixSums* matrix = records<MatrixSums>(share.plan, tile.matrices);
  while (i >= matrix->end_sum) ++matrix;
  row(job.bars, number)[2 * int64_t(matrix->first_entry) + (i - matrix->first_sum)] = T(sum);
}

}  // namespace adjoint
