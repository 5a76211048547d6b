#include "plan.h"

#include <algorithm>

#include "bits.h"

namespace adjoint {
namespace {

class Reader {
 public:
  Reader(const int64_t* numbers, size_t count) : next_(numbers), end_(numbers + count) {}

  bool done() const { return next_ == end_; }

  int64_t at_most(int64_t limit, const char* message) {
    require(!done(), "the plan ends early");
    require(*next_ >= 0 && *next_ <= limit, message);
    return *next_++;
  }

  uint64_t within(uint64_t allowed, const char* message) {
    uint64_t mask = at_most(INT64_MAX, message);
    require(!(mask & ~allowed), message);
    return mask;
  }

  // Every item takes a word or more, which bounds what a bad count can allocate.
  size_t count() { return at_most(end_ - next_, "a count runs past the plan's end"); }

  // Distinct bit positions, all under `allowed`.
  std::vector<int> positions(uint64_t allowed) {
    std::vector<int> result(at_most(kMaxQubits, "a block has too many wires"));
    for (int& position : result) {
      position = at_most(kMaxQubits - 1, "a wire is out of range");
      require(allowed & bit(position), "a wire is repeated or out of reach");
      allowed &= ~bit(position);
    }
    return result;
  }

 private:
  const int64_t *next_, *end_;
};

Walk walk_in_order(uint32_t base, const uint32_t* vectors, int count) {
  Walk walk{base, uint32_t{1} << count};
  uint32_t carried = 0;
  for (int i = 0; i < count; ++i) walk.steps[i] = carried ^= vectors[i];
  return walk;
}

// Where each inner bit of an index goes in a cell's address: a linear map over GF(2).
class Addressing {
 public:
  explicit Addressing(uint64_t inner_mask) {
    for (int i = 0; inner_mask; inner_mask &= inner_mask - 1) {
      columns_[lowest_bit(inner_mask)] = uint32_t{1} << i++;
    }
  }

  uint32_t of(uint64_t index) const {
    uint32_t address = 0;
    for (; index; index &= index - 1) address ^= columns_[lowest_bit(index)];
    return address;
  }

  void fold_cnot(uint64_t control, uint64_t targets) {
    columns_[lowest_bit(control)] ^= of(targets);
  }

  Walk in_index_order(uint64_t free) const {
    uint32_t vectors[kMaxInnerBits];
    return walk_in_order(0, vectors, collect(free, vectors));
  }

  // The same cells in any order. An echelon basis makes that order ascend, for the prefetcher.
  Walk in_memory_order(uint32_t base, uint64_t free) const {
    uint32_t vectors[kMaxInnerBits];
    int count = collect(free, vectors);
    for (int last = count - 1; last >= 0; --last) {
      std::swap(vectors[last], *std::max_element(vectors, vectors + last + 1));
      uint32_t pivot = uint32_t{1} << (31 - __builtin_clz(vectors[last]));
      for (int i = 0; i < count; ++i) {
        if (i != last && (vectors[i] & pivot)) vectors[i] ^= vectors[last];
      }
    }
    return walk_in_order(base, vectors, count);
  }

 private:
  int collect(uint64_t mask, uint32_t* vectors) const {
    int count = 0;
    for (; mask; mask &= mask - 1) vectors[count++] = columns_[lowest_bit(mask)];
    return count;
  }

  uint32_t columns_[64] = {};
};

class StageParser {
 public:
  StageParser(Reader& reader, const Plan& plan, Stage& stage)
      : reader_(reader),
        all_bits_(bit(plan.qubits) - 1),
        entry_count_(plan.entry_count),
        stage_(stage),
        lanes_(1 << count_bits(stage.lane_mask)),
        addressing_(stage.inner_mask) {}

  void parse() {
    size_t count = reader_.count();
    stage_.passes.reserve(count);
    for (size_t i = 0; i < count; ++i) parse_pass();
    stage_.final_order = addressing_.in_index_order(stage_.inner_mask);
  }

