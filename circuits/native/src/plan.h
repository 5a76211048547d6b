// A plan as the kernel runs it: stages of passes over a tile, with all addresses worked out.
//
// A stage splits the bits of a state index three ways. Inner bits address the cells of a tile,
// lane bits the SIMD lanes of a cell, and outer bits choose the tile. A bit in none of the three
// is known to be zero. Gates move amplitudes along inner bits only; the rest can only be read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace adjoint {

inline constexpr int kMaxInnerBits = 16;
inline constexpr int kMaxLanes = 16;

// These two enumerations, and the encoding read by `parse_plan`, mirror _encoding.py.
enum class Kind { kPair, kFlip, kDiagonal, kDense, kRotations, kShift };
// The last three forms are for dense matrices that are not unitary: see parts.py.
enum class Form { kGeneral, kSpecial, kReal, kImaginary, kChannel, kCrossed, kRestored };

// Visits `base` xor every combination of some vectors, with one xor for each step.
struct Walk {
  uint32_t base = 0;
  uint32_t count = 1;
  uint32_t steps[kMaxInnerBits + 1] = {};

  // What takes the walk from its `visited`-th point to the next.
  uint32_t step(uint32_t visited) const { return steps[__builtin_ctz(visited)]; }
};

// One block of the circuit, as a factor of a pass's matrix.
struct Factor {
  int64_t first_entry;
  bool diagonal;
  // In a diagonal pass, as bits of its table's index: controls, and wires from the highest.
  uint64_t control_mask, control_value;
  std::vector<int> wires;
};

struct Pass {
  Kind kind;
  Form form;
  bool trained;
  uint64_t outer_mask, outer_value;  // the pass skips tiles that do not match
  uint32_t active_lanes;
  Walk cells;        // the first cell of each group that the pass acts on
  uint32_t partner;  // pair, flip: xor to the other cell; shift: xor to every address

  std::vector<uint32_t> members;  // dense, rotations: xor to each cell of a group
  int about_x;                    // rotations: so many of them, listed first, are about X

  uint64_t table_mask;  // diagonal: the bits that index its table
  Walk cosets, coset_entries;
  uint32_t lane_entries[kMaxLanes];

  std::vector<Factor> factors;
  size_t size;               // complex numbers in the fused matrix or table
  size_t first_coefficient;  // where that lies among the stage's
  size_t first_sum;          // where its cotangent sums lie, if trained

  bool is_unitary() const { return form < Form::kChannel; }
  // If so, the backward sweep's coefficients hold the inverse after the conjugate transpose.
  bool has_inverse() const { return form == Form::kChannel || form == Form::kCrossed; }
};

struct Stage {
  uint64_t inner_mask, lane_mask, outer_mask;
  uint64_t lane_offsets[kMaxLanes];
  // CNOTs move nothing: they change which cell holds which index. This walks the cells in
  // index order as they lie after the last pass.
  Walk final_order;
  std::vector<Pass> passes;
  size_t coefficient_count = 0, sum_count = 0;
  size_t first_reversed = 0;  // the backward sweep stops at this pass
};

struct Plan {
  int qubits;
  int64_t entry_count;
  std::vector<Stage> stages;
};

// Throws std::invalid_argument unless every index that the plan leads to is in range.
Plan parse_plan(const int64_t* numbers, size_t count, int lanes);

// Leaves out of the backward sweep all that comes before the first trained pass.
void stop_at_first_trained(Plan& plan);

}  // namespace adjoint
