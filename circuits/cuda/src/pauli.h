// One pass of a Pauli sum. Its tile is closed under the flips of all the pass's words, so they
// share one read of the state. With y letters Y,
//
//   (word state)[i] = (-i)^y (-1)^(z . i) state[i ^ x].
#pragma once

#include "sums.h"

namespace adjoint {

template <class T>
DEVICE T signed_by(const Word& word, uint64_t index, T value) {
  return parity(word.z & index) != bool(word.negative) ? -value : value;
}

template <class T>
DEVICE void run(const PauliApply<T>& job) {
  const Share& share = job.share;
  TileWalk<T> walk(share);
  if (walk.done()) return;
  char* tile = shared_memory();
  WarpSums<T> sums(tile + walk.bytes(), share.sum_room);
  sums.clear(walk.tile().sum_count);
  const T* weights = row(job.weights, walk.job());
  Complex<T>* image = row(job.images, walk.job());
  T side = job.conjugate ? -1 : 1;
  NO_UNROLL for (; !walk.done(); walk.next()) {
    uint64_t offset = walk.offset();
    uint32_t padding = walk.tile().padding;
    Complex<T> state[kHeld<T>], sum[kHeld<T>] = {};
    walk.load(row(job.states, walk.job()), offset, padding, state);
    if (!job.first) walk.load(image, offset, padding, sum);
    Held<T> held(walk.tile().arriving);
    held.write(tile, state);
    barrier();
    uint64_t index = walk.origin() | thread_index();
    const Bundle* next = records<Bundle>(share.plan, walk.tile().items);
    NO_UNROLL for (uint32_t to_do = walk.tile().item_count; to_do; --to_do) {
      const Bundle bundle = *next++;
      T weight = 0;
      NO_UNROLL for (uint32_t w = 0; w < bundle.count; ++w) {
        const Word word = records<Word>(share.plan, bundle.words)[w];
        weight += signed_by(word, index, weights[word.weight]);
      }
      held.read(tile, state, bundle.flip);
      auto signed_weight = [&](int r, T value) { return bundle.signs >> r & 1 ? -value : value; };
      if (bundle.odd) {
        UNROLL for (int r = 0; r < kHeld<T>; ++r) {
          sum[r].re += signed_weight(r, weight) * state[r].im;
          sum[r].im -= signed_weight(r, side * weight) * state[r].re;
        }
      } else {
        UNROLL for (int r = 0; r < kHeld<T>; ++r) {
          sum[r].re += signed_weight(r, weight) * state[r].re;
          sum[r].im += signed_weight(r, side * weight) * state[r].im;
        }
      }
    }
    walk.store(image, offset, padding, sum);
    if (walk.tile().sum_count) {
      held.read(tile, state);
      T dot = 0;
      UNROLL for (int r = 0; r < kHeld<T>; ++r) dot = dot + sum[r].re * state[r].re - sum[r].im * state[r].im;
      sums.add(0, dot);
    }
    barrier();
  }
  sums.write(row(job.partials, block_index()), walk.tile().sum_count);
}

// Sums are in the order of the pass's words.
template <class T>
DEVICE void run(const PauliOverlap<T>& job) {
  const Share& share = job.share;
  TileWalk<T> walk(share);
  if (walk.done()) return;
  char* tile = shared_memory();
  WarpSums<T> sums(tile + walk.bytes(), share.sum_room);
  sums.clear(walk.tile().sum_count);
  NO_UNROLL for (; !walk.done(); walk.next()) {
    uint64_t offset = walk.offset();
    uint32_t padding = walk.tile().padding;
    Complex<T> left[kHeld<T>], right[kHeld<T>];
    walk.load(row(job.right, walk.job()), offset, padding, right);
    walk.load(row(job.left, walk.job()), offset, padding, left);
    Held<T> held(walk.tile().arriving);
    held.write(tile, right);
    UNROLL for (int r = 0; r < kHeld<T>; ++r) left[r].im = job.conjugate ? -left[r].im : left[r].im;
    barrier();
    uint64_t index = walk.origin() | thread_index();
    const Bundle* next = records<Bundle>(share.plan, walk.tile().items);
    NO_UNROLL for (uint32_t to_do = walk.tile().item_count, place = 0; to_do; --to_do) {
      const Bundle bundle = *next++;
      held.read(tile, right, bundle.flip);
      T overlap = 0;
      auto add = [&](int r, T term) { overlap += bundle.signs >> r & 1 ? -term : term; };
      if (bundle.odd) {
        UNROLL for (int r = 0; r < kHeld<T>; ++r) add(r, left[r].re * right[r].im - left[r].im * right[r].re);
      } else {
        UNROLL for (int r = 0; r < kHeld<T>; ++r) add(r, left[r].re * right[r].re + left[r].im * right[r].im);
      }
      NO_UNROLL for (uint32_t w = 0; w < bundle.count; ++w) {
        sums.add(place++, signed_by(records<Word>(share.plan, bundle.words)[w], index, overlap));
      }
    }
    barrier();
  }
  sums.write(row(job.partials, block_index()), walk.tile().sum_count);
}

}  // namespace adjoint