 private:
  void parse_pass() {
    Pass pass{};
    pass.kind = Kind(reader_.at_most(int(Kind::kRotations), "unknown kind of pass"));
    pass.form = Form(reader_.at_most(int(Form::kRestored), "unknown form of matrix"));
    require(pass.is_unitary() || pass.kind == Kind::kDense, "only a dense pass may be a channel");
    pass.trained = reader_.at_most(1, "the trained flag is not 0 or 1");
    uint64_t fixed = reader_.within(all_bits_, "a control is out of range");
    uint64_t value = reader_.within(fixed, "a control value has no control");
    uint64_t targets = reader_.within(all_bits_, "a target is out of range");

    pass.outer_mask = fixed & ~stage_.inner_mask & ~stage_.lane_mask;
    pass.outer_value = value & pass.outer_mask;
    for (int lane = 0; lane < lanes_; ++lane) {
      bool active = !((stage_.lane_offsets[lane] ^ value) & fixed & stage_.lane_mask);
      pass.active_lanes |= uint32_t{active} << lane;
    }

    if (pass.kind == Kind::kDiagonal) {
      parse_diagonal(pass, fixed, targets);
    } else {
      require(targets && !(targets & ~stage_.inner_mask), "a target is outside its tile");
      if (pass.kind == Kind::kDense) {
        parse_dense(pass, fixed, targets);
      } else if (pass.kind == Kind::kRotations) {
        parse_rotations(pass, fixed, targets);
      } else {
        require(!(targets & ~fixed), "a pair's first level is not given");
        pass.partner = addressing_.of(targets);
        if (pass.kind == Kind::kPair) parse_pair(pass);
        else if (fold_flip(pass, fixed & ~targets, value, targets)) return;
      }
    }
    pass.cells =
        addressing_.in_memory_order(addressing_.of(value), stage_.inner_mask & ~fixed & ~targets);
    pass.first_coefficient = stage_.coefficient_count;
    stage_.coefficient_count += pass.size * (1 + pass.has_inverse());
    pass.first_sum = stage_.sum_count;
    if (pass.trained) stage_.sum_count += pass.size;
    stage_.passes.push_back(std::move(pass));
  }

  int64_t first_entry(uint64_t size) {
    require(size <= uint64_t(entry_count_), "a matrix is larger than the entries");
    return reader_.at_most(entry_count_ - size, "a matrix lies past the end of the entries");
  }

  void parse_pair(Pass& pass) {
    pass.size = 4;
    pass.factors.resize(reader_.count());
    for (Factor& factor : pass.factors) {
      factor.diagonal = reader_.at_most(1, "the diagonal flag is not 0 or 1");
      factor.first_entry = first_entry(factor.diagonal ? 2 : 4);
    }
  }

  // An X with one inner control, or with outer controls only, is a change of addresses.
  bool fold_flip(Pass& pass, uint64_t controls, uint64_t value, uint64_t target) {
    require(!pass.trained, "a flip has nothing to train");
    uint64_t inner = controls & stage_.inner_mask;
    if (count_bits(target) > 1 || (controls & stage_.lane_mask)) return false;
    if (inner && count_bits(controls) > 1) return false;
    if (inner) addressing_.fold_cnot(inner, target);
    if (!(value & inner)) {
      pass.kind = Kind::kShift;
      stage_.passes.push_back(pass);
    }
    return true;
  }

  // Reads the targets in order, the first of them the highest bit of a place in the group.
  size_t parse_members(Pass& pass, uint64_t targets) {
    std::vector<int> wires = reader_.positions(targets);
    require(int(wires.size()) == count_bits(targets), "a pass's wires miss a target");
    require(wires.size() >= 2, "a group needs two wires or more");
    pass.members.resize(bit(wires.size()));
    size_t known = 1;
    for (auto wire = wires.rbegin(); wire != wires.rend(); ++wire, known *= 2) {
      uint32_t column = addressing_.of(bit(*wire));
      for (size_t i = 0; i < known; ++i) pass.members[known + i] = pass.members[i] ^ column;
    }
    return wires.size();
  }

