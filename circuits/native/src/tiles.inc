// One tile through one stage: gather it from the state, run every pass, and scatter it back.

template <class T, int W>
class Tile {
  using C = Cell<T, W>;
  using Loops = RotationLoops<T, W>;
  using Complex = std::complex<T>;

 public:
  static void forward(const TileJob<T>& job) {
    Tile tile(job);
    C* state = tile.slot(0);
    tile.template gather<false>(job.state, nullptr, state);
    for (const Pass& pass : job.stage->passes) {
      if (tile.enters(pass)) tile.apply(pass, state);
    }
    tile.template scatter<false>(state, &job.stage->final_order, job.state);
  }

  static void backward(const TileJob<T>& job) {
    const Stage& stage = *job.stage;
    for (int64_t first = 0; first < job.costate_count; first += kCostateGroup) {
      int count = std::min<int64_t>(kCostateGroup, job.costate_count - first);
      Complex* costates = job.costates + first * job.state_size;
      Tile tile(job);
      tile.template gather<false>(job.state, &stage.final_order, tile.slot(0));
      for (int k = 0; k < count; ++k) {
        tile.template gather<true>(costates + k * job.state_size, &stage.final_order,
                                   tile.slot(k + 1));
      }
      for (size_t p = stage.passes.size(); p-- > stage.first_reversed;) {
        const Pass& pass = stage.passes[p];
        if (tile.enters(pass)) tile.reverse(pass, count, job.sums + first * stage.sum_count);
      }
      for (int k = 0; k < count; ++k) {
        tile.template scatter<true>(tile.slot(k + 1), nullptr, costates + k * job.state_size);
      }
      if (first + count == job.costate_count) {
        tile.template scatter<false>(tile.slot(0), nullptr, job.state);
      }
    }
  }

 protected:
  explicit Tile(const TileJob<T>& job)
      : job_(job), stage_(*job.stage), cells_(stage_.final_order.count) {}

  // Scratch holds room for a dense group, then the state's tile, then the costates' tiles.
  C* slot(int index) const {
    return (C*)((char*)job_.scratch + (index + 1) * (cells_ * sizeof(C) + kTileGapBytes));
  }

  bool enters(const Pass& pass) {
    if ((job_.origin & pass.outer_mask) != pass.outer_value) return false;
    if (pass.kind == Kind::kShift) shift_ ^= pass.partner;
    return pass.kind != Kind::kShift;
  }

  void apply(const Pass& pass, C* tile) const {
    const Complex* m = job_.coefficients + pass.first_coefficient;
    if constexpr (W > 1) {
      if (pass.kind == Kind::kRotations) return Loops::of(pass).apply(pass, m, shift_, tile);
    }
    if (pass.kind == Kind::kFlip) return apply_flip(pass, shift_, tile);
    if (pass.kind == Kind::kDense) return multiply(pass, m, tile);
    if (pass.kind == Kind::kDiagonal) {
      return apply_diagonal(pass, m, job_.origin, shift_, tile);
    }
    switch (pass.form) {
      default: return apply_pair<T, W, Form::kGeneral>(pass, m, shift_, tile);
      case Form::kSpecial: return apply_pair<T, W, Form::kSpecial>(pass, m, shift_, tile);
      case Form::kReal: return apply_pair<T, W, Form::kReal>(pass, m, shift_, tile);
      case Form::kImaginary: return apply_pair<T, W, Form::kImaginary>(pass, m, shift_, tile);
    }
  }

  void multiply(const Pass& pass, const Complex* m, C* tile) const {
    if (pass.form == Form::kCrossed) return apply_crossed(pass, m, shift_, tile);
    apply_dense(pass, m, shift_, tile, slot(-1));
  }

  // In the backward sweep, where `apply` pulls a costate back.
  void undo(const Pass& pass, C* tile) const {
    if (pass.is_unitary()) return apply(pass, tile);
    if (!pass.has_inverse()) return;
    multiply(pass, job_.coefficients + pass.first_coefficient + pass.size, tile);
  }

