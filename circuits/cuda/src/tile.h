// A block's walk over its tiles, and their moves between memory, registers and shared memory.
#pragma once

#include "complex.h"

namespace adjoint {

template <class Element>
DEVICE Element* row(Rows<Element> rows, int64_t number) {
  return rows.data + number * rows.stride;
}

template <class Record>
DEVICE const Record* records(const uint32_t* plan, Place place) {
  return reinterpret_cast<const Record*>(plan + place);
}

// The xor of the vectors that `bits` selects, of the first `kCount`.
template <int kCount, class Vector>
DEVICE Vector combine(const Vector* vectors, uint32_t bits) {
  Vector sum = 0;
  UNROLL for (int i = 0; i < kCount; ++i) {
    Vector vector = vectors[i];
    if (bits >> i & 1) sum ^= vector;
  }
  return sum;
}

DEVICE uint32_t index_of(Cell cell) { return cell >> 16; }
DEVICE bool holds(const Condition& when, uint64_t index) { return (index & when.mask) == when.value; }

template <class T>
DEVICE Complex<T>& at(char* tile, Cell cell) {
  return *reinterpret_cast<Complex<T>*>(tile + (cell & 0xffff));
}

// The cells that this thread holds.
template <class T>
struct Held {
  Cell first, registers[kRegisterBits<T>];

  DEVICE explicit Held(const Layout& layout)
      : first(layout.base ^ combine<kMaxThreadBits>(layout.threads, opaque(thread_index()))) {
    UNROLL for (int i = 0; i < kRegisterBits<T>; ++i) registers[i] = layout.registers[i];
  }

  DEVICE Cell operator[](int r) const { return first ^ combine<kRegisterBits<T>>(registers, r); }

  DEVICE void read(char* tile, Complex<T> (&values)[kHeld<T>], Cell flip = 0) const {
    UNROLL for (int r = 0; r < kHeld<T>; ++r) values[r] = at<T>(tile, (*this)[r] ^ flip);
  }

  DEVICE void write(char* tile, const Complex<T> (&values)[kHeld<T>]) const {
    UNROLL for (int r = 0; r < kHeld<T>; ++r) at<T>(tile, (*this)[r]) = values[r];
  }
};

// Blocks that run side by side take neighbouring tiles, and so share pages of memory.
template <class T>
class TileWalk {
 public:
  DEVICE explicit TileWalk(const Share& share)
      : share_(share), number_(block_index() & ((1u << share.part_bits) - 1)) {}

  DEVICE const Tile& tile() const { return *records<Tile>(share_.plan, opaque(share_.tile)); }
  DEVICE uint32_t job() const { return block_index() >> share_.part_bits; }
  DEVICE uint32_t part() const { return block_index() & ((1u << share_.part_bits) - 1); }
  DEVICE uint32_t bytes() const { return 128u << share_.thread_bits; }
  DEVICE bool done() const { return number_ >= tile().count; }
  DEVICE void next() { number_ += 1u << share_.part_bits; }

  // The staged index of the tile's first amplitude.
  DEVICE uint64_t origin() const {
    return uint64_t(number_) << (share_.thread_bits + kRegisterBits<T>);
  }

  // The place in a state of this thread's first amplitude.
  DEVICE uint64_t offset() const {
    const Tile& own = tile();
    uint64_t sum = combine<kMaxThreadBits>(own.offsets, opaque(thread_index())), left = own.outer;
    NO_UNROLL for (uint32_t bits = number_; bits; bits >>= 1) {
      uint64_t rest = left & (left - 1);
      if (bits & 1) sum ^= left ^ rest;
      left = rest;
    }
    return sum;
  }

  // An amplitude with any of the `absent` bits is 0. No load waits for an earlier one.
  DEVICE void load(const Complex<T>* vector, uint64_t offset, uint32_t absent,
                   Complex<T> (&values)[kHeld<T>]) const {
    visit(offset, absent, [&](int r, uint64_t place, bool present) {
      values[r] = {0, 0};
      if (present) values[r] = load_once(vector + place);
    });
  }

  DEVICE void store(Complex<T>* vector, uint64_t offset, uint32_t absent,
                    const Complex<T> (&values)[kHeld<T>]) const {
    visit(offset, absent, [&](int r, uint64_t place, bool present) {
      if (present) vector[place] = values[r];
    });
  }

 private:
  template <class Visit>
  DEVICE void visit(uint64_t offset, uint32_t absent, Visit each) const {
    uint64_t steps[kRegisterBits<T>];
    const uint64_t* own = tile().offsets + share_.thread_bits;
    UNROLL for (int i = 0; i < kRegisterBits<T>; ++i) steps[i] = own[i];
    bool present = !(thread_index() & absent);
    absent >>= share_.thread_bits;
    UNROLL for (int r = 0; r < kHeld<T>; ++r) {
      each(r, offset ^ combine<kRegisterBits<T>>(steps, r), present && !(r & absent));
    }
  }

  const Share& share_;
  uint32_t number_;
};

}  // namespace adjoint