  void parse_dense(Pass& pass, uint64_t fixed, uint64_t targets) {
    require(!(fixed & targets), "a control is also a target");
    pass.size = bit(2 * parse_members(pass, targets));
    require(pass.form != Form::kCrossed || pass.size == 16, "a crossed matrix needs two wires");
    pass.factors.push_back({first_entry(pass.size), false, 0, 0, {}});
  }

  void parse_rotations(Pass& pass, uint64_t fixed, uint64_t targets) {
    require(!fixed && lanes_ > 1, "a group of rotations needs lanes, and takes no controls");
    pass.factors.resize(parse_members(pass, targets));
    require(pass.factors.size() <= 3, "a group has too many rotations");
    pass.size = 4 * pass.factors.size();
    pass.about_x = reader_.at_most(pass.factors.size(), "a group has too many rotations about X");
    for (Factor& factor : pass.factors) factor.first_entry = first_entry(4);
  }

  void parse_diagonal(Pass& pass, uint64_t fixed, uint64_t table) {
    require(!(fixed & table), "a control is also a target");
    require(count_bits(table) <= 30, "a diagonal's table is too large");
    pass.table_mask = table;
    pass.size = bit(count_bits(table));
    pass.factors.resize(reader_.count());
    for (Factor& factor : pass.factors) {
      uint64_t mask = reader_.within(table, "a factor's control is outside its table");
      factor.control_mask = extract(mask, table);
      factor.control_value = extract(reader_.within(mask, "a control value has no control"), table);
      factor.wires = reader_.positions(table & ~mask);
      for (int& wire : factor.wires) wire = count_bits(table & (bit(wire) - 1));
      factor.first_entry = first_entry(bit(factor.wires.size()));
    }

    uint32_t entry_bits[kMaxInnerBits];
    int count = 0;
    for (uint64_t rest = table & stage_.inner_mask; rest; rest &= rest - 1) {
      entry_bits[count++] = extract(bit(lowest_bit(rest)), table);
    }
    pass.cosets = addressing_.in_index_order(table & stage_.inner_mask);
    pass.coset_entries = walk_in_order(0, entry_bits, count);
    for (int lane = 0; lane < lanes_; ++lane) {
      pass.lane_entries[lane] = extract(stage_.lane_offsets[lane], table);
    }
  }

  Reader& reader_;
  uint64_t all_bits_;
  int64_t entry_count_;
  Stage& stage_;
  int lanes_;
  Addressing addressing_;
};

}  // namespace

Plan parse_plan(const int64_t* numbers, size_t count, int lanes) {
  Reader reader(numbers, count);
  Plan plan;
  plan.qubits = reader.at_most(kMaxQubits, "too many qubits");
  plan.entry_count = reader.at_most(INT64_MAX, "the number of entries is negative");
  plan.stages.resize(reader.count());
  for (Stage& stage : plan.stages) {
    const char* message = "a stage's bits overlap or are out of range";
    uint64_t unused = bit(plan.qubits) - 1;
    unused &= ~(stage.inner_mask = reader.within(unused, message));
    unused &= ~(stage.lane_mask = reader.within(unused, message));
    stage.outer_mask = reader.within(unused, message);
    require(count_bits(stage.inner_mask) <= kMaxInnerBits, "a tile is too large");
    uint64_t used_lanes = bit(count_bits(stage.lane_mask));
    require(used_lanes == 1 || used_lanes == uint64_t(lanes),
            "a stage's lanes do not match the vector width");
    for (uint64_t lane = 0; lane < used_lanes; ++lane) {
      stage.lane_offsets[lane] = deposit(lane, stage.lane_mask);
    }
    StageParser(reader, plan, stage).parse();
  }
  require(reader.done(), "the plan has numbers left over");
  return plan;
}

void stop_at_first_trained(Plan& plan) {
  auto stage = std::find_if(plan.stages.begin(), plan.stages.end(),
                            [](const Stage& one) { return one.sum_count > 0; });
  while (stage != plan.stages.end() && !stage->passes[stage->first_reversed].trained) {
    ++stage->first_reversed;
  }
  plan.stages.erase(plan.stages.begin(), stage);
}

}  // namespace adjoint
