// What the handlers ask of the device. Every call here is queued on a stream, and none waits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plan.h"

struct CUstream_st;

namespace adjoint {

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;
};

// One row for each sample. With a stride of 0, one row serves them all.
template <class Element>
struct Rows {
  Element* data;
  int64_t stride;
};

// A row's tiles are dealt out among `1 << part_bits` blocks, each with its own partial sums.
struct Share {
  const uint32_t* plan;
  Place tile;
  int thread_bits, part_bits;
  uint32_t sum_room, partial_room;  // bounds on the tile's `sum_count` and `partial_count`
};

// Multiplies each pass's factors. With `inverse`, it writes the conjugate transpose.
template <class T>
struct Fuse {
  const uint32_t* plan;
  Place passes;
  int64_t pass_count, rows;
  Rows<const Complex<T>> entries;
  Rows<Complex<T>> coefficients;
  bool inverse;
};

template <class T, bool kBackward>
struct Sweep {
  Share share;
  Rows<const Complex<T>> entries;
  Rows<Complex<T>> coefficients, states;
  bool from_zero;  // the state is |0...0>, whatever its buffer holds
  // Backward only. A launch takes some of each sample's costates.
  Rows<Complex<T>> costates;
  uint32_t costate_count, first_costate, launched_costates;
  bool writes_state;
  Rows<T> partials;  // a row for each part of each costate
};

// Adds up the parts' partial sums, in an order that their number alone fixes.
template <class T>
struct Gather {
  Share share;
  Rows<T> partials, totals, bars;
};

// From each pass's sums to its factors' cotangents.
template <class T>
struct PullBack {
  const uint32_t* plan;
  Place passes;
  int64_t pass_count, rows, costate_count;
  Rows<const Complex<T>> entries;
  Rows<T> totals;
  Rows<Complex<T>> bars;
};

template <class T>
struct PauliApply {
  Share share;
  Rows<const T> weights;
  Rows<const Complex<T>> states;
  Rows<Complex<T>> images;
  Rows<T> partials;
  bool conjugate, first;
};

template <class T>
struct PauliOverlap {
  Share share;
  Rows<const Complex<T>> left, right;
  Rows<T> partials;
  bool conjugate;
};

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes;
};

using Stream = CUstream_st*;

// These throw std::runtime_error if the device refuses.
template <class Job>
void launch(Stream stream, Grid grid, const Job& job);
void clear(Stream stream, void* data, size_t bytes);
void copy(Stream stream, void* to, const void* from, size_t bytes);

}  // namespace adjoint
