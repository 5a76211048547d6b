// One stage, forward or backward: a block gathers a tile of the state, and backward one of a
// costate, runs all the stage's steps in shared memory, and scatters the tiles back in place.
#pragma once

#include "wide.h"

namespace adjoint {

template <class T, bool kBackward>
class Stage {
 public:
  DEVICE explicit Stage(const Sweep<T, kBackward>& job)
      : job_(job),
        walk_(job.share),
        sums_(shared_memory() + 2 * walk_.bytes(), job.share.sum_room),
        sample_(kBackward ? walk_.job() / job.launched_costates : walk_.job()) {}

  DEVICE void run() {
    if (walk_.done()) return;
    if constexpr (kBackward) clear_sums();
    NO_UNROLL for (; !walk_.done(); walk_.next()) {
      gather();
      barrier();
      NO_UNROLL for (uint32_t i = 0; i < walk_.tile().item_count; ++i) {
        run_step(records<Step>(job_.share.plan, walk_.tile().items)[i]);
        barrier();
      }
      scatter();
    }
    if constexpr (kBackward) sums_.write(partials(), walk_.tile().sum_count);
  }

 private:
  DEVICE char* state_tile() const { return shared_memory(); }
  DEVICE char* costate_tile() const { return shared_memory() + walk_.bytes(); }

  // Counted over all samples.
  DEVICE int64_t costate_number() const {
    uint32_t own = job_.first_costate + walk_.job() - sample_ * job_.launched_costates;
    return int64_t(opaque(sample_)) * job_.costate_count + own;
  }

  DEVICE T* partials() const {
    return row(job_.partials, costate_number() << job_.share.part_bits | walk_.part());
  }

  DEVICE void clear_sums() const {
    const Tile& tile = walk_.tile();
    sums_.clear(tile.sum_count);
    uint32_t i = tile.sum_count + thread_index();
    NO_UNROLL for (T* own = partials(); i < tile.partial_count; i += thread_count()) own[i] = 0;
  }

  DEVICE void gather() const {
    const Tile& tile = walk_.tile();
    uint64_t offset = walk_.offset();
    uint32_t absent = kBackward ? tile.padding : tile.padding | tile.fresh;
    Complex<T> state[kHeld<T>], costate[kHeld<T>];
    walk_.load(row(job_.states, opaque(sample_)), offset, absent, state);
    if constexpr (kBackward) walk_.load(row(job_.costates, costate_number()), offset, absent, costate);
    if (!kBackward && job_.from_zero && thread_index() == 0) state[0] = {1, 0};
    Held<T> held(tile.arriving);
    barrier();  // the last tile has left, while this one's loads are under way
    held.write(state_tile(), state);
    if constexpr (kBackward) held.write(costate_tile(), costate);
  }

  DEVICE void scatter() const {
    const Tile& tile = walk_.tile();
    uint64_t offset = walk_.offset();
    uint32_t absent = kBackward ? tile.padding | tile.fresh : tile.padding;
    Held<T> held(tile.leaving);
    Complex<T> values[kHeld<T>];
    if (!kBackward || job_.writes_state) {
      held.read(state_tile(), values);
      walk_.store(row(job_.states, opaque(sample_)), offset, absent, values);
    }
    if constexpr (kBackward) {
      held.read(costate_tile(), values);
      walk_.store(row(job_.costates, costate_number()), offset, absent, values);
    }
  }

  DEVICE void run_step(const Step& step) const {
    const uint32_t* plan = job_.share.plan;
    auto* coefficients = reinterpret_cast<const Matrix<T>*>(row(job_.coefficients, sample_));
    if (step.kind == StepKind::kRound) {
      Round<T, kBackward>(coefficients, sums_).run(plan, step, state_tile(), walk_.bytes(), walk_.origin());
      return;
    }
    const Wide& op = *records<Wide>(plan, step.body);
    if (!holds(op.when, walk_.origin())) return;
    if (step.kind == StepKind::kLevels) {
      return apply_levels<T, kBackward>(op, coefficients, state_tile(), costate_tile(), sums_);
    }
    bool dense = step.kind == StepKind::kDense;
    WideMatrix<T> matrix(op, dense, row(job_.entries, opaque(sample_)), walk_.origin());
    if constexpr (kBackward) matrix.undo(state_tile(), costate_tile(), partials());
    else matrix.template multiply<false, false>(state_tile());
  }

  const Sweep<T, kBackward>& job_;
  TileWalk<T> walk_;
  WarpSums<T> sums_;
  uint32_t sample_;
};

template <class T, bool kBackward>
DEVICE void run(const Sweep<T, kBackward>& job) {
  Stage<T, kBackward>(job).run();
}

}  // namespace adjoint
