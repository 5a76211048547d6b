// One tile of each component of a state through one stage. tangents.h has the algebra.

template <class T, int W>
ADJOINT_LOOP void add_links(const Pass& pass, const Link<T>* first, const Link<T>* last,
                            uint32_t shift, const Cell<T, W>* __restrict from,
                            Cell<T, W>* __restrict to) {
  using C = Cell<T, W>;
  const auto active = C::Lanes::indicator(pass.active_lanes);
  if (last - first == 2) {  // a rotation's, which are worth keeping in registers
    const Link<T> a = first[0], b = first[1];
    const C of_a = C::broadcast(a.weight) * active, of_b = C::broadcast(b.weight) * active;
    ADJOINT_WALK(at, pass.cells, shift) {
      to[at ^ a.to].add_product(of_a, from[at ^ a.from]);
      to[at ^ b.to].add_product(of_b, from[at ^ b.from]);
    }
    return;
  }
  ADJOINT_WALK(at, pass.cells, shift) {
    for (const Link<T>* link = first; link != last; ++link) {
      to[at ^ link->to].add_product(C::broadcast(link->weight) * active, from[at ^ link->from]);
    }
  }
}

template <class T, int W>
ADJOINT_LOOP void add_diagonal(const Pass& pass, const std::complex<T>* table, uint64_t origin,
                               uint32_t shift, const Cell<T, W>* __restrict from,
                               Cell<T, W>* __restrict to) {
  uint32_t row = extract(origin, pass.table_mask), rows_seen = 0;
  ADJOINT_WALK(coset, pass.cosets, shift) {
    const Cell<T, W> weight = table_row<T, W>(pass, table, row, 0);
    ADJOINT_WALK(at, pass.cells, coset) to[at].add_product(weight, from[at]);
    row ^= pass.coset_entries.step(++rows_seen);
  }
}

template <class T, int W>
class TangentTile : Tile<T, W> {
 public:
  static void forward(const TileJob<T>& job) {
    TangentTile tile(job);
    const TangentJob<T>& own = *job.tangents;
    const size_t passes = job.stage->passes.size();
    for (int c = 0; c < own.components; ++c) {
      if (own.wakes[c] <= passes) tile.template gather<false>(own.states[c], nullptr, tile.slot(c));
    }
    for (size_t p = 0; p < passes; ++p) {
      const Pass& pass = job.stage->passes[p];
      if (!tile.enters(pass)) continue;
      if (pass.is_unitary()) tile.update(own.of_states, p, 0);
      for (int c = own.components; c--;) {
        if (own.wakes[c] <= p + 1) tile.apply(pass, tile.slot(c));
        if (!pass.is_unitary()) tile.update(own.of_states, p, 0, c);
      }
    }
    for (int c = 0; c < own.components; ++c) {
      if (own.wakes[c] > passes) continue;
      tile.template scatter<false>(tile.slot(c), &job.stage->final_order, own.states[c]);
    }
  }

  static void backward(const TileJob<T>& job) {
    TangentTile tile(job);
    const TangentJob<T>& own = *job.tangents;
    const Stage& stage = *job.stage;
    const int size = own.components;
    for (int c = 0; c < size; ++c) {
      tile.template gather<false>(own.states[c], &stage.final_order, tile.slot(c));
      tile.template gather<true>(own.costates[c], &stage.final_order, tile.slot(size + c));
    }
    for (size_t p = stage.passes.size(); p-- > stage.first_reversed;) {
      if (!tile.enters(stage.passes[p])) continue;
      stage.passes[p].is_unitary() ? tile.reverse_all(p) : tile.reverse_channel(p);
    }
    for (int c = 0; c < size; ++c) {
      tile.template scatter<false>(tile.slot(c), nullptr, own.states[c]);
      tile.template scatter<true>(tile.slot(size + c), nullptr, own.costates[c]);
    }
  }

 private:
  using Tile<T, W>::job_;
  using Tile<T, W>::shift_;
  using Tile<T, W>::slot;
  using Tile<T, W>::stage_;

  explicit TangentTile(const TileJob<T>& job) : Tile<T, W>(job) {}

  // Of every component, or `only` of one.
  void update(const Updates<T>& all, size_t p, int first_slot, int only = -1) const {
    const Pass& pass = stage_.passes[p];
    for (size_t i = all.first_of_pass[p]; i < all.first_of_pass[p + 1]; ++i) {
      const Update& one = all.updates[i];
      if (only >= 0 && one.to != only) continue;
      const Cell<T, W>* from = slot(first_slot + one.from);
      Cell<T, W>* to = slot(first_slot + one.to);
      if (pass.kind == Kind::kDiagonal) {
        add_diagonal(pass, all.tables.data() + one.first, job_.origin, shift_, from, to);
      } else {
        const Link<T>* links = all.links.data();
        add_links(pass, links + one.first, links + one.last, shift_, from, to);
      }
    }
  }

  // The sums of component `a | b` take a's state with b's costate, where the two share no bit.
  void reverse_all(size_t p) const {
    const Pass& pass = stage_.passes[p];
    const TangentJob<T>& own = *job_.tangents;
    const int size = own.components, top = size - 1;
    auto sums = [&](int c) { return job_.sums + c * stage_.sum_count + pass.first_sum; };
    const bool fused = pass.trained && pass.kind != Kind::kDense;
    for (int a = 0; a < size && fused; ++a) {
      for (int b = 0; b < size; ++b) {
        if ((a & b) || (a | b) == top) continue;
        this->template reverse_fused<Reverse::kSums>(pass, slot(a), slot(size + b), sums(a | b));
      }
    }
    for (int a = 0; a < size; ++a) {
      Cell<T, W>* partner = slot(size + top - a);
      if (fused) this->template reverse_fused<Reverse::kBoth>(pass, slot(a), partner, sums(top));
      else this->apply(pass, slot(a));
    }
    update(own.of_states, p, 0);
    for (int b = 0; b < size && !fused; ++b) {
      for (int a = 0; a < size && pass.trained; ++a) {
        if (!(a & b)) sum_dense(pass, shift_, slot(a), slot(size + b), sums(a | b));
      }
      this->apply(pass, slot(size + b));
    }
    update(own.of_costates, p, size);
  }

  void reverse_channel(size_t p) const {
    const Pass& pass = stage_.passes[p];
    const TangentJob<T>& own = *job_.tangents;
    const int size = own.components;
    for (int a = 0; a < size && pass.has_inverse(); ++a) {
      update(own.of_states, p, 0, a);
      this->undo(pass, slot(a));
    }
    for (int b = size; b--;) {
      for (int a = 0; a < size && pass.trained; ++a) {
        std::complex<double>* sums = job_.sums + (a | b) * stage_.sum_count + pass.first_sum;
        if (!(a & b)) sum_dense(pass, shift_, slot(a), slot(size + b), sums);
      }
      this->apply(pass, slot(size + b));
      update(own.of_costates, p, size, b);
    }
  }
};