  void reverse(const Pass& pass, int costates, std::complex<double>* all_sums) const {
    const bool crossed = pass.form == Form::kCrossed;
    if (!pass.trained || (pass.kind == Kind::kDense && !crossed)) undo(pass, slot(0));
    for (int k = 0; k < costates; ++k) {
      if (!pass.trained) {
        apply(pass, slot(k + 1));
        continue;
      }
      std::complex<double>* sums = all_sums + k * stage_.sum_count + pass.first_sum;
      if (crossed) {
        auto loop = k ? reverse_crossed<T, W, false> : reverse_crossed<T, W, true>;
        loop(pass, job_.coefficients + pass.first_coefficient, shift_, slot(0), slot(k + 1), sums);
      } else if (pass.kind == Kind::kDense) {
        sum_dense(pass, shift_, slot(0), slot(k + 1), sums);
        apply(pass, slot(k + 1));
      } else if (k + 1 < costates) {
        reverse_fused<Reverse::kCostate>(pass, slot(0), slot(k + 1), sums);
      } else {
        reverse_fused<Reverse::kBoth>(pass, slot(0), slot(k + 1), sums);
      }
    }
  }

  template <Reverse R>
  void reverse_fused(const Pass& pass, C* state, C* costate, std::complex<double>* sums) const {
    const Complex* m = job_.coefficients + pass.first_coefficient;
    if constexpr (W > 1) {
      if (pass.kind == Kind::kRotations) {
        return Loops::of(pass).reverse[int(R)](pass, m, shift_, state, costate, sums);
      }
    }
    if (pass.kind == Kind::kDiagonal) {
      return reverse_diagonal<T, W, R>(pass, m, job_.origin, shift_, state, costate, sums);
    }
    switch (pass.form) {
      default:
        return reverse_pair<T, W, Form::kGeneral, R>(pass, m, shift_, state, costate, sums);
      case Form::kSpecial:
        return reverse_pair<T, W, Form::kSpecial, R>(pass, m, shift_, state, costate, sums);
      case Form::kReal:
        return reverse_pair<T, W, Form::kReal, R>(pass, m, shift_, state, costate, sums);
      case Form::kImaginary:
        return reverse_pair<T, W, Form::kImaginary, R>(pass, m, shift_, state, costate, sums);
    }
  }

  // `order` gives the cell of each index in turn; without one, cells are in index order.
  template <bool kConjugate>
  ADJOINT_LOOP void gather(const Complex* state, const Walk* order, C* __restrict tile) const {
    const CellMover<T, W> mover(stage_);
    const uint64_t inner = stage_.inner_mask;
    state += job_.origin;
    uint64_t index = 0;
    for (uint32_t seen = 0, at = 0, cells = cells_; seen < cells;) {
      C cell = mover.load(state + index);
      tile[at] = {cell.re, kConjugate ? -cell.im : cell.im};
      index = next_within(index, inner), ++seen;
      at = order ? at ^ order->step(seen) : seen;
    }
  }

  template <bool kConjugate>
  ADJOINT_LOOP void scatter(const C* __restrict tile, const Walk* order, Complex* state) const {
    const CellMover<T, W> mover(stage_);
    const uint64_t inner = stage_.inner_mask;
    state += job_.origin;
    uint64_t index = 0;
    for (uint32_t seen = 0, at = 0, cells = cells_, shift = shift_; seen < cells;) {
      C cell = tile[at ^ shift];
      mover.store(state + index, {cell.re, kConjugate ? -cell.im : cell.im});
      index = next_within(index, inner), ++seen;
      at = order ? at ^ order->step(seen) : seen;
    }
  }

  const TileJob<T>& job_;
  const Stage& stage_;
  const uint32_t cells_;
  uint32_t shift_ = 0;  // xor to every address, from the X gates folded so far
};

// A state too small to spare qubits for lanes runs the same code, one lane wide.
template <template <class, int> class Work, class T, int W>
void forward_tile(const TileJob<T>& job) {
  job.stage->lane_mask ? Work<T, W>::forward(job) : Work<T, 1>::forward(job);
}

template <template <class, int> class Work, class T, int W>
void backward_tile(const TileJob<T>& job) {
  job.stage->lane_mask ? Work<T, W>::backward(job) : Work<T, 1>::backward(job);
}
