// The records of a plan, which reaches the device as an operand of 32-bit words.
// _encoding.py and _pauli.py write them. A `Place` counts words from the start of the plan.
//
// A stage renumbers the bits of an amplitude's index: the tile's own bits come lowest, and the
// number of the tile lies above them. All masks and positions here are of that *staged* index.
#pragma once

#include <cstdint>

namespace adjoint {

using Place = uint32_t;
inline constexpr uint32_t kNone = ~0u;

// A thread holds 128 bytes of a vector in registers.
template <class T>
inline constexpr int kRegisterBits = sizeof(T) == 4 ? 4 : 3;
template <class T>
inline constexpr int kHeld = 1 << kRegisterBits<T>;
inline constexpr int kWarpBits = 5, kWarp = 1 << kWarpBits;
inline constexpr int kMaxThreadBits = 9;
inline constexpr int kMaxTileBits = kMaxThreadBits + kRegisterBits<float>;

// An amplitude of a tile: its index in the high half, and its byte in shared memory in the low.
// The map from one to the other is affine, so cells combine by xor. A CNOT only changes that map.
using Cell = uint32_t;

// Which cells a thread holds: one vector for each bit of its number, and of a register's.
struct alignas(16) Layout {
  Cell threads[kMaxThreadBits], base, unused[2];
  Cell registers[4];
};

// What one launch does. The host knows only bounds on these counts, so one program can run many
// plans. A record of zeros is a launch with nothing to do.
struct alignas(16) Tile {
  uint64_t outer;    // the bits of a state's index that number the tiles
  uint32_t fresh;    // bits that no earlier stage has moved from |0>: memory there holds nothing
  uint32_t padding;  // bits that only make up a whole warp
  uint64_t offsets[16];  // xor to a state's index, for each bit of the tile
  // Neighbouring threads hold neighbours in memory. The two differ by the stage's CNOTs.
  Layout arriving, leaving;
  uint32_t count;  // of such tiles in a state
  Place items;     // the steps or bundles to run on each
  uint32_t item_count;
  uint32_t sum_count;      // that each warp keeps in shared memory
  uint32_t partial_count;  // those, and then the cotangents of wide matrices
  uint32_t first_total;    // where the warps' sums go among the whole plan's
  Place matrices;          // where the others go
  uint32_t unused;
};

// A run of a launch's partial sums that is the cotangent of a matrix's entries.
struct MatrixSums {
  uint32_t first_sum, end_sum, first_entry;
};

struct Condition {
  uint64_t mask, value;
};

enum Action : uint8_t { kGeneral, kReal, kImaginary, kFlip, kPhase };

// A 2x2 matrix on one register bit, or with `kPhase` a diagonal one.
struct alignas(16) Operation {
  Condition when;  // the controls that are not register bits
  uint32_t pass;   // whose four coefficients it reads
  uint32_t sum;    // the first of its four sums, or kNone
  uint8_t code;    // 4 * action + register bit
  uint8_t pairs;   // a bit for each pair of registers that the other controls allow
  // A phase is coefficient `side | index[high] << 1 | index[low]`, or 1 if `side` is 4.
  uint8_t high, low, sides[2];
};

// An operation on several wires, which works in shared memory.
struct alignas(16) Wide {
  Condition when;  // the controls outside the tile
  uint32_t first;  // levels: the pass. Otherwise its first entry
  uint32_t sum;    // its first sum, or kNone
  Cell base;       // the controls inside the tile, and the first level
  uint8_t free_count, target_count, outer_count, padding;
  Cell cells[16];  // the free bits, then the targets from the lowest bit of the matrix's index
  uint32_t entries[16];  // for each of those, the xor to the entry on the diagonal
  uint8_t outer_bits[32], outer_places[32];  // a diagonal's targets outside the tile
};

enum class StepKind : uint32_t { kRound, kLevels, kDense, kDiagonal };

// All that happens between two barriers, if it is a round.
struct alignas(16) Step {
  StepKind kind;
  Place body;         // the operations, or a `Wide`
  uint32_t count;     // of operations on register bits
  uint32_t uniforms;  // of phases after them that are the same for all of a thread's registers
  Layout layout;
};

// Blocks whose product is one 2x2 matrix, or one diagonal of up to four entries.
struct Pass {
  Place factors;
  uint32_t count;
  uint32_t diagonal_size;  // 0 for a matrix
  uint32_t total;          // the first of its four sums among the whole plan's, or kNone
};

struct Factor {
  uint32_t first_entry;
  uint16_t diagonal, trained;
};

// Pauli words that differ only by a sign that is the same for all of a thread's registers.
struct alignas(16) Bundle {
  Cell flip;
  uint16_t signs;  // a bit for each register
  uint16_t odd;    // whether the words have an odd number of Ys
  Place words;
  uint32_t count;
};

struct alignas(16) Word {
  uint64_t z;
  uint32_t weight;  // its place among the weights
  uint32_t negative;
};

static_assert(sizeof(Tile) == 304 && sizeof(Operation) == 32 && sizeof(Wide) == 224 &&
              sizeof(Step) == 80 && sizeof(Factor) == 8 && sizeof(Bundle) == 16);

}  // namespace adjoint
